"""Recording a GPU's work once as a CUDA graph, and the memory that such a graph is tied to."""

import ctypes
import gc
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack

# How torch and the driver say that the host and the GPU were about to meet.
_SYNCHRONISING = ("synchronizing CUDA operation", "stream is capturing", "between CPU and CUDA")
_RECORDING = ContextVar("recording", default=False)


class HostSynchronisation(RuntimeError):
    """The work cannot be recorded, because the host waits for the GPU in the middle of it."""


def can_capture(device: torch.device) -> bool:
    """Whether ``device`` is a GPU whose work is not being recorded already."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Whether the running function is being captured, or rehearsed for that."""
    return _RECORDING.get()


@contextmanager
def recording() -> Iterator[None]:
    token = _RECORDING.set(True)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def warm_up(device: torch.device, f: Callable[[], object]) -> None:
    """Call ``f`` on the stream that ``capture`` uses, so that it loads and allocates beforehand.

    A wait is refused here, because the driver's refusal in a capture would spoil torch's allocator.
    """
    for _ in range(2):  # Compiling and tuning wait, but only once.
        with _on_capture_stream(device), _noting_waits() as waits:
            f()
        if not waits:
            return
    raise HostSynchronisation from RuntimeError(f"The host waits for the GPU here:\n{waits[0]}")


def capture(
    device: torch.device, f: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Callable[[], None], list[Tensor]]:
    """Record ``f(inputs)`` without running it. Returns the replay, and the tensors it fills."""
    graph = torch.cuda.CUDAGraph()
    with _on_capture_stream(device), _without_collection():
        torch.cuda.empty_cache()  # The graph has a pool of its own, and cannot free memory later.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = f(inputs)
        except BaseException as error:
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                graph.capture_end()  # Its complaints would hide the cause.
            if isinstance(error, RuntimeError) and any(x in str(error) for x in _SYNCHRONISING):
                raise HostSynchronisation from error
            raise
        graph.capture_end()
    return graph.replay, outputs


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """For two tensors of one shape and dtype: whether each element lies at the same address."""
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride()


def allocation(x: Tensor) -> int:
    """A number that ``x`` shares with its views."""
    return x.untyped_storage().data_ptr()


def has_address(x: Any) -> bool:
    """Whether ``x`` is a tensor with values in one piece of memory of its own."""
    with suppress(RuntimeError):  # A sparse tensor has none, nor has a transform's wrapper.
        return type(x) in (Tensor, torch.nn.Parameter) and x.data_ptr() != 0
    return False


def host_bytes(x: Tensor) -> bytes:
    """Its values. Unlike its version counter, they also show a write through NumPy."""
    x = x.cpu().contiguous()
    return ctypes.string_at(x.data_ptr(), x.nbytes)


def lend(x: Tensor) -> Tensor:
    """The memory of ``x`` as a tensor that ``watch`` can tell from ``x``."""
    return dlpack.from_dlpack(dlpack.to_dlpack(x))


def watch(x: Tensor) -> Callable[[], bool]:
    """A function that says whether ``x`` and all its views are gone."""
    return StorageWeakRef(x.untyped_storage()).expired


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # The default stream cannot be captured.


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)
        torch.clear_autocast_cache()  # A cached cast must neither enter a graph nor leave one.


@contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Gives the stack of each wait by this thread.

    Torch has one switch for all threads. Set to raise, it would break a loader's copies. So it is
    set to warn, and the other threads' warnings are dropped.
    """
    waits: list[str] = []
    mode, thread, show = torch.cuda.get_sync_debug_mode(), get_ident(), warnings.showwarning

    def note(message: Warning | str, *details: Any) -> None:
        if _SYNCHRONISING[0] not in str(message):
            show(message, *details)
        elif get_ident() == thread:
            waits.append("".join(traceback.format_stack(limit=12)[:-2]))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", f".*{_SYNCHRONISING[0]}")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector might free an older graph, which is forbidden during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
