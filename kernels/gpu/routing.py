"""Top-k and the plan's sort; the twins of ``reference.routing``."""

import math

import torch
from torch import Tensor

from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.gpu.program import Buffer, Program
from puremoe.kernels.gpu.runner import program
from puremoe.kernels.reference import routing as reference

offsets = reference.offsets

_SHARED_WORDS = 48 * 1024 // 4
_MAX_CHUNKS = 128  # Every block reads every chunk's counts.
_MIN_RUN = 128


def top_k(scores: Tensor, k: int) -> Tensor:
    return _top_k(scores.contiguous(), k=k)


def sort(experts: Tensor, kept: Tensor, num_experts: int, num_rows: int) -> tuple[Tensor, ...]:
    if _warps(num_experts) < 1:  # Thousands of experts: torch's sort does not synchronise either.
        return reference.sort(experts, kept, num_experts, num_rows)
    return (*_sort(experts.contiguous(), kept.contiguous(), count=num_experts, rows=num_rows),)


@program
def _top_k(p: Program, scores: Buffer, k: int) -> Buffer:
    *leading, count = scores.shape
    chosen, tokens = p.empty((*leading, k), torch.int64), math.prod(leading)
    p.cuda(_kernel("top_k", scores.dtype), cdiv(tokens, 8), 256, scores, chosen, tokens, count, k)
    return chosen


@program
def _sort(p: Program, experts: Buffer, kept: Buffer, count: int, rows: int) -> list[Buffer]:
    *batch, tokens, choices = experts.shape
    warps = _warps(count)
    run = max(_MIN_RUN, 32 * cdiv(tokens * choices, _MAX_CHUNKS * warps * 32))
    chunks = max(1, cdiv(tokens * choices, warps * run))
    queue = experts, kept, tokens, choices, count, chunks, run
    grid, shared = (math.prod(batch) * chunks, 32 * warps), 4 * ((warps + 1) * count + 1)
    counts = None
    if chunks > 1:
        counts = p.empty((grid[0], count), torch.int32)
        p.cuda(_kernel("count_chunks"), *grid, queue, counts, shared_bytes=shared)
    shapes = experts.shape, (*batch, rows), (*batch, count + 1)
    plan = [p.empty(shape, torch.int32) for shape in shapes]
    p.cuda(_kernel("place"), *grid, queue, counts, *plan, rows, shared_bytes=shared)
    return plan


def _warps(num_experts: int) -> int:
    """Each warp counts in its own row of shared memory, and one more row holds the offsets."""
    return min(16, (_SHARED_WORDS - 1) // num_experts - 1)


def _kernel(name: str, dtype: torch.dtype = torch.float32) -> Kernel:
    return Kernel("routing.cu", name, (f"VALUE={C_TYPES[dtype]}",))
