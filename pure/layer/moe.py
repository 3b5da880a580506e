"""The Mixture-of-Experts layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import autocast
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call, begin
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.experts import plan_for, ready_experts, shared_experts, weighted_sum
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.plain import plain_p
from puremoe.pure.layer.renumbered import check_router
from puremoe.pure.layer.route import choose, gate_logits, needs_rows, shaped_like
from puremoe.pure.layer.soft import mix
from puremoe.pure.routers.across import Soft
from puremoe.pure.routers.dispatch import with_axes
from puremoe.pure.routers.gates import LinearGate
from puremoe.pure.routers.routing import Router, Routing, traits_of
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.sharding.mesh import Axis

_check = Checker("moe")


def moe(
    params: Params,
    x: Tensor,
    config: MoEConfig,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key: Tensor | None = None,
    router: Router | None = None,
    axis: Axis | Parallel | None = None,
) -> tuple[Tensor, Routing]:
    """Send each token through its experts, and sum their weighted outputs.

    It is ``route`` and then ``apply_experts``, plus any shared experts.

    Args:
        params: From ``init_moe``.
        x: ``[T, D]``, where ``T`` stands for any leading axes.
        config: The layer.
        mask: ``[T]``, True for real tokens. The others, even NaN, take no capacity and give zero.
        bias: ``[E]``, added to the scores for choosing only; see ``update_bias``.
        key: For a router with noise, or a capacity with a lottery.
        router: Takes the place of ``config.router`` for this call. Routers see one token axis.
        axis: Inside ``shard_map``: the mesh axis that divides the experts, or a ``Parallel``.
            ``params`` are then laid out by ``moe_specs``, and ``x`` is this rank's own tokens.

    Returns:
        The output ``[T, D]``, and the routing, whose ``kept`` shows what the capacity dropped.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> y, routing = moe(init_moe(key(0), config), torch.ones(3, 5, 8), config)
    >>> y.shape, routing.experts.shape
    (torch.Size([3, 5, 8]), torch.Size([3, 5, 2]))
    """
    call = begin(_check, x, config, mask, axis)
    shared = ["shared"] if config.shared_hidden else []
    _check.entries("params", params, ["router", "experts", *shared])
    chooser = config.router if router is None else router
    check_router(params["router"], chooser)
    if router is not None and (isinstance(router, Soft) or isinstance(config.router, Soft)):
        # Soft widens the gate, and rules out some options.
        call = call._replace(config=replace(call.config, router=router))
    others = {name: params[name] for name in ("router", *shared)}
    others = call.ranks.everywhere(others) if call.ranks else others
    gate, tokens = others["router"], autocast(call.x)
    experts = ready_experts(call, params["experts"], tokens)

    has_extras = mask is not None or bias is not None or call.ranks
    if not has_extras and _is_plain(call.config, chooser, gate, tokens):
        y, routing = _plain(gate, experts, call.x, chooser, config)
    elif isinstance(chooser, Soft):
        if bias is not None:
            raise _check.fail("bias steers choices, and Soft makes none; leave it out")
        length = x.shape[-2] if x.ndim > 1 else 1
        y, routing = mix(call, experts, tokens, gate_logits(call, gate), length)
    else:
        y, routing = _routed(call, experts, tokens, choose(call, gate, chooser, bias, key), chooser)
    if config.shared_hidden:
        y = y + shared_experts(call, others["shared"], tokens)
    return with_axes(y, x), shaped_like(routing, x)


def _routed(
    call: Call, params: Any, x: Tensor, routing: Routing, router: Router
) -> tuple[Tensor, Routing]:
    traits, most = traits_of(router), None
    if traits.rows is not None and (traits.per_token or not call.ranks):
        most = traits.rows(*routing.logits.shape)
    wanted = needs_rows(routing.experts, routing.kept, call.config)
    plan = plan_for(call.config, routing.experts, wanted, most)
    if most is not None:  # The router may keep more than it said.
        routing = routing._replace(kept=plan.kept.where(wanted, routing.kept))
    return weighted_sum(call, params, x, routing.experts, plan, routing.weights), routing


def _is_plain(config: MoEConfig, router: Any, gate: Any, x: Tensor) -> bool:
    """Whether ``plain_p`` covers this layer."""
    weight = gate.get("weight") if isinstance(gate, dict) else None
    return (
        type(router) is TopK
        and router.is_plain_softmax()
        and type(config.gate) is LinearGate
        and not (config.gate.bias or config.expert_bias or config.weighting == "before")
        and isinstance(config.activation, str)
        and config.capacity is config.budget is None
        and not config.null_experts
        and config.expert_fn is None
        and isinstance(weight, Tensor)
        and (weight.dtype == torch.float64) == (x.dtype == torch.float64)
    )


def _plain(gate: Any, experts: Any, x: Tensor, router: Any, config: MoEConfig) -> tuple[Any, ...]:
    _check.params('params["router"]', gate, {"weight": (config.num_experts, config.dim)}, x)
    router.check(config.num_experts)
    operands = experts["up"], experts["down"], gate["weight"], x
    options = router.k, router.rescales(router.k), config.activation, False
    y, logits, probs, weights, chosen, kept, *_ = plain_p(*operands, *options)
    return y, Routing(chosen, weights, kept, logits, probs, kept[:, 0], logits, kept)
