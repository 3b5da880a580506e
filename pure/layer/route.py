"""The layer's first half: which experts each token goes to."""

from functools import partial
from typing import Any

from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call, begin
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.renumbered import check_router
from puremoe.pure.routers.across import Soft
from puremoe.pure.routers.capacity import queue_slots, within_budget
from puremoe.pure.routers.dispatch import with_axes
from puremoe.pure.routers.fixed import Replay
from puremoe.pure.routers.routing import Router, Routing, checked, each_field, traits_of
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.severed import guarded, is_severing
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
    if isinstance(chooser, Soft) or isinstance(config.router, Soft):
        raise _check.fail("Soft mixes tokens instead of choosing for them; call moe")
    gate = call.ranks.everywhere(params["router"]) if call.ranks else params["router"]
    check_router(params["router"], chooser)
    return shaped_like(choose(call, gate, chooser, bias, key), x)


def choose(
    call: Call, gate: Any, router: Router, bias: Tensor | None, key: Tensor | None
) -> Routing:
    """The router's choices, less what the capacity and the budget drop."""
    config, mask, logits = call.config, call.mask, gate_logits(call, gate)
    given = router
    if isinstance(router, Replay):
        router = partial(router, in_place_of=config.router)
    if call.ranks and not traits_of(given).per_token:
        router = call.ranks.with_all_tokens(router)
    routing = router(logits, mask=mask, bias=bias, key=key)
    if type(router) is not TopK:  # A user's router may have slipped, or ignored the mask.
        routing = _completed(call, routing, logits)
    if config.capacity is None and config.budget is None:
        return routing

    kept = needs_rows(routing.experts, routing.kept, config)
    nulls = routing.kept & ~kept if config.null_experts else None
    if config.capacity is not None:
        lottery = None if key is None else keys.fold_in(key, 0)
        kept = queue_slots(routing._replace(kept=kept), config.capacity, key=lottery) >= 0
    if config.budget is not None:
        kept = within_budget(kept, config.budget)
    return routing._replace(kept=kept if nulls is None else kept | nulls)


def gate_logits(call: Call, gate: Any) -> Tensor:
    logits = call.config.gate(gate, call.x)
    call.check.floating("the gate's output", logits, (call.x.shape[0], call.config.gate_outputs))
    return cast(logits, wide(logits.dtype))


def needs_rows(experts: Tensor, kept: Tensor, config: MoEConfig) -> Tensor:
    """The kept choices that are not of a null expert."""
    if not config.null_experts:
        return kept
    return kept & ((experts < config.num_experts) | (experts >= config.gate_outputs))


def shaped_like(routing: Routing, x: Tensor) -> Routing:
    """``routing`` for the caller, with the token axes of ``x``."""
    if x.ndim == 2 and not is_severing():
        return routing
    return each_field(lambda field: guarded(with_axes(field, x)), routing)


def _completed(call: Call, routing: Routing, logits: Tensor) -> Routing:
    routing = checked(call.check.caller, routing, logits)
    call.check.tensor("routing.logits", routing.logits, logits.shape)
    if call.mask is None:
        return routing
    kept, chosen = (x & call.mask[:, None] for x in (routing.kept, routing.chosen))
    return routing._replace(kept=kept, chosen=chosen, mask=routing.mask & call.mask)
