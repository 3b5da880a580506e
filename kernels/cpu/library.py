"""Find and load the build of ``csrc`` that suits this processor."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

# setup.py builds the same sources once for each. A processor that runs one runs those after it.
BUILDS = ("avx512", "avx2", "portable")

_IMPORTER = os.getpid()
_REBUILD = "reinstall puremoe, or in a checkout run: python setup.py build_ext --inplace"


@cache
def runnable() -> tuple[str, ...]:
    """The builds that this processor can run, fastest first. torch has already asked it."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return BUILDS[BUILDS.index(capability if capability in BUILDS else "portable") :]


@cache
def best() -> str:
    return next((build for build in runnable() if _path(build)), "portable")


@cache
def load(build: str, *, keep_gil: bool = False) -> ctypes.CDLL:
    """The library; ``OSError`` says why if there is none."""
    if (path := _path(build)) is None:
        raise OSError(f"its C++ library was not built. Install a C++17 compiler and {_REBUILD}")
    library = ctypes.PyDLL(path) if keep_gil else ctypes.CDLL(path)
    if not hasattr(library, "puremoe_experts_forward"):
        raise OSError(f"its C++ library is that of an older version; {_REBUILD}")
    return library


def on_objects(
    name: str, arguments: int, functions: str, objects: Sequence[object], *words: Any
) -> Callable[..., bool] | None:
    """A function of ours that takes Python's objects; ``None`` if the library lacks it.

    To spare the build Python's headers, it is given a struct first: the addresses of the
    interpreter's ``functions`` and of ``objects``, where an object names its type, and ``words``.
    """
    try:
        function = load(best(), keep_gil=True)[name]
    except (OSError, AttributeError):
        return None
    pointer = ctypes.c_void_p
    function.argtypes, function.restype = (pointer, *[ctypes.py_object] * arguments), ctypes.c_bool
    members: tuple[Any, ...] = (
        *(ctypes.cast(ctypes.pythonapi[x], pointer) for x in functions.split()),
        *map(id, objects),
        object.__basicsize__ - ctypes.sizeof(pointer),  # Every object's head ends with its type.
        *words,
    )
    return partial(function, (pointer * len(members))(*members))


def openmp() -> int:
    """The address of the function that runs work on torch's threads; 0 if we must start ours.

    torch's threads spin for a while after every operation, so ours would compete with them. But
    a forked child has lost them, and would wait for them for ever.
    """
    return _openmp() if os.getpid() == _IMPORTER else 0


@cache
def _openmp() -> int:
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        start = ctypes.CDLL(None).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    was_forked_before_import = flags & 0x40  # Linux's PF_FORKNOEXEC.
    return 0 if was_forked_before_import else ctypes.cast(start, ctypes.c_void_p).value or 0


def _path(build: str) -> str | None:
    spec = find_spec(f"puremoe.kernels.cpu._{build}")
    return spec.origin if spec else None
