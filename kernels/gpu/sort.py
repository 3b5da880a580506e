"""The plan's sort; the twins of ``reference.sort``.

Where that raises for a bad id or size, a kernel asserts: looking would stall the host.
"""

import math

import torch
from torch import Tensor

from puremoe.kernels.reference import sort as reference
from puremoe.kernels.runtime.launch import Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import program

_SHARED_WORDS = 48 * 1024 // 4
_MAX_CHUNKS = 128  # Every block reads every chunk's counts.
_MIN_RUN = 128


def fits(num_experts: int) -> bool:
    """Thousands of experts go to torch's sort, which does not synchronise either."""
    return _warps(num_experts) > 0


def sort(experts: Tensor, kept: Tensor, num_experts: int, num_rows: int) -> tuple[Tensor, ...]:
    experts, kept = experts.contiguous(), kept.contiguous()
    if fits(num_experts):
        return (*_sort_alone(experts, kept, count=num_experts, rows=num_rows),)
    _check_ids(experts, kept, count=num_experts)
    return reference.sort_unchecked(experts, kept, num_experts, num_rows)


def offsets(sizes: Tensor, num_rows: int) -> Tensor:
    return _offsets(sizes.long().contiguous(), rows=num_rows)


@program
def _check_ids(p: Program, experts: Buffer, kept: Buffer, count: int) -> list[Buffer]:
    chunks = cdiv(experts.size, 256)
    queue = experts, kept, experts.size, 1, count, chunks, 32
    p.cuda(Kernel("sort.cu", "check_ids"), chunks, 256, queue)
    return []


@program
def _offsets(p: Program, sizes: Buffer, rows: int) -> Buffer:
    *batch, groups = sizes.shape
    starts = p.empty((*batch, groups + 1), torch.int32)
    p.cuda(Kernel("sort.cu", "group_offsets"), math.prod(batch), 32, sizes, starts, groups, rows)
    return starts


def emit_sort(p: Program, experts: Buffer, kept: Buffer, count: int, rows: int) -> list[Buffer]:
    *batch, tokens, choices = experts.shape
    warps = min(_warps(count), max(4, cdiv(tokens * choices, _MIN_RUN)))
    run = max(_MIN_RUN, 32 * cdiv(tokens * choices, _MAX_CHUNKS * warps * 32))
    chunks = max(1, cdiv(tokens * choices, warps * run))
    queue = experts, kept, tokens, choices, count, chunks, run
    grid, shared = (math.prod(batch) * chunks, 32 * warps), 4 * ((warps + 1) * count + 1)
    counts = None
    if chunks > 1:
        counts = p.empty((grid[0], count), torch.int32)
        p.cuda(Kernel("sort.cu", "count_chunks"), *grid, queue, counts, shared_bytes=shared)
    shapes = experts.shape, (*batch, rows), (*batch, count + 1)
    plan = [p.empty(shape, torch.int32) for shape in shapes]
    p.cuda(Kernel("sort.cu", "place"), *grid, queue, counts, *plan, rows, shared_bytes=shared)
    return plan


_sort_alone = program(emit_sort)


def _warps(num_experts: int) -> int:
    """Each warp counts in its own row of shared memory, and one more row holds the offsets."""
    return min(16, (_SHARED_WORDS - 1) // num_experts - 1)
