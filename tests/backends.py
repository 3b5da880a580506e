"""Running a test on each backend. The `backend` fixture gives the device to put tensors on."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from puremoe.kernels import backend as selection
from puremoe.kernels.reference import permute

# Triton reads this when a kernel is defined, so a process either interprets or compiles.
INTERPRETING = not torch.cuda.is_available() and find_spec("triton") is not None
if INTERPRETING:
    os.environ["TRITON_INTERPRET"] = "1"

NO_INTERPRETER = pytest.mark.skipif(not INTERPRETING, reason="needs Triton and no GPU")
BACKENDS = [
    "reference",
    pytest.param("interpreted", marks=NO_INTERPRETER),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "interpreted":
        interpret(monkeypatch)
    else:
        monkeypatch.setenv("PUREMOE_BACKEND", request.param)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def interpret(monkeypatch, *, major=8):
    """Run the GPU backend's products on the CPU, with reference twins for its CUDA C++ kernels."""
    gpu = {job: import_module(f"puremoe.kernels.gpu.{job}") for job in ("matmul", "experts")}
    card = SimpleNamespace(major=major, multi_processor_count=2)
    twins = SimpleNamespace(gather=permute.gather, combine=permute.combine, fill_spare=fill_spare)
    tiling = import_module("puremoe.kernels.gpu.tiling")
    for module in gpu.values():
        monkeypatch.setattr(module, "permute", twins)
    for module in gpu["matmul"], tiling:
        monkeypatch.setattr(module, "properties", lambda device: card)
    monkeypatch.setattr(tiling, "choose", cache(tiling.choose.__wrapped__))
    monkeypatch.setattr(gpu["matmul"], "run", run)
    load = selection.load
    monkeypatch.setattr(selection, "load", lambda job, *a, **k: gpu.get(job) or load(job, *a, **k))


def run(kernel, device, programs, *args, **constants):
    kernel[(programs,)](*args, **constants)


def fill_spare(rows, offsets):
    spare = torch.arange(rows.shape[-2]) >= offsets[..., -1:]
    rows.masked_fill_(spare[..., None], 0)
