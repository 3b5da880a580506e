"""Moving values between tokens ``[T, D]`` and rows ``[R, D]``. Leading axes are batches.

``targets [T, K]`` holds each assignment's row, and ``sources [R]`` each row's assignment, or -1.
``scale [T, K]`` is optional. Whatever is dropped or spare counts as zero, even if it is NaN.
"""

import math

import torch
from torch import Tensor

from puremoe.kernels.precision import wide


def gather(x: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    """``rows[targets[t, k]] = scale[t, k] * x[t]``."""
    rows = _take(x, sources // max(targets.shape[-1], 1))
    if scale is None:
        return rows
    return rows.mul_(_take(scale.flatten(-2)[..., None], sources))


def combine(rows: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    """``y[t] = sum(scale[t, k] * rows[targets[t, k]] for k)``."""
    y = rows.new_zeros((*targets.shape[:-1], rows.shape[-1]), dtype=wide(rows.dtype))
    for k, target in enumerate(targets.unbind(-1)):
        if scale is None:
            y += _take(rows, target)
        else:
            y.addcmul_(_take(rows, target), scale[..., k].where(target >= 0, 0)[..., None])
    return y.to(rows.dtype)


def row_dot(x: Tensor, rows: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
    """``dots[t, k] = x[t] @ rows[targets[t, k]]``, in at least float32."""
    x = x.to(wide(x.dtype))
    dots = x.new_empty(targets.shape)
    for k, target in enumerate(targets.unbind(-1)):
        dots[..., k] = (x * _take(rows, target)).sum(-1).where(target >= 0, 0)
    return dots


def _take(x: Tensor, index: Tensor) -> Tensor:
    """``x[index]`` within each batch, and zero where the index is out of range."""
    *batch, length, width = x.shape
    out = x.new_empty((*index.shape, width))
    if x.numel() == 0:
        return out.zero_()
    first = length * torch.arange(math.prod(batch), device=x.device).view(*batch, 1)
    clamped = index.clamp(0, length - 1)
    flat = (first + clamped).flatten()
    torch.index_select(x.reshape(-1, width), 0, flat, out=out.view(-1, width))
    missing = index != clamped
    if x.is_cpu and not missing.any():  # Saves a pass over the result, where looking is free.
        return out
    return out.masked_fill_(missing[..., None], 0)
