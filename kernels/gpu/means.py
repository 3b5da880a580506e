"""The twins of ``reference.means``."""

import math
from collections.abc import Sequence

from torch import Tensor

from puremoe.kernels.reference import means as reference
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program

_MOST_CHUNKS = 256
_MOST_EXPERTS = 8192  # A block counts them in shared memory.


def forward(a: reference.Means) -> Sequence[Tensor]:
    if a.x.shape[-1] > _MOST_EXPERTS:
        return reference.forward(a)
    return (*_forward(*contiguous(*a)),)


def backward(b: reference.Backward) -> list[Tensor]:
    return _backward(*contiguous(b.of.x, b.of.mask, b.d_mean, b.tokens)) if b.needs[0] else []


@program
def _forward(
    p: Program, x: Buffer, mask: Buffer, experts: Buffer | None, chosen: Buffer | None
) -> list[Buffer]:
    *batch, tokens, count = x.shape
    chunks, counted = min(max(1, cdiv(tokens, 32)), _MOST_CHUNKS), count if experts else 0
    sizes = tokens, count, counted, chunks
    parts = p.empty((math.prod(batch) * chunks, 2 + counted + (counted or 1)), x.dtype)
    choices = experts, chosen, experts.shape[-1] if experts else 0
    args = sizes, x, mask, *choices, parts
    p.cuda(_kernel("sum_chunks", x), parts.shape[0], 256, *args, shared_bytes=4 * counted)
    shapes = (*batch, count) if experts else batch, (*batch, counted), batch, batch
    results = [p.empty(shape, x.dtype) for shape in shapes]
    p.cuda(_kernel("finish_means", x), math.prod(batch), 1024, sizes, parts, *results)
    return results


@program
def _backward(p: Program, x: Buffer, mask: Buffer, d_mean: Buffer, tokens: Buffer) -> list[Buffer]:
    dx, counted = p.empty(x.shape, x.dtype), x.shape[-1] * (d_mean.shape != tokens.shape)
    args = (*x.shape[-2:], counted, 0), mask.size, x, mask, d_mean, tokens, dx
    p.cuda(_kernel("mean_gradient", x), cdiv(mask.size, 8), 256, *args)
    return [dx]


def _kernel(name: str, x: Buffer) -> Kernel:
    return Kernel("means.cu", name, (f"VALUE={C_TYPES[x.dtype]}",))
