"""Find and load the build of ``csrc`` that suits this processor."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch

# setup.py builds the same sources once for each. A processor that runs one runs those after it.
BUILDS = ("avx512", "avx2", "portable")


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
        raise OSError(
            "its C++ library was not built. Install a C++17 compiler and reinstall puremoe, or in "
            "a checkout run: python setup.py build_ext --inplace"
        )
    return ctypes.PyDLL(path) if keep_gil else ctypes.CDLL(path)


def _path(build: str) -> str | None:
    spec = find_spec(f"puremoe.kernels.cpu._{build}")
    return spec.origin if spec else None
