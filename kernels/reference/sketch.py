"""A small stand-in for a tensor, from which its distance to another can be estimated.

Each entry of a sketch is a sum of the tensor's finite entries, with weights that look random. The
sketch of a difference is the difference of the sketches, and has about the same norm.
"""

from functools import cache

import torch
from torch import Tensor

from puremoe.kernels.precision import wide

_DEPTH = 128  # The most entries in one sum.
_FEW = 1024  # A tensor of up to this size is its own sketch.


def length(size: int) -> int:
    return max(min(size, _FEW), -(-size // _DEPTH))


def sketch(x: Tensor) -> Tensor:
    width, flat = length(x.numel()), x.detach().reshape(-1)
    sums = _sums(flat, width)
    if not x.is_cpu or not sums.sum().isfinite():  # Looking is free there, and saves a pass.
        sums = _sums(flat.nan_to_num(0, 0, 0), width)
    return sums


def compare(x: Tensor, before: Tensor, tolerance: float) -> Tensor | None:
    """Whether ``x`` is within ``tolerance``, relative and in norm, of what gave ``before``.

    ``None`` leaves the caller nothing to check.
    """
    now = sketch(x)
    if x.is_cpu and torch.equal(now, before):
        return None
    scale = before.abs().amax().clamp(min=torch.finfo(before.dtype).tiny)  # Squares may overflow.
    return ~(((now - before) / scale).norm() > tolerance * (before / scale).norm())


def _sums(flat: Tensor, width: int) -> Tensor:
    depth, rest = divmod(len(flat), width)
    flat, weights = flat.to(wide(flat.dtype)), _weights(wide(flat.dtype), flat.device)
    rows = flat[: depth * width].view(depth, width)
    sums = torch.mv(rows.T, weights[:depth], out=flat.new_empty(width))  # Autocast skips ``out``.
    if rest:
        sums[:rest] += flat[-rest:]
    return sums


@cache
def _weights(dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_DEPTH, generator=generator, device="cpu").to(device, dtype)
