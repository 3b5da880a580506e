"""The largest sizes that the commands take, so that a slip of a finger is refused at once."""

import torch

_SIZE, _LOOP, _STEPS = 2**20, 2**12, 10**9
_LARGEST = {"layers": _LOOP, "a2a_ffn_overlap_degree": _LOOP, "steps": _STEPS, "num_steps": _STEPS}
_GIB = 2**30
_MOST_MEMORY = 1024 * _GIB


def largest(flag: str) -> int:
    return _LARGEST.get(flag, _SIZE)


def require_memory(size: int, device: torch.device) -> None:
    """Refuse sizes that are each within their limit, but together cannot fit."""
    need = f"these sizes need at least {size / _GIB:,.1f} GiB on {device}"
    if size > _MOST_MEMORY:
        raise ValueError(f"{need}, and the limit is {_MOST_MEMORY // _GIB:,} GiB; lower them")
    try:
        torch.empty(size, dtype=torch.uint8, device=device)  # Untouched, it costs nothing.
    except RuntimeError:
        raise ValueError(f"{need}, which is more than it can give; lower them") from None
    if device.type != "cpu":
        torch.accelerator.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "CPUAllocator" in str(error)
