"""Name the kernels of ``csrc``, and launch one on torch's current stream."""

import ctypes
import struct
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.runtime import driver, nvrtc

C_TYPES = {
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}

Argument = Tensor | int | float | bytes | None


class Kernel(NamedTuple):
    """An ``extern "C"`` function in ``csrc/<file>``, compiled with ``defines``."""

    file: str
    name: str
    defines: tuple[str, ...] = ()


def launch(
    kernel: Kernel, device: torch.device, blocks: int, threads: int, *args: Argument
) -> None:
    """Run ``kernel`` on a one-dimensional grid; no blocks, no launch.

    Every parameter is a whole number of 8-byte words: a tensor is its pointer, ``None`` a null
    pointer, an int an ``i64``, a float a ``double``, and bytes a struct passed by value.
    """
    if blocks == 0:
        return
    params = _pointers(len(args))(*map(_pack, args))
    with driver.Current(device.index) as stream:
        handle = function(kernel, device.index)
        driver.launcher(handle, blocks, threads, 0, params, early=False)(stream)


@cache
def function(kernel: Kernel, index: int, shared_bytes: int = 0) -> ctypes.c_void_p:
    """Compile and load ``kernel`` for the GPU ``index``, whose context is current."""
    cubin = nvrtc.cubin(kernel.file, kernel.defines, torch.cuda.get_device_capability(index))
    return driver.load(cubin, kernel.name, shared_bytes, index)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@cache
def _pointers(count: int) -> Any:
    """ctypes would make this class anew after each garbage collection."""
    return ctypes.c_char_p * count


_integer, _double = struct.Struct("q").pack, struct.Struct("d").pack


def _pack(arg: Argument) -> bytes:
    if isinstance(arg, Tensor):
        return _integer(arg.data_ptr())
    if isinstance(arg, float):
        return _double(arg)
    return arg if isinstance(arg, bytes) else _integer(arg or 0)
