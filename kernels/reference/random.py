"""Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF
_CPU_CHUNK = 1 << 15  # Blocks at a time: the hundred passes over them then stay in the cache.
_GPU_CHUNK = 1 << 22  # This only bounds the memory of those passes.


def philox(keys: Tensor, blocks: int, stream: int) -> Tensor:
    """``[..., blocks, 4]`` int32 words for int64 ``keys [...]``; the counter is (block, stream)."""
    out = keys.new_empty((*keys.shape, blocks, 4), dtype=torch.int32)
    step = max(1, _CPU_CHUNK // max(1, keys.numel()) if keys.is_cpu else blocks)
    for start in range(0, blocks, step):
        block = torch.arange(start, min(start + step, blocks), device=keys.device)
        out[..., start : start + step, :] = _rounds(keys[..., None], block, stream)
    return out


def philox_at(keys: Tensor, blocks: Tensor, stream: int) -> Tensor:
    """The same for any ``blocks [..., n]``. It serves every device."""
    out = keys.new_empty((*blocks.shape, 4), dtype=torch.int32)
    step = max(1, (_CPU_CHUNK if keys.is_cpu else _GPU_CHUNK) // max(1, keys.numel()))
    for start in range(0, blocks.shape[-1], step):
        some = blocks[..., start : start + step]
        out[..., start : start + step, :] = _rounds(keys[..., None], some, stream)
    return out


def _rounds(key: Tensor, block: Tensor, stream: int) -> Tensor:
    # The words live in int64, whose products wrap as unsigned ones do. The upper halves fill with
    # junk, so they are masked off before each product.
    k0, k1 = key, key >> 32
    c0, c1 = block, block >> 32
    c2, c3 = (torch.full_like(block, word & _LOW) for word in (stream, stream >> 32))
    for _ in range(10):
        p0, p1 = (c0 & _LOW) * 0xD2511F53, (c2 & _LOW) * 0xCD9E8D57
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1, (p0 >> 32) ^ c3 ^ k1, p0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return torch.stack([c0, c1, c2, c3], -1).to(torch.int32)
