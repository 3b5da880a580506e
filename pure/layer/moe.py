"""The Mixture-of-Experts layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from puremoe.kernels.layer import Layer
from puremoe.kernels.precision import autocast
from puremoe.pure.activations.fusing import text_of
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call, begin
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.experts import (
    in_order,
    is_plain,
    ready_experts,
    shared_experts,
    weighted_sum,
)
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.renumbered import check_router
from puremoe.pure.layer.route import choose, drops_nothing, gate_logits, gate_weight
from puremoe.pure.layer.soft import mix
from puremoe.pure.ops.layer import layer_p
from puremoe.pure.routers.dispatch import with_axes
from puremoe.pure.routers.routing import Router, Routing, is_fused, traits_of
from puremoe.pure.routers.steered import bias_for
from puremoe.pure.routers.top_k import as_routing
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
    bias = bias_for(config.router, bias, x.device)
    slots = traits_of(chooser).slots
    if router is not None and (slots or traits_of(config.router).slots):
        # Slots widen the gate, and rule out some options.
        call = call._replace(config=replace(call.config, router=router))
    others = {name: params[name] for name in ("router", *shared)}
    others = call.ranks.everywhere(others) if call.ranks else others
    gate, tokens = others["router"], autocast(call.x)
    experts = ready_experts(call, params["experts"], tokens)

    if slots:
        if bias is not None:
            raise _check.fail("bias steers choices, and Soft makes none; leave it out")
        length = x.shape[-2] if x.ndim > 1 else 1
        y, routing = mix(call, experts, tokens, gate_logits(call, gate), length)
    else:
        y, routing = _in_a_row(call, gate, experts, tokens, chooser, bias, key)
    if config.shared_hidden:
        y = y + shared_experts(call, others["shared"], tokens)
    return with_axes(y, x), call.returned(routing, x)


def _in_a_row(
    call: Call,
    gate: Any,
    experts: Any,
    tokens: Tensor,
    router: Any,
    bias: Tensor | None,
    key: Tensor | None,
) -> tuple[Tensor, Routing]:
    """The two halves. Where nothing stands between their primitives, autograd sees one node."""
    config = call.config
    is_direct = is_fused(router) and drops_nothing(config) and call.ranks is None
    weight = gate_weight(call, gate) if is_direct and is_plain(config, experts) else None
    if weight is not None and (
        activation := text_of(config.activation, tokens, config.parts, config.hidden)[0]
    ):
        choice = router.operands(call.x, weight, call.mask, bias, True)
        y, *routed = layer_p(Layer(choice, *in_order(experts), activation))
        return y, as_routing(routed)
    routing, plan = choose(call, gate, router, bias, key, plans=True)
    assert plan is not None
    return weighted_sum(call, experts, tokens, routing.experts, plan, routing.weights), routing
