"""The experts in fp8: on Hopper's tensor cores for it, and elsewhere on any that take the dtype."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.bilinear import KERNELS
from puremoe.kernels.reference import composed, fp8
from puremoe.kernels.reference.experts import Experts


def forward(a: Experts) -> Sequence[Tensor]:
    return hopper.forward(a) if (hopper := _hopper(a)) else fp8.in_steps(KERNELS, a)


def backward(b: fp8.Backward) -> list[Tensor]:
    if hopper := _hopper(b.of):
        return hopper.backward(b)
    return composed.backward(*fp8.matrices(KERNELS, b.of), b.plain)


def _hopper(a: Experts) -> Any:
    if backend.name(a.x.device) != "cuda":
        return None
    module = import_module("puremoe.kernels.gpu.fp8")
    return module if module.fits(a) else None
