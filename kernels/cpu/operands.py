"""Tensors as the words of a C struct. The caller keeps them alive until the call is over."""

from collections.abc import Callable
from ctypes import c_bool
from functools import cache
from struct import pack, unpack

import torch
from torch import Tensor

from puremoe.kernels.cpu import library

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # As in csrc/lanes.h.

_NO_STACK = (0,) * 10


def call(name: str, *words: int) -> None:
    """Run a function on the struct that holds its threads, and then ``words``."""
    struct = pack(f"{2 + len(words)}q", torch.get_num_threads(), library.openmp(), *words)
    if not _function(library.best(), name)(struct):
        raise MemoryError(f"puremoe: there is not enough memory for the CPU's {name}")


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def bits(number: float) -> int:
    return int(unpack("q", pack("d", number))[0])


def stack(x: Tensor | None) -> tuple[int, ...]:
    """A ``Stack``, of a tensor with up to four axes and any strides."""
    if x is None:
        return _NO_STACK
    missing = (1,) * (4 - x.ndim)
    return x.data_ptr(), DTYPES.index(x.dtype), *missing, *x.shape, *missing, *x.stride()


def gradient(need: int, x: Tensor | None) -> tuple[int, int, int]:
    """A ``Gradient``, which goes to ``x`` if there is one."""
    return (0, 0, 0) if x is None else (need, x.data_ptr(), DTYPES.index(x.dtype))


def merged(x: Tensor, axes: int) -> Tensor:
    """``x`` with its first axes as one, if it has more than ``axes``."""
    return x if x.ndim <= axes else x.flatten(0, -axes)


def rows(x: Tensor) -> Tensor:
    """The rows of all batches. They are read a register at a time, so each is made dense."""
    return merged(x if x.stride(-1) == 1 else x.contiguous(), 2)


@cache
def _function(build: str, name: str) -> Callable[[bytes], bool]:
    function = library.load(build)[f"puremoe_{name}"]
    function.restype = c_bool
    return function
