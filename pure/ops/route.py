"""The gate, scores, bias, mask, groups, top-k and plan as one primitive, with one backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.route import (
    Backward,
    Route,
    Routed,
    logits_gradient,
    masked,
    through_gate,
    tokens_for,
    weigh,
)
from puremoe.pure.ops.fused import Results, fused
from puremoe.pure.ops.linear import matmul, wide_linear, wide_matmul
from puremoe.pure.primitive import Operation, batch_in_front, primitive


def _unfused(a: Route) -> Results:
    x = masked(a.x, a.mask)
    logits = x.clone() if a.gate is None else masked(wide_linear(x, a.gate), a.mask)
    bias = None if a.bias is None else a.bias.detach()
    routed = Routed(*route_p(Route(a.rule, logits.detach(), None, a.mask, bias)))
    return logits, *weigh(a.rule, logits, routed.experts, a.mask), *routed[3:]


def fake(a: Route) -> Results:
    *batch, tokens, count = a.x.shape
    real, index, k = a.x.dtype, torch.int32, a.rule.k
    if a.gate is not None:
        count, real = a.gate.shape[-2], wide(real, a.gate.dtype)
    plan = [(tokens, k), (tokens * k,), (count + 1,)] if a.rule.plans else [(0,)] * 3
    results = (
        *[((tokens, count), real)] * 2,
        *[((tokens, k), dtype) for dtype in (real, torch.int64, torch.bool, torch.bool)],
        ((tokens,), torch.bool),
        *[(shape, index) for shape in plan],
    )
    return tuple(a.x.new_empty((*batch, *shape), dtype=dtype) for shape, dtype in results)


def saved(a: Route, routed: Results) -> Backward:
    logits, probs, weights, experts = routed[:4]
    # A balancing bias has no gradient, and may be updated in place before the backward pass.
    operands = Route(a.rule, a.x, a.gate, a.mask, None)
    scores = logits if a.rule.score == "sigmoid" else None
    keep = 0 if a.gate is None else a.gate.ndim - 2
    return Backward(operands, None, None, None, scores, probs, weights, experts, keep, ())


def _save(run: Callable[[Route], Results], a: Route) -> tuple[Results, Backward, None]:
    return (routed := run(a)), saved(a, routed), None


def unfused_backward(b: Backward, dx: Tensor | None = None) -> list[Tensor]:
    grads = through_gate(b, tokens_for(b), logits_gradient(b), None, matmul, wide_matmul)
    return grads if dx is None else [grads[0] + dx, *grads[1:]]


# Returns the fields of a ``Routed``.
route_p: Callable[[Route], Results]
route_p, _ = fused(
    "route",
    Route,
    Backward,
    results=len(Routed._fields),
    gradients=("x", "gate"),
    weights={"gate": 2},
    rows=lambda b: {"gate": b.probs.shape[-2]},
    fake=fake,
    unfused=_unfused,
    save=_save,
    unfused_backward=unfused_backward,
)

top_k_p: Operation = primitive(
    "top_k(Tensor scores, int k) -> Tensor",
    kernel=lambda scores, k: backend.load("route", scores.device).top_k(scores, k),
    fake=lambda scores, k: scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64),
    batch=batch_in_front(lambda: top_k_p),
)
