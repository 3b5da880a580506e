"""One MoE block of a model or a folder: its config, and reading and writing its tensors."""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from puremoe.interop.transformers.conversion import Conversion
from puremoe.interop.transformers.families import FAMILIES, known_blocks
from puremoe.interop.transformers.layouts import STEERING, Piece, piece_for
from puremoe.interop.transformers.parts import Parts, plain, stranger_in
from puremoe.interop.transformers.patches import patch_in
from puremoe.interop.transformers.skeleton import INVALID
from puremoe.interop.transformers.stores import Store
from puremoe.interop.transformers.weights import Stored, Weights
from puremoe.kernels.precision import wide
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig, Params, Shapes, expert_shapes, shared_shapes
from puremoe.pure.layer.stand_ins import shape_of
from puremoe.pure.routers.gates import LinearGate
from puremoe.pure.routers.steered import Steered
from puremoe.pure.weights import Adapted, Packed, is_stand_in


class Block:
    """Raises unless our layer computes what the block does, from just the tensors that it has."""

    def __init__(self, check: Checker, store: Store, layer: int, decoder: bool) -> None:
        check.count("layer", layer, least=0)
        self.check, self.store = check, store
        self.parts = self._find(layer, decoder)
        self.state = {plain(name): x for name, x in self.parts.block.state_dict().items()}
        try:
            options = FAMILIES[self.parts.family].options(self.parts)
            self.pieces = _pieces(self.parts, self.state)
            self.config = _config(self.parts, self.state, self.pieces, options)
        except INVALID as error:
            raise check.fail(f"layer {layer} of {store.label} is not supported: {error}") from error
        self.shapes = _shapes(self.config, self.pieces)
        self.weights = Weights(check, store)
        self.conversion = Conversion(check, store, self.weights.names, self.parts, self.state)

    def load(
        self, dtype: torch.dtype | None, device: Device, packed: bool = False
    ) -> tuple[Params, MoEConfig]:
        if patch := patch_in(self.parts.block, self.parts.prefix):
            raise self.check.fail(
                f"{patch}, and the effect would be lost. Undo that for this call, or load the "
                "block from the model's folder"
            )
        stored = self._read()
        kept = {leaf: self._gathered(leaf, stored, device) for leaf in ("up", "down") if packed}
        unpacked = {
            key: self.weights.plain(x, dtype or torch.bfloat16) for key, x in stored.items()
        }
        state = self.conversion.to_memory(unpacked)

        def allocate(group: str, leaf: str, shape: tuple[int, ...]) -> Any:
            if group == "experts" and leaf in kept:
                return kept[leaf]
            parts = [state[name] for name, at in self.pieces.items() if at[:2] == (group, leaf)]
            kind = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
            if group == STEERING:  # Rounding it would change the choices.
                kind = wide(kind, parts[0].dtype)
            return parts[0].new_empty(shape, dtype=kind, device=device)

        params = {
            group: {leaf: allocate(group, leaf, shape) for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        for name, piece in self._pieces_but(kept).items():
            piece.put(params, state[name])
            if dtype:
                self._check_range(self.parts.prefix + name, state[name], piece.take(params))
        if steering := params.pop(STEERING, None):
            router = Steered(self.config.router, steering["bias"])
            return params, replace(self.config, router=router)
        return params, self.config

    def save(self, params: Params, bias: Tensor | None) -> None:
        # Only their outlines, since Windows cannot replace a file while its tensors are alive.
        stored = tree.map(lambda x: x.to("meta"), self._read())
        outlines = {key: self.weights.outline(x) for key, x in stored.items()}
        self._check_params(params, bias)
        given = tree.map(Tensor.detach, {**params, STEERING: {"bias": bias}})
        packed = {leaf: x for leaf, x in given["experts"].items() if is_stand_in(x)}
        state = {
            name: piece.take(given)
            for name, piece in self._pieces_but(packed).items()
            if bias is not None or piece.group != STEERING
        }
        changed: dict[str, Stored] = {}
        for key, exact in self.conversion.to_stored(state, outlines).items():
            name = self.conversion.names[key]
            if exact.isnan().any():
                raise self.check.fail(f"{name} would be overwritten with NaN")
            changed[name] = rounded = (
                exact if is_stand_in(stored[key]) else exact.to(stored[key].dtype)
            )
            self._check_range(name, exact, rounded)
        for leaf, whole in packed.items():
            for key, rows in self._rows(leaf, stored).items():
                own = [x.flatten(0, 1)[rows.to(x.device)].cpu() for x in whole]
                changed[self.conversion.names[key]] = type(whole)(*own)
        self.weights.write(changed)

    def _pieces_but(self, experts: Collection[str]) -> dict[str, Piece]:
        pieces = self.pieces.items()
        return {name: x for name, x in pieces if x.group != "experts" or x.leaf not in experts}

    def _rows(self, leaf: str, stored: dict[str, Any]) -> dict[str, Tensor]:
        """For each stored part of a packed expert weight, its rows' numbers in ours.

        They come from converting a weight that has only one column, which holds those numbers.
        """
        count, height, _ = self.shapes["experts"][leaf]
        numbers = {"experts": {leaf: torch.arange(count * height, device="cpu").view(count, -1, 1)}}
        state = {
            name: x.take(numbers) for name, x in self.pieces.items() if x[:2] == ("experts", leaf)
        }
        like = {key: self.weights.outline(x)[..., :1] for key, x in stored.items()}
        found = {
            key: self.weights.turned(x) for key, x in self.conversion.to_stored(state, like).items()
        }
        for key, rows in found.items():
            if not is_stand_in(stored[key]) or rows.shape != (*stored[key][0].shape[:-1], 1):
                raise self.check.fail(
                    f"{self.conversion.names[key]} in {self.store.label} is not packed by rows, so "
                    "it can only be read and written as a plain tensor"
                )
        return {key: rows[..., 0] for key, rows in found.items()}

    def _gathered(self, leaf: str, stored: dict[str, Any], device: Device) -> Packed:
        """An expert weight from its packed parts, which are taken out of ``stored``."""
        parts = [(rows, stored.pop(key)) for key, rows in self._rows(leaf, stored).items()]
        first, stack = parts[0][1], self.shapes["experts"][leaf][:2]
        kinds = [reduce(torch.promote_types, [part[i].dtype for _, part in parts]) for i in (0, 1)]
        whole = [
            x.new_empty((*stack, x.shape[-1]), dtype=kind)
            for x, kind in zip(first, kinds, strict=True)
        ]
        for rows, part in parts:
            for x, own in zip(whole, part, strict=True):
                x.flatten(0, 1)[rows] = own.to(x.dtype)
        return type(first)(*[x.to(device) for x in whole])

    def _find(self, layer: int, decoder: bool) -> Parts:
        label, other = self.store.label, "encoder.block." if decoder else "decoder.block."
        blocks = known_blocks(self.check, label, self.store.model)
        blocks = [block for block in blocks if other not in block.prefix]
        found = [block for block in blocks if block.layer == layer]
        if not found:
            raise self.check.fail(
                f"layer {layer} of {label} is dense or absent; "
                f"the layers with experts are {[block.layer for block in blocks]}"
            )
        if len(found) > 1:
            raise self.check.fail(
                f"{label} has both {found[0].prefix[:-1]} and {found[1].prefix[:-1]}; "
                "pass the part of the loaded model that has only one"
            )
        return found[0]

    def _read(self) -> dict[str, Any]:
        """The stored tensors by their keys, once they are just those that the block calls for."""
        names, label = self.conversion.names, self.store.label
        tensors = self.weights.read(names.values())
        stored = {key: tensors[name] for key, name in names.items()}
        outlines = {key: self.weights.outline(x) for key, x in stored.items()}
        blanks = {
            group: {leaf: torch.empty(shape, device="meta") for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        state = {name: x.to("meta") for name, x in self.state.items()}
        state |= {name: piece.take(blanks) for name, piece in self.pieces.items()}
        expected = self.conversion.to_stored(state, outlines)
        for key, value in outlines.items():
            if key not in expected:
                raise self.check.fail(
                    f"{label} has {names[key]}, which its config does not call for and which would "
                    "be ignored; is the model quantised, or does it have adapters?"
                )
            self.check.floating(f"{names.get(key, key)} in {label}", value, expected[key].shape)
        for key, blank in expected.items():
            if key not in stored and blank.numel():
                raise self.check.fail(
                    f"layer {self.parts.layer} of {label} has no "
                    f"{key.removeprefix(self.parts.prefix)}, which its config calls for"
                )
        return stored

    def _check_range(self, name: str, exact: Tensor, rounded: Tensor) -> None:
        if not rounded.is_meta and int(rounded.isinf().sum()) > int(exact.isinf().sum()):
            raise self.check.fail(f"{name} would overflow as {rounded.dtype}")

    def _check_params(self, params: Params, bias: Tensor | None) -> None:
        groups = [group for group in self.shapes if group != STEERING]
        self.check.entries("params", params, groups)
        for group in groups:
            self.check.entries(f'params["{group}"]', params[group], self.shapes[group])
            for leaf, shape in self.shapes[group].items():
                name, x = f'params["{group}"]["{leaf}"]', params[group][leaf]
                if isinstance(x, Adapted):
                    raise self.check.fail(f"{name} has an adapter; pass merge_lora(params)")
                if group == "experts" and is_stand_in(x):
                    x = torch.empty(shape_of(self.check, name, x), device="meta")
                self.check.floating(name, x, shape)
        if bias is not None:
            if STEERING not in self.shapes:
                raise self.check.fail(f"{self.store.label} has no place for a balancing bias")
            self.check.floating("bias", bias, (self.config.num_experts,))


def _pieces(parts: Parts, state: dict[str, Tensor]) -> dict[str, Piece]:
    """The place of each tensor that matters to the output."""
    if stranger := stranger_in(parts.block, parts.prefix):
        raise ValueError(
            f"{stranger}, whose effect would be lost. "
            "Merge any adapters first, as peft's merge_and_unload() does"
        )
    pieces = {}
    for name in state:
        if not (piece := piece_for(name, state, parts.experts)):
            raise ValueError(f"our layer has no place for its {name}")
        pieces[name] = piece
    if all(state[name].numel() for name, piece in pieces.items() if piece.group == "shared"):
        return pieces
    return {name: piece for name, piece in pieces.items() if piece.group != "shared"}  # No width.


def _config(
    parts: Parts, state: dict[str, Tensor], pieces: dict[str, Piece], options: dict[str, Any]
) -> MoEConfig:
    family = FAMILIES[parts.family]
    activation, *others = map(family.activation, parts.mlps())
    for other in others:
        if repr(other) != repr(activation):
            raise ValueError(
                f"the experts must have one activation, but have {activation} and {other}"
            )
    router: Any = family.router(parts)
    router = replace(router, scale=router.scale * family.scale(parts))
    Checker("the router").amount("scale", router.scale)
    shapes = {
        piece[:2]: (state[name].mT if piece.transposed else state[name]).shape
        for name, piece in pieces.items()
    }
    count, dim = shapes["router", "weight"]
    return MoEConfig(
        *(dim, shapes["experts", "down"][-1], count, router, activation),
        gate=LinearGate(bias=("router", "bias") in shapes),
        expert_bias=("experts", "down_bias") in shapes,
        shared_hidden=shapes.get(("shared", "down"), [0])[-1],
        shared_gate=("shared", "gate") in shapes,
        **options,
    )


def _shapes(config: MoEConfig, pieces: dict[str, Piece]) -> dict[str, Shapes]:
    count = config.num_experts
    shapes: dict[str, Shapes] = {
        "router": {"weight": (count, config.dim)},
        "experts": expert_shapes(config),
    }
    if getattr(config.gate, "bias", False):
        shapes["router"]["bias"] = (count,)
    if config.shared_hidden:
        shapes["shared"] = shared_shapes(config)
    if any(piece.group == STEERING for piece in pieces.values()):
        shapes[STEERING] = {"bias": (count,)}
    return shapes
