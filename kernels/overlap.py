"""Whether tensors share memory."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

_MOST_WORK: Any = 100_000  # The exact question is NP-hard. Slices and transposes take a few steps.


def find_overlap(
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    address: Callable[[Tensor], Any] = Tensor.data_ptr,
) -> tuple[int, int] | None:
    """Two positions in ``[*written, *read]`` that share memory, at least one of them written."""
    tensors = [*written, *read]
    # Meta tensors and autograd's symbolic zeros are at address zero.
    starts = sorted((at, i) for i, x in enumerate(tensors) if x.numel() and (at := int(address(x))))
    reaching: list[tuple[int, int, int]] = []  # The earlier tensors that end past this one's start.
    for start, i in starts:
        reaching = [span for span in reaching if span[1] > start]
        for other_start, _, other in reaching:
            if min(other, i) < len(written) and _touch(
                tensors[other], tensors[i], start - other_start
            ):
                return min(other, i), max(other, i)
        reaching.append((start, start + _extent(tensors[i]), i))
    return None


def may_overlap_itself(x: Tensor) -> bool:
    """False if each axis steps over all that the axes of smaller strides span."""
    if x.is_contiguous():
        return False
    axes = [(stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    for i, (stride, _) in enumerate(axes):
        inner = [
            step * (size - 1) for j, (step, size) in enumerate(axes) if j != i and step <= stride
        ]
        if stride <= sum(inner):
            return True
    return False


def _extent(x: Tensor) -> int:
    """The bytes from its first entry to the end of its last."""
    if x.is_contiguous():
        return int(x.numel()) * x.itemsize
    last = sum(stride * (size - 1) for stride, size in zip(x.stride(), x.shape, strict=True))
    return int(last + 1) * x.itemsize


def _touch(x: Tensor, y: Tensor, distance: int) -> bool:
    """Strided views may interleave without touching."""
    try:
        return np.shares_memory(_outline(x, 0), _outline(y, distance), _MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _outline(x: Tensor, offset: int) -> np.ndarray:
    """An array with the layout of ``x``, at an address that must never be read."""
    layout = {
        "shape": tuple(map(int, x.shape)),
        "strides": tuple(int(stride) * x.itemsize for stride in x.stride()),
        "typestr": f"|V{x.itemsize}",
        "data": (4096 + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
