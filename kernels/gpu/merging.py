"""The experts' passes for a batch whose members share their weights and have short groups.

Per-example gradients are like that. A product would spend a whole tile on each short group, so the
batch's tokens go through the experts as one set, and only the weights' gradients tell them apart.
The saved pre-activations keep the batch's own order, since the other pass may not be merged.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from puremoe.kernels.gpu import hopper, passes, permute
from puremoe.kernels.gpu.passes import Operands, Options, Wanted
from puremoe.kernels.runtime.launch import cdiv
from puremoe.kernels.runtime.program import Buffer, Program

_SHORT = 64  # Rows in a group, on average. Longer ones gain less than reordering costs.


def forward(p: Program, a: Operands, options: Options, save: bool) -> list[Buffer]:
    """``passes.forward``, merged if that pays."""
    if not _pays(p, a, []):
        return passes.forward(p, a, options, save)[:2]
    merged = _Merged(p, a)
    y, pre, _ = passes.forward(p, merged.operands, options, save)
    if pre.size:
        pre = _reorder(p, pre, merged.places)
    return [y.view(*a.x.shape[:-1], y.shape[-1]), pre.view(*a.sources.shape, pre.shape[-1])]


def backward(
    p: Program, a: Operands, options: Options, dy: Buffer, pre: Buffer, wanted: Wanted
) -> list[Buffer]:
    """``passes.backward``, merged if that pays."""
    if 0 < wanted.keep < len(a.x.shape) - 2 or not _pays(p, a, [dy, pre]):
        return passes.backward(p, a, options, dy, pre, wanted)
    merged = _Merged(p, a)
    pre, spans = _reorder(p, _flat(pre), merged.origins), merged.spans if wanted.keep else None
    wanted = wanted._replace(keep=0, is_spent=True)
    grads = passes.backward(p, merged.operands, options, _flat(dy), pre, wanted, spans)
    per_token, tokens = wanted.x + wanted.weights, a.x.shape[:-1]
    return [*(g.view(*tokens, g.shape[-1]) for g in grads[:per_token]), *grads[per_token:]]


def _pays(p: Program, a: Operands, others: Sequence[Buffer]) -> bool:
    batches, experts = math.prod(a.offsets.shape[:-1]), a.offsets.shape[-1] - 1
    return (
        batches > 1
        and not (a.up_bias or a.down_bias)
        and a.sources.shape[-1] <= _SHORT * experts
        and len(a.up.shape) == len(a.down.shape) == 3
        and hopper.fits(p, [a.x, *others], (a.up, a.down))
        and all(hopper.can_number(batches * experts, w.shape[1:]) for w in (a.up, a.down))
        and a.targets.size < 1 << 31
    )


class _Merged:
    """What ``csrc/merge.cuh`` makes."""

    def __init__(self, p: Program, a: Operands) -> None:
        x, plan = a.x, a.plan
        *batch, rows = plan[1].shape
        batches, experts = math.prod(batch), plan[2].shape[-1] - 1
        empty = partial(p.empty, dtype=torch.int32)
        targets, offsets = empty(_flat(plan[0]).shape), empty([experts + 1])
        sources, self.places, self.origins = (empty([batches * rows]) for _ in range(3))
        self.spans = empty([*batch, experts, 2])
        tokens = _flat(x), _flat(a.weights)
        self.operands = Operands(*tokens, a.up, None, a.down, None, targets, sources, offsets)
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
