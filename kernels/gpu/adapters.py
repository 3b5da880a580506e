"""The twins of ``reference.adapters``. An adapter is a second term in its weight's products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels import spent
from puremoe.kernels.gpu import experts, operands, passes
from puremoe.kernels.gpu.passes import Adapter, Operands, Options, Wanted
from puremoe.kernels.gpu.products import Weight
from puremoe.kernels.reference import adapters as reference
from puremoe.kernels.reference.adapters import Adapters, Backward
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program


def forward(a: Adapters) -> Sequence[Tensor]:
    if a.of.sources.numel() == 0:
        return reference.forward(a)
    tensors, constants = _ready(a, transposed=False)
    y, pre, low = _forward(*tensors, **constants, save=a.of.save)
    return y, pre, low if a.up_a is None else _cropped(low, low.shape[-2], a.up_a.shape[-2])


def backward(b: Backward) -> list[Tensor]:
    if b.of.of.sources.numel() == 0:
        return reference.backward(b)
    tensors, constants = _ready(b.of, transposed=True)
    wanted = Wanted._make((*b.needs[:6], b.keep, spent.claim(b.pre), *b.needs[6:]))
    given = contiguous(b.d_y, b.pre, _padded(b.low, -1))
    grads = _backward(*given, *tensors, **constants, wanted=wanted)
    factors = [x for x, need in zip(b.of[1:5], b.needs[6:], strict=True) if need and x is not None]
    for i, x in enumerate(factors, len(grads) - len(factors)):
        grads[i] = _cropped(grads[i], *x.shape[-2:])
    return grads


def _padded(x: Tensor, axis: int) -> Tensor:
    """To a rank that Hopper's kernel takes."""
    short = -x.shape[axis] % 8
    return F.pad(x, (0, short) if axis == -1 else (0, 0, 0, short)) if short else x


def _cropped(x: Tensor, height: int, width: int) -> Tensor:
    if x.shape[-2] <= height and x.shape[-1] <= width:
        return x
    return x[..., :height, :width].clone(memory_format=torch.contiguous_format)


def _ready(a: Adapters, transposed: bool) -> tuple[list[Tensor | None], dict[str, Any]]:
    tensors, options = experts.ready(a.of, transposed)
    factors: list[Any] = [None] * 4
    sharers = [0] * 4
    for i, x in enumerate(a[1:5]):
        if x is not None:
            x, sharers[i] = operands.stack(x, a.of.x.shape[:-2], transposed=transposed)
            x = _padded(x, -1 if i % 2 else -2)
            factors[i] = operands.stored_like(x, tensors[2 if i < 2 else 4])
    return [*factors, *tensors], {"options": options, "sharers": (*sharers,)}


def _adapters(factors: Sequence[Buffer], sharers: Sequence[int]) -> list[Adapter | None]:
    weights = [x and Weight.of(x, n) for x, n in zip(factors, sharers, strict=False)]
    return [weights[i] and Adapter(*weights[i : i + 2]) for i in (0, 2)]


@program
def _forward(
    p: Program, *given: Any, options: Options, sharers: Sequence[int], save: bool
) -> list[Buffer]:
    return passes.forward(p, Operands(*given[4:], *_adapters(given, sharers)), options, save)


@program
def _backward(
    p: Program,
    dy: Buffer,
    pre: Buffer,
    low: Buffer,
    *given: Any,
    options: Options,
    sharers: Sequence[int],
    wanted: Wanted,
) -> list[Buffer]:
    a = Operands(*given[4:], *_adapters(given, sharers))
    return passes.backward(p, a, options, dy, pre, wanted, low=low)
