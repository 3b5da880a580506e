"""The few calls to the CUDA driver that loading and launching a kernel take."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any, NoReturn

import torch

_MAX_DYNAMIC_SHARED_BYTES = 8  # A CUfunction_attribute.
_UINT16 = 1  # A CUtensorMapDataType.
_MAP_BYTES = 128
_START_EARLY = (c_uint64 * 9)(6, 1)  # A CUlaunchAttribute: programmatic stream serialization, on.


class Current:
    """Makes a GPU's context current, and gives torch's current stream on it.

    A new thread has no context until it calls the CUDA runtime, which a cached allocation does not.
    Such a thread keeps this one, or cuBLAS would warn of its absence.
    """

    def __init__(self, index: int) -> None:
        self.index, self.context, self.before = index, _context(index), c_void_p()
        self.look = partial(_library().cuCtxGetCurrent, byref(self.before))

    def __enter__(self) -> int:
        if status := self.look():
            _fail("cuCtxGetCurrent", status)
        if self.before.value != self.context.value:
            _call("cuCtxSetCurrent", self.context)
        stream: Any = torch.accelerator.current_stream(self.index)
        return stream.native_handle

    def __exit__(self, *_: object) -> None:
        if self.before.value not in (None, self.context.value):
            _call("cuCtxSetCurrent", self.before)


@cache
def load(cubin: bytes, name: str, shared_bytes: int, index: int) -> c_void_p:
    """A kernel's handle on the GPU ``index``, whose context is current."""
    function = c_void_p()
    _call("cuModuleGetFunction", byref(function), _module(cubin, index), name.encode())
    if shared_bytes > 48 << 10:
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint32 * 7),  # Of the grid, of a block, and of its shared memory.
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


def launcher(
    function: c_void_p, blocks: int, threads: int, shared_bytes: int, params: Any, early: bool
) -> Callable[[int], None]:
    """Launches on a stream.

    ``params`` is an array of pointers, one to each parameter's value. An ``early`` kernel may start
    before the previous one ends, and must wait for it itself.
    """
    if blocks >= 1 << 31:
        raise ValueError(f"puremoe: a kernel needs {blocks} blocks, past 2^31; split the batch")
    sizes = blocks, 1, 1, threads, 1, 1, shared_bytes
    config = _LaunchConfig(sizes, None, ctypes.addressof(_START_EARLY), early)
    start = partial(_library().cuLaunchKernelEx, byref(config), function, params, None)

    def launch(stream: int) -> None:
        config.stream = stream
        if status := start():
            _fail("cuLaunchKernelEx", status)

    return launch


class TensorMap:
    """Describes four axes of 16-bit values to TMA. ``address`` is the map's own."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], is_small: bool) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = (ctypes.addressof(self._memory) | (_MAP_BYTES - 1)) + 1
        self._head = c_void_p(self.address), _UINT16, 4
        self._layout = (
            (c_uint64 * 4)(*reversed(shape)),
            (c_uint64 * 4)(*(2 * stride for stride in reversed(strides[:-1]))),
            (c_uint32 * 4)(64, 64, 1, 1),  # The box of ``hopper.cuh``.
            (c_uint32 * 4)(1, 1, 1, 1),
            *(0, 3, 2, 0),  # No interleaving; swizzle and ask L2 by 128 bytes; zeros out of bounds.
        )
        self._needs_mending, self.pointer = is_small and _version() <= 13010, -1

    def point_at(self, pointer: int) -> None:
        _call("cuTensorMapEncodeTiled", *self._head, c_void_p(pointer), *self._layout)
        self.pointer = pointer
        if self._needs_mending:
            # Drivers up to 13.1 set a bit that can fault on a tensor under 128 KiB. CUTLASS and
            # Triton clear it too.
            c_uint64.from_address(self.address + 8).value &= ~(1 << 21)


def parameter_bytes() -> int:
    """The most that a launch's parameters may take. CUDA 12.1, or driver r530, raised it."""
    return 32_764 if _version() >= 12010 else 4096


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _version() -> int:
    _call("cuDriverGetVersion", byref(version := c_int()))
    return version.value


@cache
def _context(index: int) -> c_void_p:
    _call("cuDeviceGet", byref(device := c_int()), index)
    _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    return context


@cache
def _module(cubin: bytes, index: int) -> c_void_p:
    _call("cuModuleLoadData", byref(module := c_void_p()), cubin)
    return module


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        _fail(name, status)


def _fail(name: str, status: int) -> NoReturn:
    _library().cuGetErrorString(status, byref(text := c_char_p()))
    raise RuntimeError(f"puremoe: {name} failed: {(text.value or b'').decode()} ({status})")
