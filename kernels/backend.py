"""Which implementation of a kernel runs.

Each device type has a native backend of the same name, and ``reference`` serves wherever that one
does not. The environment variable ``PUREMOE_BACKEND`` overrides the choice: ``reference`` forces
plain torch, and ``cuda``, ``cpu`` or ``cuda,cpu`` make it an error if those are missing.
"""

import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

_PACKAGES = {"cuda": "gpu", "cpu": "cpu"}
# Each is a module of ``reference``, and of the packages of these device types.
_JOBS = {
    **dict.fromkeys(("adam", "route", "experts"), ("cuda", "cpu")),
    **dict.fromkeys(("sort", "permute", "matmul", "tangents", "adapters", "packing"), ("cuda",)),
    **dict.fromkeys(("means", "random", "sketch", "muon", "clearing"), ("cuda",)),
}
NAMES = ("reference", *_PACKAGES)


class MissingError(RuntimeError):
    """A backend was asked for, and cannot run."""


def load(job: str, device: torch.device) -> ModuleType:
    """The module that does ``job`` on ``device``."""
    return _load(job, device, requested())


def load_both(first: str, second: str, device: torch.device) -> tuple[ModuleType, ModuleType]:
    """Reading a variable that is not set takes as long as a launch, so this reads it once."""
    setting = requested()
    return _load(first, device, setting), _load(second, device, setting)


def name(device: torch.device, job: str = "experts") -> str:
    """The name of the backend that ``load`` picks."""
    return _choose(job, device, requested())


def requested() -> str:
    """The user's override, which may change between calls."""
    return os.environ.get("PUREMOE_BACKEND", "")


@cache
def problem(backend: str, index: int | None = None) -> str | None:
    """Why ``backend`` cannot run here (on the device ``index``), or ``None`` if it can."""
    if backend == "reference":
        return None
    try:
        return import_module(f"puremoe.kernels.{_PACKAGES[backend]}.probe").problem(index)
    except ImportError as error:
        return str(error)


@cache
def _load(job: str, device: torch.device, setting: str) -> ModuleType:
    package = _PACKAGES.get(_choose(job, device, setting), "reference")
    return import_module(f"puremoe.kernels.{package}.{job}")


def _choose(job: str, device: torch.device, setting: str) -> str:
    asked = [word.strip() for word in setting.split(",") if word.strip() not in ("", "auto")]
    for backend in asked:
        if backend not in NAMES:
            raise ValueError(f"PUREMOE_BACKEND names {backend!r}; use auto, {', '.join(NAMES)}")
        if why := problem(backend, device.index if backend == device.type else None):
            raise MissingError(f"PUREMOE_BACKEND asks for the {backend} backend, but {why}")
    if "reference" in asked or device.type not in _JOBS[job]:
        return "reference"
    if why := problem(device.type, device.index):
        _warn_once(f"puremoe: using the slower reference backend on {device.type}, because {why}")
        return "reference"
    return device.type


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
