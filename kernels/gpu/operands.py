"""Describing buffers to the Triton kernels: as pointers with strides, or to the copy engine."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor

from puremoe.kernels.gpu.program import Buffer, Descriptor


def stack(weight: Tensor, batch: Sequence[int]) -> tuple[Tensor, int]:
    """Fold a weight's batch axes into at most one, without copying those that only broadcast.

    Returns it with ``sharers``: batch ``b`` uses the weights ``b // sharers % stacks``.
    """
    while weight.ndim > 3 and weight.stride(-4) == 0:
        weight = weight.select(-4, 0)
    sharers = math.prod(batch[weight.ndim - 3 :])
    while weight.ndim > 3 and weight.stride(0) == 0:
        weight = weight[0]
    return weight.flatten(0, -4) if weight.ndim > 4 else weight, sharers


def weight(stacked: Buffer, sharers: int, block: tuple[int, int] | None) -> tuple[Any, ...]:
    """The kernels' ``weight, weight_strides, experts, sharers, stacks``."""
    if len(stacked.shape) == 3:
        shape, strides = (1, *stacked.shape), (stacked.strides[0], *stacked.strides)
        stacked = stacked._replace(shape=shape, strides=strides)
    counts = stacked.shape[1], sharers, stacked.shape[0]
    if block is not None:
        seen, box = (stacked.transposed(), block[::-1]) if transposed(stacked) else (stacked, block)
        # A transposed weight's up half must start on 16 bytes too.
        if _copyable(seen, seen.strides) and seen.shape[3] * seen.dtype.itemsize % 32 == 0:
            return Descriptor(seen, seen.shape, seen.strides, (1, 1, *box)), None, *counts
    return stacked, stacked.strides, *counts


def transposed(weight: Buffer) -> bool:
    return weight.strides[-1] != 1


def rows(
    x: Buffer, block: tuple[int, int] | None = None, *, ragged: bool = False
) -> tuple[Buffer | Descriptor, int | None]:
    """A contiguous buffer and its row stride; or, given a block, a descriptor if it allows one.

    A ragged descriptor reads zeros past the end of whichever group the kernel names.
    """
    shape, strides = (math.prod(x.shape[:-1]), x.shape[-1]), (x.shape[-1], 1)
    if block is None or not _copyable(x, strides) or shape[0] > 1 << 30:
        return x, strides[0]
    if not ragged:
        return Descriptor(x, shape, strides, block), None
    made = create_ragged_descriptor(torch.empty(shape, dtype=x.dtype, device="meta"), block)
    return Descriptor(x, (*made.shape,), (*made.strides,), (*made.block_shape,)), None


def precision(x: Tensor) -> str:
    is_tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_tf32 else "ieee"


def _copyable(x: Buffer, strides: Sequence[int]) -> bool:
    *outer, inner = strides
    on_16_bytes = all(stride > 0 and stride * x.dtype.itemsize % 16 == 0 for stride in outer)
    return inner == 1 and on_16_bytes and x.aligned
