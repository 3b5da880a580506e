"""The layer's second half: the experts' weighted sum for a routing."""

from typing import Any

from torch import Tensor

from puremoe.kernels.precision import autocast, cast, wide
from puremoe.kernels.reference.experts import Experts
from puremoe.pure.activations.fusing import (
    Function,
    activate,
    activate_and_read,
    say_unfused,
    text_of,
)
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call, begin
from puremoe.pure.layer.config import MoEConfig, Params, expert_shapes, shared_shapes
from puremoe.pure.layer.parallel import Parallel, names
from puremoe.pure.layer.route import needs_rows, plan_for
from puremoe.pure.layer.stand_ins import check_stand_in
from puremoe.pure.ops.bilinear import affine
from puremoe.pure.ops.experts import experts_p
from puremoe.pure.ops.fp8 import fp8_experts_p
from puremoe.pure.ops.linear import linear
from puremoe.pure.ops.permute import combine_p, gather_p
from puremoe.pure.ops.stand_ins import experts_with_stand_ins
from puremoe.pure.routers.capacity import within_budget, within_capacity
from puremoe.pure.routers.dispatch import Plan, as_matrix, with_axes
from puremoe.pure.routers.routing import Routing, assignments, masked
from puremoe.pure.sharding.mesh import Axis
from puremoe.pure.weights import Adapted, is_stand_in

_check = Checker("moe")


def apply_experts(
    params: Params,
    x: Tensor,
    routing: Routing,
    config: MoEConfig,
    *,
    axis: Axis | Parallel | None = None,
) -> Tensor:
    """Send each token through the experts that ``routing`` keeps, and sum their weighted outputs.

    It reads ``params["experts"]``, and leaves any shared experts to you.

    Args:
        x: ``[T, D]``. It need not be what was routed.
        routing: From ``route``, or any ``Routing(experts, weights)`` with the token axes of ``x``.
            What exceeds the config's capacity or budget is dropped, by position.
        axis: As for ``moe``.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> routing = Routing(experts=torch.tensor([[3], [0]]), weights=torch.ones(2, 1))
    >>> apply_experts(init_moe(key(0), config), torch.ones(2, 8), routing, config).shape
    torch.Size([2, 8])
    """
    check = Checker("apply_experts")
    call = begin(check, x, config, None, axis)
    check.entries("params", params, ["experts"], exactly=False)
    experts, weights, kept = assignments(check.caller, routing)
    check.tensor("routing.experts", experts, (*x.shape[:-1], "K"))
    check.same_device("routing.experts", experts, "x", x)
    config, experts = call.config, as_matrix(experts)
    kept = needs_rows(experts, as_matrix(kept), config)
    if config.capacity is not None:
        kept = within_capacity(experts, kept, config.capacity, config.gate_outputs)
    if config.budget is not None:
        kept = within_budget(kept, config.budget)
    tokens = autocast(call.x)
    own = ready_experts(call, params["experts"], tokens)
    plan = plan_for(config, experts, kept)
    return with_axes(weighted_sum(call, own, tokens, experts, plan, as_matrix(weights)), x)


def ready_experts(call: Call, params: Any, tokens: Tensor) -> Any:
    params = call.ranks.own(params) if call.ranks else params
    if call.config.expert_fn is not None:
        return params
    shapes = call.ranks.shapes() if call.ranks else expert_shapes(call.config)
    if not (isinstance(params, dict) and has_stand_in(params)):
        return call.ready("experts", params, shapes, tokens)
    if call.ranks and call.ranks.hidden:
        _check_hidden_axis(call.check, params, call.ranks.hidden, call.ranks.parallel)
    given = {name: params[name] for name in ("up", "down") if is_stand_in(params.get(name))}
    for name, weight in given.items():
        check_stand_in(call.check, f'params["experts"]["{name}"]', weight, shapes.pop(name), tokens)
    others = {name: x for name, x in params.items() if name not in given}
    return call.ready("experts", others, shapes, tokens) | given


def _check_hidden_axis(check: Checker, params: Any, axes: Any, parallel: Parallel) -> None:
    if any(isinstance(x, Adapted) for x in params.values()):
        raise check.fail("an adapter cannot be divided by hidden units; divide the experts instead")
    if any(axis in axes for axis in names(parallel.gather)):
        raise check.fail("packed weights cannot be gathered along the hidden axis; send the tokens")


def has_stand_in(params: Any) -> bool:
    return is_stand_in(params.get("up")) or is_stand_in(params.get("down"))


def weighted_sum(
    call: Call, params: Any, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
) -> Tensor:
    if call.ranks:
        return call.ranks.apply(local_sum, params, x, experts, plan, weights)
    return local_sum(params, x, plan, weights, call.config)


def local_sum(params: Any, x: Tensor, plan: Plan, weights: Tensor, config: MoEConfig) -> Tensor:
    """The routed experts' weighted sum for ``x [T, D]``, on the fused kernels where they apply."""
    weights, (targets, sources, offsets) = cast(weights, wide(x.dtype)), plan
    if config.weighting == "before":
        rows = on_rows(params, gather_p(x, weights, targets, sources), offsets, config)
        return combine_p(rows, None, targets, sources)
    if config.expert_fn is not None:
        rows = on_rows(params, gather_p(x, None, targets, sources), offsets, config)
        return combine_p(rows, cast(weights, wide(rows.dtype)), targets, sources)
    return through_experts(
        params, x, plan, weights, config.activation, config.parts, config.precision
    )


def through_experts(
    params: Any,
    x: Tensor,
    plan: Plan,
    weights: Tensor,
    f: str | Function,
    parts: int,
    precision: str | None = None,
) -> Tensor:
    """The same for the usual experts, with ``weights`` in at least float32."""
    text, refusal = text_of(f, x, parts, _height(params["up"]) // parts)
    if not text:
        targets, sources, offsets = plan
        rows = gather_p(x, None, targets, sources)
        pre = affine(rows, params["up"], params.get("up_bias"), offsets)
        hidden, text, refusal = activate_and_read(pre, f, refusal)
        hidden = _checked(hidden, pre, parts)
    if precision and (not text or has_stand_in(params)):
        cause = f"this activation, because {refusal}" if refusal else "packed or adapted weights"
        raise _check.fail(f'precision="{precision}" cannot take {cause}')
    if text:
        operands = Experts(x, weights, *in_order(params), *plan, text)
        if has_stand_in(params):
            return experts_with_stand_ins(operands)
        return (fp8_experts_p if precision else experts_p)(operands)[0]
    say_unfused(refusal)
    rows = affine(hidden, params["down"], params.get("down_bias"), offsets)
    return combine_p(rows, weights, targets, sources)


def _height(weight: Any) -> int:
    return weight.shape[-2] if isinstance(weight, Tensor) else _height(weight[0])


def is_plain(config: MoEConfig, params: Any) -> bool:
    """Whether ``experts_p`` covers the layer, given an activation that it can run."""
    is_usual = config.expert_fn is config.precision is None and config.weighting == "after"
    return is_usual and not has_stand_in(params)


def in_order(params: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    return params["up"], params.get("up_bias"), params["down"], params.get("down_bias")


def on_rows(params: Any, rows: Tensor, offsets: Tensor, config: MoEConfig) -> Tensor:
    """The experts, unfused."""
    if config.expert_fn is not None:
        out = config.expert_fn(params, rows, offsets[1:] - offsets[:-1])
        _check.floating("expert_fn's output", out, (len(rows), "D"))
        return out
    hidden = _activate(affine(rows, params["up"], params.get("up_bias"), offsets), config)
    return affine(hidden, params["down"], params.get("down_bias"), offsets)


def shared_experts(call: Call, params: Params, x: Tensor) -> Tensor:
    config, x = call.config, masked(x, call.mask)
    params = call.ready("shared", params, shared_shapes(config), x)
    y = linear(_activate(linear(x, params["up"]), config), params["down"])
    return masked(y * linear(x, params["gate"]).sigmoid() if config.shared_gate else y, call.mask)


def _activate(pre: Tensor, config: MoEConfig) -> Tensor:
    return _checked(activate(pre, config.activation), pre, config.parts)


def _checked(hidden: Tensor, pre: Tensor, parts: int) -> Tensor:
    _check.floating("the activation's output", hidden, (len(pre), pre.shape[1] // parts))
    return cast(hidden, pre.dtype)  # Autocast runs some functions in float32.
