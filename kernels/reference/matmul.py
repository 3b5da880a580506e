"""Grouped matrix products, as a loop over the groups.

``offsets [..., E + 1]`` says where each expert's rows start. A weight's batch axes are the first
few of the rows' batch axes, and the rows' other batch axes share it.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import gram
from puremoe.kernels.precision import cast, double_device

Batch = tuple[Any, ...]  # Integers, which go on to index tensors together with slices.


def groups(offsets: Tensor) -> Iterator[tuple[Batch, int, slice]]:
    """The batch index, the expert and the rows of each group that has any."""
    batches = product(*map(range, offsets.shape[:-1]))
    for batch, starts in zip(batches, offsets.reshape(-1, offsets.shape[-1]).tolist(), strict=True):
        for expert, (start, end) in enumerate(pairwise(starts)):
            if end > start:
                yield batch, expert, slice(start, end)


def grouped_matmul(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """``out[r] = weight[expert of r] @ rows[r]``, and zero for spare rows."""
    out = rows.new_zeros((*rows.shape[:-1], weight.shape[-2]))
    own = weight.ndim - 3
    for batch, expert, span in groups(_without_repeats(offsets, own)):
        place = (*batch, ..., span, slice(None))
        matrix = weight[(*batch[:own], expert)].T
        if len(batch) == rows.ndim - 2:
            torch.mm(rows[place], matrix, out=out[place])
        else:
            out[place] = torch.matmul(rows[place].detach(), matrix.detach(), out=out.new_empty(0))
    return out


def grouped_outer(a: Tensor, b: Tensor, offsets: Tensor, keep: int) -> Tensor:
    """``out[e] = a[rows of e].T @ b[rows of e]``, summed over all but ``keep`` batch axes."""
    shape = (*offsets.shape[:keep], offsets.shape[-1] - 1, a.shape[-1], b.shape[-1])
    out = accumulator(a, shape, summed=offsets.ndim - 1 > keep)
    for batch, expert, span in groups(offsets):
        add_outer(out[(*batch[:keep], expert)], a[(*batch, span)], b[(*batch, span)])
    return out.to(a.dtype)


def grouped_squares(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """For each group of each batch, the sum of the squares of ``grouped_outer``'s matrix."""
    out = no_squares(offsets)
    for batch, expert, span in groups(offsets):
        out[(*batch, expert)] = gram.squares(a[(*batch, span)], b[(*batch, span)])
    return out


def no_squares(offsets: Tensor) -> Tensor:
    shape = *offsets.shape[:-1], offsets.shape[-1] - 1
    return offsets.new_zeros(shape, dtype=torch.float64, device=double_device(offsets.device))


def accumulator(like: Tensor, shape: tuple[int, ...], *, summed: bool) -> Tensor:
    """Zeros for a weight's gradient, widened if several batches are going to add to them."""
    return like.new_zeros(shape, dtype=torch.float32 if summed and like.itemsize < 4 else None)


def add_outer(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(cast(a.T, total.dtype), cast(b, total.dtype))


def _without_repeats(offsets: Tensor, own: int) -> Tensor:
    """Drop the last batch axes while they only broadcast, as a Jacobian's do."""
    while offsets.ndim - 1 > own and offsets.stride(-2) == 0 and offsets.shape[-2] > 0:
        offsets = offsets.select(-2, 0)
    return offsets
