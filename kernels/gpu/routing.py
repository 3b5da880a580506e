"""Top-k and the plan's sort; the twins of ``reference.routing``.

Where that raises for a bad id or size, a kernel asserts: looking would stall the host.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.reference import routing as reference
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import program

_SHARED_WORDS = 48 * 1024 // 4
_MAX_CHUNKS = 128  # Every block reads every chunk's counts.
_MIN_RUN = 128


def fits(num_experts: int) -> bool:
    """Thousands of experts go to torch's sort, which does not synchronise either."""
    return _warps(num_experts) > 0


def top_k(scores: Tensor, k: int) -> Tensor:
    if not fits(scores.shape[-1]):
        return reference.top_k(scores, k)
    return _top_k(scores.contiguous(), k=k)


def sort(experts: Tensor, kept: Tensor, num_experts: int, num_rows: int) -> tuple[Tensor, ...]:
    experts, kept = experts.contiguous(), kept.contiguous()
    if fits(num_experts):
        return (*_sort_alone(experts, kept, count=num_experts, rows=num_rows),)
    _check_ids(experts, kept, count=num_experts)
    return reference.sort_unchecked(experts, kept, num_experts, num_rows)


def offsets(sizes: Tensor, num_rows: int) -> Tensor:
    return _offsets(sizes.long().contiguous(), rows=num_rows)


def route(logits: Tensor, k: int, normalize: bool) -> Sequence[Tensor]:
    if not fits(logits.shape[-1]):
        return reference.route(logits, k, normalize)
    return _route(logits, k=k, normalize=normalize)


def logits_gradient(*args: Any) -> Tensor:
    *tensors, normalize, dtype = args
    tensors = [x if x is None else x.contiguous() for x in tensors]
    return _logits_gradient(*tensors, normalize=normalize, dtype=dtype)


def emit_route(p: Program, logits: Buffer, k: int, normalize: bool) -> list[Buffer]:
    *leading, count = logits.shape
    probs = p.empty(logits.shape, logits.dtype)
    choices = [p.empty((*leading, k), dtype) for dtype in (logits.dtype, torch.int64, torch.bool)]
    _for_each_token(p, "route", logits, logits, probs, *choices, k=k, flags=[normalize])
    return [probs, *choices, *_sort(p, choices[1], choices[2], count, leading[-1] * k)]


def emit_logits_gradient(p: Program, *given: Any, normalize: bool, dtype: torch.dtype) -> Buffer:
    *_, probs, weights, _ = given
    out = p.empty(probs.shape, dtype)
    _for_each_token(p, "logits_gradient", out, *given, out, k=weights.shape[-1], flags=[normalize])
    return out


@program
def _top_k(p: Program, scores: Buffer, k: int) -> Buffer:
    chosen = p.empty((*scores.shape[:-1], k), torch.int64)
    _for_each_token(p, "top_k", scores, scores, chosen, k=k)
    return chosen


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


def _for_each_token(
    p: Program, name: str, like: Buffer, *buffers: Buffer, k: int, flags: Sequence[bool] = ()
) -> None:
    """``like [T, E]`` gives the sizes, and the type that the kernel is compiled for."""
    defines = f"VALUE={C_TYPES[like.dtype]}", f"SHARE={cdiv(like.shape[-1], 32)}"
    kernel = Kernel("routing.cu", name, defines)
    tokens = math.prod(like.shape[:-1])
    p.cuda(kernel, cdiv(tokens, 8), 256, *buffers, tokens, like.shape[-1], k, *flags)


def _sort(p: Program, experts: Buffer, kept: Buffer, count: int, rows: int) -> list[Buffer]:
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


_route, _logits_gradient = program(emit_route), program(emit_logits_gradient)
_sort_alone = program(_sort)


def _warps(num_experts: int) -> int:
    """Each warp counts in its own row of shared memory, and one more row holds the offsets."""
    return min(16, (_SHARED_WORDS - 1) // num_experts - 1)
