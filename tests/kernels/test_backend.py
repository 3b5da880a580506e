import pytest
import torch

from puremoe.kernels import backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def no_gpu_kernels(monkeypatch):
    monkeypatch.setattr(
        backend, "problem", lambda name, index: "of a test" if name == "cuda" else None
    )
    monkeypatch.delenv("PUREMOE_BACKEND", raising=False)
    backend._warn_once.cache_clear()


def test_falling_back_warns_once_and_says_why(no_gpu_kernels):
    with pytest.warns(RuntimeWarning, match="reference backend on cuda, because of a test") as seen:
        assert [backend.name(GPU), backend.name(GPU)] == ["reference"] * 2
    assert len(seen) == 1


def test_a_backend_that_was_asked_for_and_is_missing_raises(no_gpu_kernels, monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "cpu,cuda")
    with pytest.raises(RuntimeError, match="asks for the cuda backend, but of a test"):
        backend.name(CPU)


def test_the_reference_can_be_forced(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    assert backend.load("experts", GPU).__name__ == "puremoe.kernels.reference.experts"


def test_an_unknown_name_raises(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "triton")
    with pytest.raises(ValueError, match="names 'triton'; use auto, reference"):
        backend.name(CPU)
