"""The experts on packed or adapted weights. Each pass unpacks them, and drops them when it ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.reference.adapters import Adapters, Backward


def forward(a: Adapters) -> Sequence[Tensor]:
    a, device = _unpacked(a), a.of.x.device
    if a.up_a is None and a.down_a is None:
        y, pre = backend.load("experts", device).forward(a.of)
        return y, pre, pre.new_empty((*pre.shape[:-1], 0))
    return backend.load("adapters", device).forward(a)


def backward(b: Backward) -> list[Tensor]:
    b = b._replace(of=_unpacked(b.of))
    if b.of.up_a is None and b.of.down_a is None:
        return backend.load("experts", b.pre.device).backward(b.plain._replace(needs=b.needs[:6]))
    return backend.load("adapters", b.pre.device).backward(b)


def unpack(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """Where ``vmap`` has only broadcast a weight, so is the result."""
    for axis in range(codes.ndim - 3):
        if codes.shape[axis] > 1 and codes.stride(axis) == scales.stride(axis) == 0:
            once = unpack(codes.narrow(axis, 0, 1), scales.narrow(axis, 0, 1), format, dtype)
            return once.expand(*codes.shape[:-1], -1)
    return backend.load("packing", codes.device).unpack(codes, scales, format, dtype)


def _unpacked(a: Adapters) -> Adapters:
    up, down = (
        codes if scales is None else unpack(codes, scales, format, a.of.x.dtype)
        for codes, scales, format in zip((a.of.up, a.of.down), a[-4:-2], a[-2:], strict=True)
    )
    return a._replace(of=a.of._replace(up=up, down=down))
