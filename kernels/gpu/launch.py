"""Launch the kernels of ``csrc`` on torch's current stream."""

import ctypes
import struct
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from puremoe.kernels.gpu import nvrtc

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
    kernel: Kernel,
    device: torch.device,
    blocks: int,
    threads: int,
    *args: Argument,
    shared_bytes: int = 0,
) -> None:
    """Run ``kernel`` on a one-dimensional grid; no blocks, no launch.

    Every parameter is a whole number of 8-byte words: a tensor is its pointer, ``None`` a null
    pointer, an int an ``i64``, a float a ``double``, and bytes a struct passed by value.
    """
    if blocks == 0:
        return
    packed = b"".join(map(_pack, args))
    buffer, size = ctypes.create_string_buffer(packed), ctypes.c_size_t(len(packed))
    # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END.
    extra = _Extra(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    with on(device):
        _ensure_context(device.index)
        function = _function(kernel, device.index)
        stream = torch.cuda.current_stream(device.index).cuda_stream
        grid = (blocks, 1, 1, threads, 1, 1)
        result = driver.cuLaunchKernel(
            function, *grid, shared_bytes, stream, 0, ctypes.addressof(extra)
        )
    _check(result, kernel.name)


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Make ``device`` current. It nearly always is, and asking is cheaper than switching."""
    is_current = torch.cuda.current_device() == device.index
    return nullcontext() if is_current else torch.cuda.device(device)


@cache
def properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


_Extra = ctypes.c_void_p * 5
_integer, _double = struct.Struct("q").pack, struct.Struct("d").pack


def _pack(arg: Argument) -> bytes:
    if isinstance(arg, Tensor):
        return _integer(arg.data_ptr())
    if isinstance(arg, float):
        return _double(arg)
    return arg if isinstance(arg, bytes) else _integer(arg or 0)


def _ensure_context(index: int) -> None:
    # A new thread has no context until it calls the CUDA runtime, and a cached allocation does not.
    if not int(driver.cuCtxGetCurrent()[1]):
        (device,) = _check(driver.cuDeviceGet(index), "cuDeviceGet")
        (context,) = _check(driver.cuDevicePrimaryCtxRetain(device), "cuDevicePrimaryCtxRetain")
        _check(driver.cuCtxSetCurrent(context), "cuCtxSetCurrent")


@cache
def _function(kernel: Kernel, index: int) -> Any:
    module = _module(kernel.file, kernel.defines, index)
    return _check(driver.cuModuleGetFunction(module, kernel.name.encode()), kernel.name)[0]


@cache
def _module(file: str, defines: tuple[str, ...], index: int) -> Any:
    code = nvrtc.cubin(file, defines, torch.cuda.get_device_capability(index))
    return _check(driver.cuModuleLoadData(code), file)[0]


def _check(result: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"puremoe: {what} failed with {result[0].name}")
    return result[1:]
