"""The twins of ``reference.route``. A small gate's products join the same program."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels.gpu import gate, sort
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.reference import route as reference
from puremoe.kernels.reference.route import Backward, Route, Rule, tokens_for
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program

_MOST_EXPERTS = 2048  # A warp holds their scores, and more would take long to compile.
_SCORES = "softmax", "softmax_after", "sigmoid"  # As in ``route.cu``.


def forward(a: Route) -> Sequence[Tensor]:
    mask, bias = contiguous(a.mask, a.bias)
    if a.gate is not None and (routed := _from_tokens(a.x, a.gate, mask, bias, rule=a.rule)):
        return (*routed,)
    if (a.x.shape[-1] if a.gate is None else a.gate.shape[-2]) > _MOST_EXPERTS:
        return reference.forward(a)
    logits = reference.unmasked_logits(a)
    return logits, *_from_logits(logits, mask, bias, rule=a.rule)


def backward(b: Backward, dx: Tensor | None = None) -> list[Tensor]:
    if b.probs.shape[-1] > _MOST_EXPERTS or b.needs[1] == SQUARES:
        return reference.backward(b, dx)
    a, given = b.of, contiguous(*b[1:-2], b.of.mask)
    x = tokens_for(b)
    if a.gate is not None:
        grads = _to_tokens(x, a.gate, dx, *given, rule=a.rule, needs=(*b.needs,))
        if grads is not None:
            return grads if dx is None else [dx, *grads]
    g = _to_logits(*given, rule=a.rule, dtype=reference.gradient_dtype(a))
    return reference.through_gate(b, x, g, dx)


def top_k(scores: Tensor, k: int) -> Tensor:
    if scores.shape[-1] > _MOST_EXPERTS:
        return reference.top_k(scores, k)
    return _top_k(scores.contiguous(), k=k)


def _emit_route(
    p: Program, logits: Buffer, mask: Buffer | None, bias: Buffer | None, rule: Rule
) -> list[Buffer]:
    """All that follows the logits in a ``Routed``. It zeroes the masked tokens' logits."""
    *batch, tokens, count = logits.shape
    probs, real = p.empty(logits.shape, logits.dtype), p.empty((*batch, tokens), torch.bool)
    dtypes = logits.dtype, torch.int64, torch.bool, torch.bool
    _, experts, kept, _ = choices = [p.empty((*batch, tokens, rule.k), dtype) for dtype in dtypes]
    results = probs, *choices, real
    _for_each_token(p, "route", logits, _struct(rule), (mask, bias, tokens), logits, *results)
    if not rule.plans:
        return [*results, *(p.empty((*batch, 0), torch.int32) for _ in range(3))]
    return [*results, *sort.emit_sort(p, experts, kept, count, tokens * rule.k)]


def _emit_logits_gradient(p: Program, *given: Buffer, rule: Rule, dtype: torch.dtype) -> Buffer:
    """``given`` are the tensors of a ``Backward``, and the mask."""
    g = p.empty(given[4].shape, dtype)
    _for_each_token(p, "logits_gradient", g, _struct(rule), *given, g)
    return g


_from_logits, _to_logits = program(_emit_route), program(_emit_logits_gradient)


@program
def _from_tokens(
    p: Program, x: Buffer, weight: Buffer, mask: Buffer | None, bias: Buffer | None, rule: Rule
) -> list[Buffer] | None:
    if not gate.fits(x, weight) or weight.shape[0] > _MOST_EXPERTS:
        return None
    logits = gate.emit_logits(p, x, weight)
    return [logits, *_emit_route(p, logits, mask, bias, rule)]


@program
def _to_tokens(
    p: Program,
    x: Buffer,
    weight: Buffer,
    dx: Buffer | None,
    *given: Buffer,
    rule: Rule,
    needs: Sequence[int],
) -> list[Buffer] | None:
    if not gate.fits(x, weight):
        return None
    g = _emit_logits_gradient(p, *given, rule=rule, dtype=x.dtype)
    grads = [p.empty(x.shape, x.dtype)] if needs[0] and not dx else []
    if needs[0]:
        gate.emit_input_gradient(p, g, weight, dx, dx or grads[0])
    return [*grads, gate.emit_gradient(p, g, x)] if needs[1] else grads


@program
def _top_k(p: Program, scores: Buffer, k: int) -> Buffer:
    chosen = p.empty((*scores.shape[:-1], k), torch.int64)
    _for_each_token(p, "top_k", scores, k, scores, chosen)
    return chosen


def _struct(rule: Rule) -> tuple[float, ...]:
    return rule.k, _SCORES.index(rule.score), rule.normalize, float(rule.scale), *rule[4:7]


def _for_each_token(p: Program, name: str, like: Buffer, *args: object) -> None:
    """``like [T, E]`` gives the sizes, and the type that the kernel is compiled for."""
    defines = f"VALUE={C_TYPES[like.dtype]}", f"SHARE={cdiv(like.shape[-1], 32)}"
    tokens = math.prod(like.shape[:-1])
    p.cuda(Kernel("route.cu", name, defines), cdiv(tokens, 8), 256, tokens, like.shape[-1], *args)
