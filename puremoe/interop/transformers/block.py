"""One MoE block of a stored model: finding its tensors, and reading and writing them."""

import re
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from puremoe.interop.steered import Steered
from puremoe.interop.transformers import live
from puremoe.interop.transformers.families import FAMILIES, Family
from puremoe.interop.transformers.layouts import STEERING, Pieces
from puremoe.interop.transformers.stores import Store
from puremoe.kernels.precision import wide
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig, Params, Shapes, expert_shapes, shared_shapes

# A block is known by its router. What stands before the stack depends on the model's head.
_ROUTER = re.compile(
    r"(?P<prefix>(?:(?:model|transformer)\.)?(?P<stack>layers|encoder\.block|decoder\.block)\.(?P<layer>\d+)\."
    r"(?:layer\.\d\.)?(?:mlp|block_sparse_moe)\.)(?:gate|router)\."
)
_MXFP4_PARTS = "_blocks", "_scales"
_MOST_COUNTED, _WIDEST = 2**16, 2**20
_COUNTS = "num_hidden_layers", "num_layers", "num_labels"  # transformers makes lists this long.


class Block:
    """Raises unless the block's tensors are just those that its family and config call for."""

    def __init__(self, check: Checker, store: Store, layer: int, decoder: bool) -> None:
        check.count("layer", layer, least=0)
        self.check, self.store = check, store
        family = self._family()
        self.quantisation = self._quantisation()
        prefix = self._prefix(layer, decoder)
        self.config = self._config(family, prefix)
        self.shapes = _shapes(self.config, family.is_steered)
        self.names = [name for name in store.names if name.startswith(prefix)]
        layouts = [self._pieces(layout(self.config), prefix) for layout in family.layouts]
        self.pieces = max(layouts, key=lambda pieces: len(pieces.keys() & self.names))

    def load(self, dtype: torch.dtype | None, device: Device) -> tuple[Params, MoEConfig]:
        stored = self._read()

        def allocate(group: str, leaf: str, shape: tuple[int, ...]) -> Tensor:
            parts = [stored[name] for name, at in self.pieces.items() if at[:2] == (group, leaf)]
            kind = dtype or reduce(torch.promote_types, (part.dtype for part in parts))
            if group == STEERING.group:  # Rounding it would change the choices.
                kind = wide(kind, parts[0].dtype)
            return parts[0].new_empty(shape, dtype=kind, device=device)

        params = {
            group: {leaf: allocate(group, leaf, shape) for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        for name, piece in self.pieces.items():
            piece.put(params, stored[name])
            if dtype:
                self._check_range(name, stored[name], piece.take(params))
        if steering := params.pop(STEERING.group, None):
            router = Steered(self.config.router, steering[STEERING.leaf])
            return params, replace(self.config, router=router)
        return params, self.config

    def save(self, params: Params, bias: Tensor | None) -> None:
        if self.quantisation:
            raise self.check.fail(
                f"{self.store.label} is quantised with {self.quantisation}, which can be read but "
                "not written; save a dequantised copy of the model, and write to that"
            )
        # Only the dtypes, since Windows cannot replace a file while its tensors are alive.
        dtypes = {name: x.dtype for name, x in self._read().items()}
        self._check_params(params, bias)
        given = tree.map(Tensor.detach, {**params, STEERING.group: {STEERING.leaf: bias}})
        changed = {}
        for name, dtype in dtypes.items():
            if bias is not None or self.pieces[name] is not STEERING:
                exact = self.pieces[name].take(given)
                if exact.isnan().any():
                    raise self.check.fail(f"{name} would be overwritten with NaN")
                changed[name] = exact.to(dtype)
                self._check_range(name, exact, changed[name])
        self.store.write(changed)

    def _check_range(self, name: str, exact: Tensor, rounded: Tensor) -> None:
        if not rounded.is_meta and int(rounded.isinf().sum()) > int(exact.isinf().sum()):
            raise self.check.fail(f"{name} would overflow as {rounded.dtype}")

    def _family(self) -> Family:
        kind = self.store.settings.get("model_type")
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise self.check.fail(
                f"{self.store.label} has model_type {kind!r}, which is not supported; "
                f"the families are {', '.join(FAMILIES)}"
            )
        return FAMILIES[kind]

    def _quantisation(self) -> Any:
        scheme = self.store.settings.get("quantization_config")
        method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
        if method and method != "mxfp4":
            raise self.check.fail(
                f"{self.store.label} is quantised with {method}, which is not supported; "
                "use a dequantised copy of the model"
            )
        return method

    def _config(self, family: Family, prefix: str) -> MoEConfig:
        settings = dict(self.store.settings)
        try:
            for name in _COUNTS:
                _check_limit(name, settings.get(name), _MOST_COUNTED)
            # transformers knows the defaults, and the other names that a field goes by.
            theirs = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            vars(theirs).update(live.settings_of(self.store.modules(prefix)))
            config = family.config(theirs)
            _check_limit("the number of experts", config.num_experts, _MOST_COUNTED)
            _check_limit("a width", max(config.dim, config.hidden, config.shared_hidden), _WIDEST)
        except (
            StrictDataclassError,
            ArithmeticError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise self.check.fail(
                f"the config of {self.store.label} is invalid: {error}"
            ) from error
        return config

    def _prefix(self, layer: int, decoder: bool) -> str:
        routers = [match for name in self.store.names if (match := _ROUTER.match(name))]
        if not routers:
            raise self.check.fail(
                f"{self.store.label} has no router under the usual names. If it is wrapped or has "
                "adapters, pass the model within, such as peft's merge_and_unload() gives"
            )
        other = "encoder.block" if decoder else "decoder.block"
        blocks = {int(m["layer"]): m["prefix"] for m in routers if m["stack"] != other}
        if layer not in blocks:
            raise self.check.fail(
                f"layer {layer} of {self.store.label} is dense or absent; "
                f"the layers with experts are {sorted(blocks)}"
            )
        return blocks[layer]

    def _pieces(self, layout: Pieces, prefix: str) -> Pieces:
        """Those of a layout that this config has a use for, by their whole names."""
        return {
            prefix + name: piece
            for name, piece in layout.items()
            if piece.leaf in self.shapes.get(piece.group, ())
        }

    def _read(self) -> dict[str, Tensor]:
        stored, label = self.store.read(self.names), self.store.label
        if self.quantisation:
            self._unpack(stored)
        for name, value in stored.items():
            if name not in self.pieces and value.numel():
                raise self.check.fail(
                    f"{label} has {name}, which its config does not call for and which would be "
                    "ignored; is the model quantised, or does it have adapters?"
                )
        blanks = {
            group: {leaf: torch.empty(shape, device="meta") for leaf, shape in shapes.items()}
            for group, shapes in self.shapes.items()
        }
        for name, piece in self.pieces.items():
            if name not in stored:
                raise self.check.fail(f"{label} has no {name}, which its config calls for")
            self.check.floating(f"{name} in {label}", stored[name], piece.take(blanks).shape)
        return {name: stored[name] for name in self.pieces}

    def _unpack(self, stored: dict[str, Tensor]) -> None:
        """Replace each pair of MXFP4 codes and scales by its values, in bfloat16."""
        for name in self.pieces:
            if all(name + part in stored for part in _MXFP4_PARTS):
                codes, scales = (stored.pop(name + part) for part in _MXFP4_PARTS)
                self.check.integer(f"{name}_blocks", codes, ("E", "out", "blocks", "bytes"))
                self.check.integer(f"{name}_scales", scales, codes.shape[:-1])
                stored[name] = convert_moe_packed_tensors(codes, scales)

    def _check_params(self, params: Params, bias: Tensor | None) -> None:
        groups = [group for group in self.shapes if group != STEERING.group]
        self.check.entries("params", params, groups)
        for group in groups:
            self.check.entries(f'params["{group}"]', params[group], self.shapes[group])
            for leaf, shape in self.shapes[group].items():
                self.check.floating(f'params["{group}"]["{leaf}"]', params[group][leaf], shape)
        if bias is not None:
            if STEERING.group not in self.shapes:
                raise self.check.fail(f"{self.store.label} has no place for a balancing bias")
            self.check.floating("bias", bias, (self.config.num_experts,))


def _check_limit(name: str, value: Any, limit: int) -> None:
    if isinstance(value, int) and value > limit:
        raise ValueError(f"{name} is {value:,}, and the limit is {limit:,}")


def _shapes(config: MoEConfig, is_steered: bool) -> dict[str, Shapes]:
    count = config.num_experts
    shapes: dict[str, Shapes] = {
        "router": {"weight": (count, config.dim)},
        "experts": expert_shapes(config),
    }
    if getattr(config.gate, "bias", False):
        shapes["router"]["bias"] = (count,)
    if config.shared_hidden:
        shapes["shared"] = shared_shapes(config)
    if is_steered:
        shapes[STEERING.group] = {STEERING.leaf: (count,)}
    return shapes
