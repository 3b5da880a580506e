"""The layer's first half: which experts each token goes to."""

from typing import Any

from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call, begin
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.renumbered import check_router
from puremoe.pure.ops.route import route_p
from puremoe.pure.routers.capacity import as_capacity, budget_rows, queue_slots, within_budget
from puremoe.pure.routers.dispatch import Plan, sorted_plan
from puremoe.pure.routers.gates import LinearGate
from puremoe.pure.routers.routing import Router, Routing, checked, is_fused, masked, traits_of
from puremoe.pure.routers.steered import bias_for
from puremoe.pure.routers.top_k import as_routing
from puremoe.pure.sharding.mesh import Axis

_check = Checker("route")


def route(
    params: Params,
    x: Tensor,
    config: MoEConfig,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key: Tensor | None = None,
    router: Router | None = None,
    axis: Axis | Parallel | None = None,
) -> Routing:
    """The routing that ``moe`` would use, with the same arguments. It reads ``params["router"]``.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> route(init_moe(key(0), config), torch.ones(3, 5, 8), config).experts.shape
    torch.Size([3, 5, 2])
    """
    call = begin(_check, x, config, mask, axis)
    _check.entries("params", params, ["router"], exactly=False)
    chooser = config.router if router is None else router
    if traits_of(chooser).slots or traits_of(config.router).slots:
        raise _check.fail("Soft mixes tokens instead of choosing for them; call moe")
    gate = call.ranks.everywhere(params["router"]) if call.ranks else params["router"]
    check_router(params["router"], chooser)
    bias = bias_for(config.router, bias, x.device)
    return call.returned(choose(call, gate, chooser, bias, key, plans=False)[0], x)


def choose(
    call: Call, gate: Any, router: Any, bias: Tensor | None, key: Tensor | None, *, plans: bool
) -> tuple[Routing, Plan | None]:
    """The router's choices, less what the capacity and the budget drop; and their plan."""
    config, traits = call.config, traits_of(router)
    is_local = traits.per_token or call.ranks is None
    if is_fused(router) and is_local:
        weight = gate_weight(call, gate)
        takes_all = drops_nothing(config) and not (call.ranks and call.ranks.budget)
        x = gate_logits(call, gate) if weight is None else call.x
        routed = route_p(router.operands(x, weight, call.mask, bias, plans and takes_all))
        routing = as_routing(routed)
        if takes_all:
            return routing, Plan(*routed[-3:]) if plans else None
    else:
        logits = gate_logits(call, gate)
        router = router.in_place_of(config.router) if hasattr(router, "in_place_of") else router
        router = (
            call.ranks.with_all_tokens(router) if call.ranks and not traits.per_token else router
        )
        routing = _completed(call, router(logits, mask=call.mask, bias=bias, key=key), logits)

    wanted = kept = needs_rows(routing.experts, routing.kept, config)
    if config.capacity is not None:
        lottery = None if key is None else keys.fold_in(key, 0)
        kept = queue_slots(routing._replace(kept=kept), config.capacity, key=lottery) >= 0
    if config.budget is not None:
        kept = within_budget(kept, config.budget)
    if call.ranks:
        kept = call.ranks.within_budget(routing.experts, kept)
    most = traits.rows(*routing.logits.shape) if traits.rows is not None and is_local else None
    plan = plan_for(config, routing.experts, kept, most) if plans or most is not None else None
    if plan and most is not None:  # The router may keep more than it said.
        kept = plan.kept
    if config.null_experts:
        kept = kept | (routing.kept & ~wanted)
    return routing._replace(kept=kept), plan


def plan_for(config: MoEConfig, experts: Tensor, kept: Tensor, most: int | None = None) -> Plan:
    """The plan for what a capacity and a budget have kept, in ``most`` rows or fewer."""
    tokens, k = experts.shape
    rows = tokens * k if most is None else min(tokens * k, most)
    if config.capacity is not None:
        slots = as_capacity("moe", config.capacity).in_all_groups(tokens, config.gate_outputs, k)
        rows = min(rows, config.num_experts * slots)
    if config.budget is not None:
        rows = min(rows, budget_rows(tokens, config.budget))
    return sorted_plan(experts, kept, config.num_experts, rows)


def drops_nothing(config: MoEConfig) -> bool:
    """Whether every choice gets a row."""
    return config.capacity is config.budget is None and not config.null_experts


def gate_weight(call: Call, gate: Any) -> Tensor | None:
    """The weight of a gate that is one product and nothing else."""
    config = call.config
    if type(config.gate) is not LinearGate or config.gate.bias:
        return None
    shapes = {"weight": (config.num_experts + config.null_experts, config.dim)}
    call.check.params('params["router"]', gate, shapes, call.x)
    return gate["weight"]


def gate_logits(call: Call, gate: Any) -> Tensor:
    logits = call.config.gate(gate, masked(call.x, call.mask))
    call.check.floating("the gate's output", logits, (call.x.shape[0], call.config.gate_outputs))
    return cast(logits, wide(logits.dtype))


def needs_rows(experts: Tensor, kept: Tensor, config: MoEConfig) -> Tensor:
    """The kept choices that are not of a null expert."""
    if not config.null_experts:
        return kept
    return kept & ((experts < config.num_experts) | (experts >= config.gate_outputs))


def _completed(call: Call, routing: Routing, logits: Tensor) -> Routing:
    """A router may have slipped, left fields out, or ignored the mask."""
    routing = checked(call.check.caller, routing, logits)
    call.check.tensor("routing.logits", routing.logits, logits.shape)
    if call.mask is None:
        return routing
    kept, chosen = (x & call.mask[:, None] for x in (routing.kept, routing.chosen))
    return routing._replace(kept=kept, chosen=chosen, mask=routing.mask & call.mask)
