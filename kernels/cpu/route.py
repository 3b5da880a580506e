"""The twins of ``reference.route``, on torch's number of threads."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, empty_like

from puremoe.kernels.cpu.operands import DTYPES, address, bits, call, gradient, merged, rows, stack
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference import route as reference
from puremoe.kernels.reference.route import Backward, Route, tokens_for, top_k

__all__ = ["backward", "forward", "top_k"]

_SCORES = "softmax", "softmax_after", "sigmoid"  # As in csrc/route.cpp.


def forward(a: Route) -> Sequence[Tensor]:
    x, gate, k = a.x, a.gate, a.rule.k
    if not x.numel():
        return reference.forward(a)
    *batch, tokens, count = x.shape
    real = x.dtype
    if gate is not None:
        count, real = gate.shape[-2], wide(real, gate.dtype)
    logits = x.new_empty(*batch, tokens, count, dtype=real)
    weights = logits.new_empty(*batch, tokens, k)
    kept = empty_like(weights, dtype=torch.bool)
    choices = empty_like(weights, dtype=torch.int64), kept, empty_like(kept)
    shapes = [(tokens, k), (tokens * k,), (count + 1,)] if a.rule.plans else [(0,)] * 3
    plan = [x.new_empty(*batch, *shape, dtype=torch.int32) for shape in shapes]
    results = logits, empty_like(logits), weights, *choices, kept.new_empty(*batch, tokens), *plan
    bias = None if a.bias is None else cast(a.bias, real).contiguous()
    addresses = [*map(Tensor.data_ptr, results)]
    _run("route_forward", a, x, logits, *addresses, address(bias), a.rule.plans)
    return results


def backward(b: Backward, dx: Tensor | None = None) -> list[Tensor]:
    a, x, gate, real = b.of, b.of.x, b.of.gate, b.probs.dtype
    if not x.numel():
        return reference.backward(b, dx)
    given = b.logits, b.probs, b.weights, b.experts, b.d_logits, b.d_probs, b.d_weights
    dense = [y if y is None else y.contiguous() for y in given]
    g, adds, d_gate = b.probs.new_empty(b.probs.shape), dx is not None, None
    if gate is not None and b.needs[0]:
        dx = _readable(x.new_empty(x.shape) if dx is None else dx.contiguous(), real)
    if gate is not None and b.needs[1] == SQUARES:
        d_gate = x.new_empty(x.shape[:-2], dtype=torch.float64)
    elif gate is not None and b.needs[1]:
        d_gate = _readable(gate.new_empty((*x.shape[: b.keep], *gate.shape[-2:])), real)
    words = [*map(address, (*dense, g)), *stack(dx if dx is None else merged(dx, 2)), adds]
    words += prod(x.shape[: b.keep]), *gradient(b.needs[1], d_gate)
    _run("route_backward", a, tokens_for(b), b.probs, *words)
    if gate is None:
        return [g] if b.needs[0] else []
    grads = [] if dx is None else [cast(dx, x.dtype)]
    if d_gate is not None:
        grads.append(d_gate if b.needs[1] == SQUARES else cast(d_gate, gate.dtype))
    return grads


def _run(name: str, a: Route, x: Tensor, probs: Tensor, *more: int) -> None:
    """Lay out a ``Route`` as far as its mask, and then ``more``."""
    rule, real, (*batch, tokens, count) = a.rule, probs.dtype, probs.shape
    x, mask = rows(_readable(x, real)), None if a.mask is None else a.mask.contiguous()
    gate = None if a.gate is None else merged(_readable(a.gate, real), 3)
    options = _SCORES.index(rule.score), rule.k, rule.normalize, *rule[4:7], bits(rule.scale)
    sizes = prod(batch), tokens, count, DTYPES.index(real)
    call(name, *options, *sizes, *stack(x), *stack(gate), address(mask), *more)


def _readable(x: Tensor, real: torch.dtype) -> Tensor:
    """Code that computes in float32 converts narrower dtypes itself."""
    return cast(x, real) if real == torch.float64 else x
