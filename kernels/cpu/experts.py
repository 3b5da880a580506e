"""The twins of ``reference.experts``, on torch's number of threads."""

from array import array
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from puremoe.kernels import activations, spent
from puremoe.kernels.cpu.operands import address, bits, call, gradient, merged, rows, stack
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference import experts as reference
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.matmul import no_squares

_OPERATIONS = "number", "where", *activations.UNARY, *activations.BINARY  # As in csrc/formula.h.


def forward(a: Experts) -> tuple[Tensor, Tensor]:
    x = a.x
    if not x.numel():
        return reference.forward(a)
    y = x.new_empty(*x.shape[:-1], a.down.shape[-2], dtype=wide(x.dtype))
    pre = x.new_empty(*a.sources.shape, a.up.shape[-2] if a.save else 0)
    _run("experts_forward", a, 0, pre if a.save else None, True, *stack(merged(y, 2)))
    return cast(y, x.dtype), pre


def backward(b: Backward) -> list[Tensor]:
    a, x, needs = b.of, b.of.x, b.needs
    if not x.numel():
        return reference.backward(b)
    d_y, d_pre = rows(cast(b.d_y, x.dtype)), None
    if needs[0] or needs[2] or needs[3]:
        d_pre = merged(b.pre if spent.claim(b.pre) else b.pre.new_empty(b.pre.shape), 2)
    dx = x.new_empty(x.shape, dtype=wide(x.dtype)) if needs[0] else None
    d_weights = x.new_empty(a.weights.shape, dtype=wide(x.dtype)) if needs[1] else None
    words = [*stack(d_y), *stack(d_pre), *stack(dx if dx is None else merged(dx, 2))]
    words += address(d_weights), prod(x.shape[: b.keep])
    totals = [_room(b, weight, need) for weight, need in zip(a[2:6], needs[2:], strict=True)]
    for need, total in zip(needs[2:], totals, strict=True):
        words += gradient(need, total)
    _run("experts_backward", a, 1, b.pre, bool(needs[4]), *words)
    grads = None if dx is None else cast(dx, x.dtype), d_weights, *totals
    return [grad for grad in grads if grad is not None]


def _room(b: Backward, weight: Tensor | None, need: int) -> Tensor | None:
    """For a weight's gradient, or the sums of its squares."""
    a = b.of
    if weight is None or not need:
        return None
    if need == SQUARES:
        return no_squares(a.offsets)
    return a.x.new_empty(*a.x.shape[: b.keep], *weight.shape[a.up.ndim - 3 :])


def _run(
    name: str, a: Experts, order: int, pre: Tensor | None, keeps_hidden: bool, *more: int
) -> None:
    """Lay out an ``Experts``, with the formula up to derivative ``order``, and then ``more``."""
    dtype, (*batch, tokens, choices), count = a.x.dtype, a.weights.shape, a.sources.shape[-1]
    weights, batches = cast(a.weights, wide(dtype)), prod(batch)
    dense = weights.contiguous(), a.sources.contiguous(), a.offsets.contiguous()
    up, down = merged(cast(a.up, dtype), 4), merged(cast(a.down, dtype), 4)
    up_bias, down_bias = _as_rows(a.up_bias, dtype), _as_rows(a.down_bias, dtype)
    stacks = rows(a.x), up, up_bias, down, down_bias, None if pre is None else rows(pre)
    hidden = weights.new_empty(batches * count * down.shape[-1]) if keeps_hidden else None
    formula, steps = _formula(a.activation, order)
    words = [*formula, steps.buffer_info()[0], batches, tokens, choices, count]
    words += map(address, dense)
    for x in stacks:
        words += stack(x)
    call(name, *words, address(hidden), *more)


def _as_rows(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else merged(cast(bias, dtype).unsqueeze(-2), 4)


@lru_cache(256)
def _formula(text: str, order: int) -> tuple[tuple[int, ...], "array[int]"]:
    """The words of a ``Formula`` but for the last, and the steps whose address that is."""
    activation, steps = activations.parse(text), array("q")
    code = activation.formula.up_to(order)
    for name, *operands in code.steps:
        number = 0.0
        if name in ("number", "constant"):
            number = operands[0] if name == "number" else activation.constants[operands[0]]
            name, operands = "number", []
        steps.extend((_OPERATIONS.index(name), *(*operands, 0, 0, 0)[:3], bits(number)))
    results = (*code.results, 0, 0)[:3]
    return (code.parts, activation.alternates, *results, len(code.steps)), steps
