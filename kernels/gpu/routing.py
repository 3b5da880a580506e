"""Top-k and the plan's sort; the twins of ``reference.routing``."""

import math
import struct

import torch
from torch import Tensor

from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv, launch
from puremoe.kernels.reference import routing as reference

offsets = reference.offsets

_SHARED_WORDS = 48 * 1024 // 4
_MAX_CHUNKS = 128  # Every block reads every chunk's counts.
_MIN_RUN = 128


def _kernel(name: str, dtype: torch.dtype = torch.float32) -> Kernel:
    return Kernel("routing.cu", name, (f"VALUE={C_TYPES[dtype]}",))


def top_k(scores: Tensor, k: int) -> Tensor:
    chosen = scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64)
    tokens = math.prod(scores.shape[:-1])
    args = scores.contiguous(), chosen, tokens, scores.shape[-1], k
    launch(_kernel("top_k", scores.dtype), scores.device, cdiv(tokens, 8), 256, *args)
    return chosen


def sort(
    experts: Tensor, kept: Tensor, num_experts: int, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    # Each warp counts in its own row of shared memory, and one more row holds the offsets.
    warps = min(16, (_SHARED_WORDS - 1) // num_experts - 1)
    if warps < 1:
        return reference.sort(experts, kept, num_experts, num_rows)
    *batch, tokens, choices = experts.shape
    run = max(_MIN_RUN, 32 * cdiv(tokens * choices, _MAX_CHUNKS * warps * 32))
    chunks = max(1, cdiv(tokens * choices, warps * run))
    experts, kept = experts.contiguous(), kept.contiguous()
    fields = experts.data_ptr(), kept.data_ptr(), tokens, choices, num_experts, chunks, run
    queue = struct.pack("7q", *fields)
    blocks, shared = math.prod(batch) * chunks, 4 * ((warps + 1) * num_experts + 1)

    def run_kernel(name: str, *args: Tensor | int | None) -> None:
        launch(_kernel(name), experts.device, blocks, 32 * warps, queue, *args, shared_bytes=shared)

    def indices(*shape: int) -> Tensor:
        return experts.new_empty(shape, dtype=torch.int32)

    counts = None
    if chunks > 1:
        counts = indices(blocks, num_experts)
        run_kernel("count_chunks", counts)
    plan = indices(*experts.shape), indices(*batch, num_rows), indices(*batch, num_experts + 1)
    run_kernel("place", counts, *plan, num_rows)
    return plan
