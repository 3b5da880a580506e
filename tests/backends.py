"""Running a test on each backend. The `backend` fixture gives the device to put tensors on."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from puremoe.kernels.cpu import library

# Triton reads this when a kernel is defined, so a process either interprets or compiles.
INTERPRETING = not torch.cuda.is_available() and find_spec("triton") is not None
if INTERPRETING:
    os.environ["TRITON_INTERPRET"] = "1"

NO_INTERPRETER = pytest.mark.skipif(not INTERPRETING, reason="needs Triton and no GPU")
BACKENDS = [
    "reference",
    "cpu",
    pytest.param("interpreted", marks=NO_INTERPRETER),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "interpreted":
        import_module("tests.kernels.interpreter").install(monkeypatch)
    else:
        monkeypatch.setenv("PUREMOE_BACKEND", request.param)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "cpu")


@pytest.fixture(params=library.runnable())
def build(request, monkeypatch):
    """Each build of the C++ library that this processor runs."""
    monkeypatch.setattr(library, "best", lambda: request.param)
