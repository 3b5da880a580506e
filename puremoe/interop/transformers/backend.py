"""The function behind ``experts_implementation="puremoe"``."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from puremoe.interop.transformers.activations import fused_name
from puremoe.interop.transformers.packed import PackedWeight
from puremoe.interop.transformers.packed import check as _check
from puremoe.interop.transformers.schemes import Scheme
from puremoe.kernels.precision import autocast, cast, wide
from puremoe.pure import internals, tree
from puremoe.pure.layer.config import Params
from puremoe.pure.layer.experts import through_experts
from puremoe.pure.layer.stand_ins import check_stand_in, shape_of
from puremoe.pure.ops.bilinear import affine
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.weights import Packed


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The weighted sum ``[T, D]`` of the chosen ``[T, K]``. Models may pass these by name."""
    _check.floating("hidden_states", hidden_states, ("T", "D"))
    _check.integer("top_k_index", top_k_index, (hidden_states.shape[0], "K"))
    _check.floating("top_k_weights", top_k_weights, top_k_index.shape)
    for name, routed in ("top_k_index", top_k_index), ("top_k_weights", top_k_weights):
        _check.same_device(name, routed, "hidden_states", hidden_states)
    params, dtype = _params(module, hidden_states)
    count = len(tree.leaves(params["up"])[0])
    x, weights = cast(hidden_states, dtype), cast(top_k_weights, wide(dtype))

    # Under expert parallelism, an id past the last marks a choice that another rank serves.
    chosen = cast(top_k_index, torch.int64)
    plan = Plan(*sort_p(chosen, chosen < count, count, chosen.numel()))
    if _has_norm(module) or _is_watched(module):
        y = _unfused_experts(module, params, x, plan, weights, chosen)
    else:
        activation = _name_of_activation(module) or partial(_activate, module)
        y = through_experts(params, x, plan, weights, activation, 2 if module.has_gate else 1)
    return cast(y, hidden_states.dtype)


def _params(module: Any, x: Tensor) -> tuple[Params, torch.dtype]:
    """The module's own weights under our names, as ``[E, out, in]``, and the dtype to run in."""
    first, parts = ("gate_up_proj", 2) if module.has_gate else ("up_proj", 1)
    up = _weight(module, first, ("E", "H", x.shape[1]), x)
    count, width, dim = shape_of(_check, first, up)
    params = {"up": up, "down": _weight(module, "down_proj", (count, dim, width // parts), x)}
    if module.has_bias:
        params["up_bias"] = _tensor(module, f"{first}_bias", (count, width), x)
        params["down_bias"] = _tensor(module, "down_proj_bias", (count, dim), x)
    dtype = autocast(up if isinstance(up, Tensor) else x).dtype
    return {k: cast(w, dtype) if isinstance(w, Tensor) else w for k, w in params.items()}, dtype


def _weight(module: Any, name: str, shape: tuple[int | str, ...], x: Tensor) -> Tensor | Packed:
    if hasattr(module, f"{name}_scale_inv"):
        packed = _in_fp8(module, name)
    elif isinstance(holder := getattr(module, name), PackedWeight):
        packed = holder(name)
    elif module.is_transposed:
        return _tensor(module, name, (shape[0], shape[2], shape[1]), x).mT
    else:
        return _tensor(module, name, shape, x)
    sizes = zip(shape, packed[0].shape, strict=True)
    check_stand_in(_check, name, packed, tuple(b if isinstance(a, str) else a for a, b in sizes), x)
    return packed


def _tensor(module: Any, name: str, shape: tuple[int | str, ...], x: Tensor) -> Tensor:
    value = getattr(module, name)
    _check.floating(name, value, shape)
    _check.same_device(name, value, "hidden_states", x)
    return value


def _in_fp8(module: Any, name: str) -> Packed:
    rows, columns = module.block_size or (0, 0)
    if module.has_gate and (not rows or module.down_proj.shape[2] % rows):
        raise _check.fail("in fp8, the gate and up halves must each be whole blocks")
    stored = [getattr(module, name + ending).detach() for ending in ("", "_scale_inv")]
    return Scheme("fp8", (), (rows, columns)).read(_check, name, stored)


def _activate(module: Any, pre: Tensor) -> Tensor:
    """What the module does between its products."""
    if not module.has_gate:
        return module.act_fn(pre)
    if not module.is_concatenated and _has_default_gate(module):  # That one expects halves.
        return module.act_fn(pre[:, 0::2]) * pre[:, 1::2]
    return module._apply_gate(pre)


def _name_of_activation(module: Any) -> str | None:
    """If it certainly has one, which saves recording it at every call."""
    if module.has_gate and not (module.is_concatenated and _has_default_gate(module)):
        return None
    return fused_name(module.act_fn, gated=module.has_gate)


def _is_watched(module: Any) -> bool:
    """A hook on the activation must see real values, and only those."""
    act = getattr(module, "act_fn", None)
    return isinstance(act, torch.nn.Module) and internals.has_hooks(act)


def _has_default_gate(module: Any) -> bool:
    gate = module._apply_gate
    return getattr(gate, "__func__", None) is _default_apply_gate and gate.__self__ is module


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # Older versions have no such option.


def _unfused_experts(
    module: Any, params: Params, x: Tensor, plan: Plan, weights: Tensor, chosen: Tensor
) -> Tensor:
    """Our products, with the module's own code between them."""
    targets, sources, offsets = plan
    pre = affine(gather_p(x, None, targets, sources), params["up"], params.get("up_bias"), offsets)
    hidden = _activate(module, pre)
    count, width = len(offsets) - 1, pre.shape[1] // (2 if module.has_gate else 1)
    _check.floating("the activation's output", hidden, (pre.shape[0], width))
    rows = affine(cast(hidden, x.dtype), params["down"], params.get("down_bias"), offsets)
    if _has_norm(module):
        owners = chosen.flatten()[sources].clamp(max=count - 1)  # Any will do for a spare row.
        rows = module._apply_post_expert_norm(rows, owners)
    return combine_p(rows, cast(weights, wide(rows.dtype)), targets, sources)
