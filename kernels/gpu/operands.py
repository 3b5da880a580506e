"""Describing tensors to the Triton kernels: as pointers with strides, or to the copy engine."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor


class Weight(NamedTuple):
    """``[stacks, E, out, in]``; batch ``b`` uses the stack ``b // sharers % stacks``."""

    stacked: Tensor
    sharers: int

    @classmethod
    def of(cls, weight: Tensor, batch: torch.Size) -> "Weight":
        """Fold a weight's batch axes into one, without copying those that only broadcast."""
        while weight.ndim > 3 and weight.stride(-4) == 0:
            weight = weight.select(-4, 0)
        sharers = math.prod(batch[weight.ndim - 3 :])
        while weight.ndim > 3 and weight.stride(0) == 0:
            weight = weight[0]
        return cls(weight[None] if weight.ndim == 3 else weight.flatten(0, -4), sharers)

    @property
    def transposed(self) -> bool:
        return self.stacked.stride(-1) != 1

    def arguments(self, n: int, k: int, tma: bool) -> tuple[Any, ...]:
        """The kernels' ``weight, weight_strides, experts, sharers, stacks``."""
        shape, strides, block = [*self.stacked.shape], [*self.stacked.stride()], [1, 1, n, k]
        counts = shape[1], self.sharers, shape[0]
        if self.transposed:
            for axes in shape, strides, block:
                axes[2], axes[3] = axes[3], axes[2]
        # The gate and up halves must both start on 16 bytes, and so half the width is checked.
        if tma and _aligned(self.stacked, strides) and shape[3] * self.stacked.itemsize % 32 == 0:
            return TensorDescriptor(self.stacked, shape, strides, block), None, *counts
        return self.stacked, self.stacked.stride(), *counts


def rows(
    x: Tensor, block: tuple[int, int] | None = None, *, ragged: bool = False
) -> tuple[Any, int | None]:
    """``x`` as a matrix with contiguous rows, and its row stride; given a block, maybe for TMA."""
    if x.ndim != 2:
        x = x.flatten(0, -2)
    if x.stride(1) != 1 and x.shape[1] != 1:
        x = x.contiguous()
    if block is None or not _aligned(x, x.stride()) or len(x) > 1 << 30:
        return x, x.stride(0)
    describe = create_ragged_descriptor if ragged else TensorDescriptor.from_tensor
    return describe(x, [*block]), None


def precision(x: Tensor) -> str:
    is_tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_tf32 else "ieee"


def _aligned(x: Tensor, strides: Any) -> bool:
    *outer, inner = strides
    on_16_bytes = all(stride > 0 and stride * x.itemsize % 16 == 0 for stride in outer)
    return inner == 1 and on_16_bytes and x.data_ptr() % 16 == 0 and x.numel() > 0
