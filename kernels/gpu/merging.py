"""The experts' passes for a batch whose members share their weights and have short groups.

Per-example gradients are like that. A product would spend a whole tile on each short group, so the
batch's tokens go through the experts as one set, and only the weights' gradients tell them apart.
The saved pre-activations keep the batch's own order, since the other pass may not be merged.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from puremoe.kernels.gpu import hopper, passes, permute
from puremoe.kernels.runtime.launch import cdiv
from puremoe.kernels.runtime.program import Buffer, Program

_SHORT = 64  # Rows in a group, on average. Longer ones gain less than reordering costs.


def forward(p: Program, *given: Any, **options: Any) -> list[Buffer]:
    """``passes.forward``, merged if that pays."""
    up, bias, down, x, weights, *plan = given
    if bias or not _pays(p, [x], (up, down), plan):
        return passes.forward(p, *given, **options)
    merged = _Merged(p, x, plan)
    y, pre = passes.forward(p, up, None, down, *map(_flat, (x, weights)), *merged.plan, **options)
    if pre.size:
        pre = _reorder(p, pre, merged.places)
    return [y.view(*x.shape[:-1], y.shape[-1]), pre.view(*plan[1].shape, pre.shape[-1])]


def backward(p: Program, *given: Any, keep: int, **options: Any) -> list[Buffer]:
    """``passes.backward``, merged if that pays."""
    up, down, ones, dy, x, weights, pre, *plan = given
    if ones or 0 < keep < len(x.shape) - 2 or not _pays(p, [x, dy, pre], (up, down), plan):
        return passes.backward(p, *given, keep=keep, **options)
    merged = _Merged(p, x, plan)
    operands = *map(_flat, (dy, x, weights)), _reorder(p, _flat(pre), merged.origins)
    options |= {"is_spent": True, "spans": merged.spans if keep else None}
    grads = passes.backward(p, up, down, None, *operands, *merged.plan, **options)
    per_token = sum(options["needs"][:2])
    return [*(g.view(*x.shape[:-1], g.shape[-1]) for g in grads[:per_token]), *grads[per_token:]]


def _pays(
    p: Program, rows: Sequence[Buffer], weights: Sequence[Buffer], plan: Sequence[Buffer]
) -> bool:
    targets, sources, offsets = plan
    batches, experts = math.prod(offsets.shape[:-1]), offsets.shape[-1] - 1
    return (
        batches > 1
        and sources.shape[-1] <= _SHORT * experts
        and all(len(weight.shape) == 3 for weight in weights)
        and hopper.fits(p, rows, weights)
        and all(hopper.can_number(batches * experts, weight.shape[1:]) for weight in weights)
        and targets.size < 1 << 31
    )


class _Merged:
    """What ``csrc/merge.cuh`` makes."""

    def __init__(self, p: Program, x: Buffer, plan: Sequence[Buffer]) -> None:
        *batch, rows = plan[1].shape
        batches, experts = math.prod(batch), plan[2].shape[-1] - 1
        empty = partial(p.empty, dtype=torch.int32)
        targets, offsets = empty(_flat(plan[0]).shape), empty([experts + 1])
        sources, self.places, self.origins = (empty([batches * rows]) for _ in range(3))
        self.spans = empty([*batch, experts, 2])
        self.plan = targets, sources, offsets
        args = (*plan, batches, experts, rows, targets.size // batches), self.spans, offsets
        p.cuda(permute.kernel("merge_groups", x.dtype, 8), cdiv(experts + 1, 4), 128, *args)
        p.cuda(
            permute.kernel("merge_rows", x.dtype, 8),
            *(cdiv(max(targets.size, sources.size), 256), 256),
            *(*args, targets, sources, self.places, self.origins),
        )


def _flat(x: Buffer) -> Buffer:
    return x.view(math.prod(x.shape[:-1]), x.shape[-1])


def _reorder(p: Program, rows: Buffer, order: Buffer) -> Buffer:
    """``rows[order]``, as a dispatch in which each row has one choice."""
    return permute.emit_gather(p, rows, None, order.view(order.size, 1), order)
