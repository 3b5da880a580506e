"""One MoE block of a model or a folder: its config, and reading and writing its tensors."""

from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from puremoe.interop.transformers.conversion import Conversion
from puremoe.interop.transformers.families import FAMILIES, known_blocks
from puremoe.interop.transformers.layouts import STEERING, Piece, piece_for
from puremoe.interop.transformers.parts import Parts, plain, stranger_in
from puremoe.interop.transformers.skeleton import INVALID
from puremoe.interop.transformers.stores import Store
from puremoe.kernels.precision import wide
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig, Params, Shapes, expert_shapes, shared_shapes
from puremoe.pure.routers.gates import LinearGate
from puremoe.pure.routers.steered import Steered

_MXFP4_PARTS = "_blocks", "_scales"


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
        self.conversion = Conversion(check, store, self.parts, self.state)

    def load(self, dtype: torch.dtype | None, device: Device) -> tuple[Params, MoEConfig]:
        state = self.conversion.to_memory(self._read())

        def allocate(group: str, leaf: str, shape: tuple[int, ...]) -> Tensor:
            parts = [state[name] for name, at in self.pieces.items() if at[:2] == (group, leaf)]
            kind = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
            if group == STEERING:  # Rounding it would change the choices.
                kind = wide(kind, parts[0].dtype)
            return parts[0].new_empty(shape, dtype=kind, device=device)

        params = {
            group: {leaf: allocate(group, leaf, shape) for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        for name, piece in self.pieces.items():
            piece.put(params, state[name])
            if dtype:
                self._check_range(self.parts.prefix + name, state[name], piece.take(params))
        if steering := params.pop(STEERING, None):
            router = Steered(self.config.router, steering["bias"])
            return params, replace(self.config, router=router)
        return params, self.config

    def save(self, params: Params, bias: Tensor | None) -> None:
        if self.store.is_packed:
            raise self.check.fail(
                f"{self.store.label} is quantised with mxfp4, which can be read but "
                "not written; save a dequantised copy of the model, and write to that"
            )
        # Only their outlines, since Windows cannot replace a file while its tensors are alive.
        stored = {key: x.to("meta") for key, x in self._read().items()}
        self._check_params(params, bias)
        given = tree.map(Tensor.detach, {**params, STEERING: {"bias": bias}})
        state = {
            name: piece.take(given)
            for name, piece in self.pieces.items()
            if bias is not None or piece.group != STEERING
        }
        changed = {}
        for key, exact in self.conversion.to_stored(state, stored).items():
            name = self.conversion.names[key]
            if exact.isnan().any():
                raise self.check.fail(f"{name} would be overwritten with NaN")
            changed[name] = exact.to(stored[key].dtype)
            self._check_range(name, exact, changed[name])
        self.store.write(changed)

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

    def _read(self) -> dict[str, Tensor]:
        """The stored tensors by their keys, once they are just those that the block calls for."""
        names, label = self.conversion.names, self.store.label
        tensors = self.store.read(names.values())
        stored = {key: tensors[name] for key, name in names.items()}
        if self.store.is_packed:
            self._unpack(stored)
        blanks = {
            group: {leaf: torch.empty(shape, device="meta") for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        state = {name: x.to("meta") for name, x in self.state.items()}
        state |= {name: piece.take(blanks) for name, piece in self.pieces.items()}
        expected = self.conversion.to_stored(state, stored)
        for key, value in stored.items():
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

    def _unpack(self, stored: dict[str, Tensor]) -> None:
        """Replace each pair of MXFP4 codes and scales by its values, in bfloat16."""
        for name in (self.parts.prefix + name for name in self.pieces):
            if all(name + part in stored for part in _MXFP4_PARTS):
                codes, scales = (stored.pop(name + part) for part in _MXFP4_PARTS)
                self.check.integer(f"{name}_blocks", codes, ("E", "out", "blocks", "bytes"))
                self.check.integer(f"{name}_scales", scales, codes.shape[:-1])
                stored[name] = convert_moe_packed_tensors(codes, scales)

    def _check_range(self, name: str, exact: Tensor, rounded: Tensor) -> None:
        if not rounded.is_meta and int(rounded.isinf().sum()) > int(exact.isinf().sum()):
            raise self.check.fail(f"{name} would overflow as {rounded.dtype}")

    def _check_params(self, params: Params, bias: Tensor | None) -> None:
        groups = [group for group in self.shapes if group != STEERING]
        self.check.entries("params", params, groups)
        for group in groups:
            self.check.entries(f'params["{group}"]', params[group], self.shapes[group])
            for leaf, shape in self.shapes[group].items():
                self.check.floating(f'params["{group}"]["{leaf}"]', params[group][leaf], shape)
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
