"""The function behind ``experts_implementation="puremoe"``."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from puremoe.interop.transformers.activations import fused_name
from puremoe.interop.transformers.schemes import Scheme
from puremoe.kernels.precision import autocast, cast, wide
from puremoe.pure import internals, tree
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import Params
from puremoe.pure.layer.experts import has_stand_in, through_experts
from puremoe.pure.layer.stand_ins import check_stand_in
from puremoe.pure.ops.bilinear import affine
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.weights import Packed

_check = Checker('experts_implementation="puremoe"')


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The weighted sum ``[T, D]`` of the chosen ``[T, K]``. Models may pass these by name."""
    _check.floating("hidden_states", hidden_states, ("T", "D"))
    _check.integer("top_k_index", top_k_index, (hidden_states.shape[0], "K"))
    _check.floating("top_k_weights", top_k_weights, top_k_index.shape)
    for name, routed in ("top_k_index", top_k_index), ("top_k_weights", top_k_weights):
        _check.same_device(name, routed, "hidden_states", hidden_states)
    params = _params(module, hidden_states)
    is_packed, count = has_stand_in(params), len(tree.leaves(params["up"])[0])
    dtype = autocast(hidden_states).dtype if is_packed else params["up"].dtype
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


def _params(module: Any, x: Tensor) -> Params:
    """The module's own tensors under our names, with its weights viewed as ``[E, out, in]``."""

    def take(name: str, shape: tuple[int | str, ...], *, transposed: bool = False) -> Tensor:
        value = getattr(module, name)
        _check.floating(name, value, (shape[0], shape[2], shape[1]) if transposed else shape)
        _check.same_device(name, value, "hidden_states", x)
        return value.mT if transposed else value

    first = "gate_up_proj" if module.has_gate else "up_proj"
    if hasattr(module, "down_proj_scale_inv"):
        return _in_fp8(module, first, x)
    up = autocast(take(first, ("E", "H", x.shape[1]), transposed=module.is_transposed))
    count, width, dim = up.shape
    hidden = width // 2 if module.has_gate else width
    params = {
        "up": up,
        "down": take("down_proj", (count, dim, hidden), transposed=module.is_transposed),
    }
    if module.has_bias:
        params["up_bias"] = take(f"{first}_bias", (count, width))
        params["down_bias"] = take("down_proj_bias", (count, dim))
    return {name: cast(value, up.dtype) for name, value in params.items()}


def _in_fp8(module: Any, first: str, x: Tensor) -> Params:
    rows, columns = module.block_size or (0, 0)
    count, dim, hidden = module.down_proj.shape
    if module.has_gate and (not rows or hidden % rows):
        raise _check.fail("in fp8, the gate and up halves must each be whole blocks")

    def packed(name: str, *shape: int) -> Packed:
        stored = [getattr(module, name + ending).detach() for ending in ("", "_scale_inv")]
        weight = Scheme("fp8", (), (rows, columns)).read(_check, name, stored)
        check_stand_in(_check, name, weight, (count, *shape), x)
        return weight

    up = packed(first, hidden * (2 if module.has_gate else 1), x.shape[1])
    return {"up": up, "down": packed("down_proj", dim, hidden)}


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
