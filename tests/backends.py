"""Running a test on each backend. The `backend` fixture gives the device to put tensors on."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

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


def interpret(monkeypatch):
    """Run the GPU backend's products on the CPU, with reference twins for its CUDA C++ kernels."""
    gpu = {job: import_module(f"puremoe.kernels.gpu.{job}") for job in ("matmul", "experts")}
    twins = SimpleNamespace(gather=permute.gather, combine=permute.combine, fill_spare=fill_spare)
    for module in gpu.values():
        monkeypatch.setattr(module, "permute", twins)
    card = SimpleNamespace(multi_processor_count=2)
    monkeypatch.setattr(gpu["matmul"], "properties", lambda device: card)
    monkeypatch.setattr(gpu["matmul"], "run", run)
    # The smallest tiles are the quickest here, and give small problems several of them.
    tiling = gpu["matmul"].tiling
    monkeypatch.setattr(tiling, "tile_rows", lambda *_: 16)
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Tiling(16, 32, 16, 1, 1, piece=16))
    load = selection.load
    monkeypatch.setattr(selection, "load", lambda job, *a, **k: gpu.get(job) or load(job, *a, **k))


def run(kernel, device, programs, *args, **constants):
    # The interpreter patches triton.language on every call of a device function, which is most of
    # its time. Once for each module is enough.
    interpreter, patched = import_module("triton.runtime.interpreter"), {}
    patch_language = interpreter._patch_lang

    def patch_once(f):
        if f.__module__ not in patched:
            patched[f.__module__] = patch_language(f)
        return patched[f.__module__]

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        kernel[(programs,)](*args, **constants)


def fill_spare(rows, offsets):
    spare = torch.arange(rows.shape[-2]) >= offsets[..., -1:]
    rows.masked_fill_(spare[..., None], 0)
