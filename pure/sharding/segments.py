"""Runs of rows whose lengths are data, handled with static shapes."""

import torch
from torch import Tensor

from puremoe.kernels.precision import cast
from puremoe.kernels.runtime.communication import computable


def starts_of(lengths: Tensor) -> Tensor:
    """Where runs of these lengths start when they lie end to end."""
    return lengths.cumsum(-1) - lengths


def take_segments(rows: Tensor, starts: Tensor, lengths: Tensor, height: int) -> Tensor:
    """Lay the runs ``[*B, S]`` of ``rows`` end to end in ``[*B, height, ...]``, then zeros."""
    ends = lengths.cumsum(-1)
    place = torch.arange(height, device=ends.device)
    # searchsorted would do, but under vmap it warns of strides that the caller cannot change.
    run = (place[:, None] >= ends[..., None, :-1]).sum(-1)
    source = place + (starts - starts_of(lengths)).gather(-1, run)
    source = torch.where(place < ends[..., -1:], source, rows.shape[0])
    padded = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    taken = cast(padded, computable(rows.dtype)).index_select(0, source.flatten())
    return cast(taken, rows.dtype).reshape(*source.shape, *rows.shape[1:])
