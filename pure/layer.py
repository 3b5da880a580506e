"""The Mixture-of-Experts layer."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.activations import activate
from puremoe.kernels.dense import over_tokens
from puremoe.kernels.precision import autocast, cast, wide
from puremoe.pure import keys
from puremoe.pure.biases import token_biases_p
from puremoe.pure.capacity import Capacity
from puremoe.pure.checks import Checker
from puremoe.pure.config import MoEConfig, Params, Shapes, expert_shapes, shared_shapes
from puremoe.pure.dispatch import Plan, as_matrix, bounded_plan, with_axes
from puremoe.pure.experts import affine, experts_p
from puremoe.pure.gates import LinearGate
from puremoe.pure.linear import linear, linear_p
from puremoe.pure.parallel.layout import Parallel
from puremoe.pure.parallel.ranks import Ranks
from puremoe.pure.parallel.renumbered import check_router
from puremoe.pure.permute import combine_p, gather_p
from puremoe.pure.plain import plain_p
from puremoe.pure.routers.balanced import ExpertChoice, Soft
from puremoe.pure.routers.fixed import Replay
from puremoe.pure.routers.scoring import Scoring, best
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.routing import Router, Routing, checked, each_field, masked
from puremoe.pure.severed import guarded, is_severing
from puremoe.pure.sharding.mesh import Axis
from puremoe.pure.sort import sort_p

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
    _check_arguments(params, x, config, mask)
    check_router(params["router"], config.router if router is None else router)
    if router is not None and (isinstance(router, Soft) or isinstance(config.router, Soft)):
        config = replace(config, router=router)  # Soft widens the gate, and rules out some options.
    if isinstance(config.capacity, Capacity) and config.capacity.per_sequence:
        config = replace(config, capacity=config.capacity.sized_for(x))  # While x has its axes.
    ranks = None if axis is None else Ranks(axis, config)
    if ranks:
        params = ranks.varying(params)
    real = None if mask is None else mask.reshape(mask.numel())
    exact = masked(as_matrix(x), real)  # The gate sees the tokens before autocast rounds them.
    experts, chooser = params["experts"], config.router if router is None else router
    tokens = autocast(exact)
    if config.expert_fn is None:
        shapes = ranks.shapes() if ranks else expert_shapes(config)
        experts = _ready("experts", experts, shapes, tokens)

    has_extras = mask is not None or bias is not None or ranks
    if not has_extras and _is_plain(config, chooser, params["router"], tokens):
        y, routing = _plain(params["router"], experts, exact, chooser, config)
    elif isinstance(chooser, Soft):
        if bias is not None:
            raise _check.fail("bias steers choices, and Soft makes none; leave it out")
        length = x.shape[-2] if x.ndim > 1 else 1
        logits = _logits(params["router"], exact, config)
        y, routing = _mix(experts, tokens, logits, config, real, length, ranks)
    else:
        logits = _logits(params["router"], exact, config)
        if isinstance(chooser, Replay):
            chooser = partial(chooser, in_place_of=config.router)
        chooser = ranks.router(chooser) if ranks else chooser
        routing, plan = _route(chooser, logits, config, real, bias, key)
        if ranks:
            y = ranks.apply(apply_experts, experts, tokens, routing.experts, plan, routing.weights)
        else:
            y = apply_experts(experts, tokens, plan, routing.weights, config)
    if config.shared_hidden:
        shared = _ready("shared", params["shared"], shared_shapes(config), tokens)
        y = y + masked(_apply_shared(shared, tokens, config), real)
    if x.ndim == 2 and not is_severing():
        return y, routing
    return with_axes(y, x), each_field(lambda field: guarded(with_axes(field, x)), routing)


def apply_experts(params: Any, x: Tensor, plan: Plan, weights: Tensor, config: MoEConfig) -> Tensor:
    """The routed experts' weighted sum for ``x [T, D]``, on the fused kernels where they apply."""
    weights, (targets, sources, offsets) = cast(weights, wide(x.dtype)), plan
    if config.weighting == "before":
        rows = _on_rows(params, gather_p(x, weights, targets, sources), offsets, config)
        return combine_p(rows, None, targets, sources)
    if config.expert_fn is not None or not isinstance(config.activation, str):
        rows = _on_rows(params, gather_p(x, None, targets, sources), offsets, config)
        return combine_p(rows, cast(weights, wide(rows.dtype)), targets, sources)
    return fused_experts(params, x, plan, weights, config.activation)


def fused_experts(params: Any, x: Tensor, plan: Plan, weights: Tensor, activation: str) -> Tensor:
    """The same for a named activation, with ``weights`` in at least float32."""
    up, up_bias, down = params["up"], params.get("up_bias"), params["down"]
    y, _ = experts_p(x, weights, up, up_bias, down, *plan, activation, False)
    if "down_bias" not in params:
        return y
    return y + token_biases_p(params["down_bias"], weights, *plan)


def _check_arguments(params: Params, x: Tensor, config: MoEConfig, mask: Tensor | None) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"moe: config is a {type(config).__name__}; call moe(params, x, config)")
    _check.floating("x", x)
    if x.ndim == 0 or x.shape[-1] != config.dim:
        width = x.shape[-1] if x.ndim else "none"
        raise _check.fail(f"x has width {width}, but config.dim is {config.dim}")
    shared = ["shared"] if config.shared_hidden else []
    _check.entries("params", params, ["router", "experts", *shared])
    if mask is not None:
        _check.boolean("mask", mask, x.shape[:-1])
        _check.same_device("mask", mask, "x", x)


def _ready(group: str, params: Params, shapes: Shapes, x: Tensor) -> Params:
    """A group of parameters, checked, and cast if autocast is on."""
    _check.params(f'params["{group}"]', params, shapes, x)
    ready = dict(params)
    for name, value in params.items():
        if value.dtype != x.dtype:
            ready[name] = autocast(value)
            _check.same_kind(f'params["{group}"]["{name}"]', ready[name], "x", x)
    return ready


def _is_plain(config: MoEConfig, router: Any, gate: Any, x: Tensor) -> bool:
    """Whether ``plain_p`` covers this layer."""
    weight = gate.get("weight") if isinstance(gate, dict) else None
    return (
        type(router) is TopK
        and router.is_plain_softmax()
        and type(config.gate) is LinearGate
        and not (config.gate.bias or config.expert_bias or config.weighting == "before")
        and isinstance(config.activation, str)
        and config.capacity is None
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
    return y, Routing(chosen, weights, kept, logits, probs, kept[:, 0], logits)


def _logits(gate: Any, x: Tensor, config: MoEConfig) -> Tensor:
    logits = config.gate(gate, x)
    _check.floating("the gate's output", logits, (x.shape[0], config.gate_outputs))
    return cast(logits, wide(logits.dtype))


def _route(
    router: Router,
    logits: Tensor,
    config: MoEConfig,
    mask: Tensor | None,
    bias: Tensor | None,
    key: Tensor | None,
) -> tuple[Routing, Plan]:
    routing = router(logits, mask=mask, bias=bias, key=key)
    if type(router) is not TopK:  # A user's router may have slipped, or ignored the mask.
        routing = checked("moe", routing)
        _check.tensor("routing.logits", routing.logits, logits.shape)
        if mask is not None:
            routing = routing._replace(kept=routing.kept & mask[:, None], mask=routing.mask & mask)
    # A subclass may keep more than that, and the plan would have no rows for the rest.
    slots = router.slots(*logits.shape) if type(router) is ExpertChoice else None
    if config.capacity is None:
        return routing, bounded_plan(routing, None, None, slots)
    lottery = None if key is None else keys.fold_in(key, 0)
    plan = bounded_plan(routing, config.capacity, lottery, slots)
    return routing._replace(kept=plan.kept), plan


def _mix(
    params: Any,
    x: Tensor,
    logits: Tensor,
    config: MoEConfig,
    mask: Tensor | None,
    length: int,
    ranks: Ranks | None,
) -> tuple[Tensor, Routing]:
    """Soft MoE on sequences of ``length`` tokens. Its routing sums each expert's slots."""
    count, slots = config.num_experts, logits.shape[-1] // config.num_experts
    sequences = len(x) // max(length, 1)
    logits = masked(logits, mask)
    bids = logits if mask is None else logits.where(mask[:, None], torch.finfo(logits.dtype).min)

    def by_sequence(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (sequences, length))

    inputs = over_tokens(linear_p, cast(by_sequence(bids).softmax(1), x.dtype), by_sequence(x))
    rows = inputs.unflatten(1, (count, slots)).transpose(0, 1).flatten(0, 2)
    if ranks:  # Each slot travels as a token with one choice.
        owners = torch.arange(count, device=x.device).repeat_interleave(sequences * slots)[:, None]
        every = torch.ones_like(owners, dtype=torch.bool)
        plan = Plan(*sort_p(owners, every, count, len(rows)))
        rows = ranks.apply(apply_experts, params, rows, owners, plan, every.to(logits.dtype))
    else:
        offsets = torch.arange(count + 1, dtype=torch.int32, device=x.device) * (sequences * slots)
        rows = _on_rows(params, rows, offsets, config)
    outputs = rows.unflatten(0, (count, sequences, slots)).transpose(0, 1).flatten(1, 2)
    y = linear(cast(by_sequence(logits.softmax(-1)), rows.dtype), outputs.mT).flatten(0, 1)
    pooled = logits.unflatten(-1, (count, slots)).logsumexp(-1)
    return masked(y, mask), Scoring(normalize=False).route(
        pooled, best("Soft", pooled, count), mask
    )


def _on_rows(params: Any, rows: Tensor, offsets: Tensor, config: MoEConfig) -> Tensor:
    """The experts, unfused."""
    if config.expert_fn is not None:
        out = config.expert_fn(params, rows, offsets[1:] - offsets[:-1])
        _check.floating("expert_fn's output", out, (len(rows), "D"))
        return out
    hidden = _activate(affine(rows, params["up"], params.get("up_bias"), offsets), config)
    return affine(hidden, params["down"], params.get("down_bias"), offsets)


def _apply_shared(params: Params, x: Tensor, config: MoEConfig) -> Tensor:
    y = linear(_activate(linear(x, params["up"]), config), params["down"])
    return y * linear(x, params["gate"]).sigmoid() if config.shared_gate else y


def _activate(pre: Tensor, config: MoEConfig) -> Tensor:
    f = config.activation
    hidden = activate(pre, f) if isinstance(f, str) else f(pre)
    _check.floating("the activation's output", hidden, (len(pre), pre.shape[1] // config.parts))
    return cast(hidden, pre.dtype)  # Autocast runs some functions in float32.
