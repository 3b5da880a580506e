"""Tutel's published loss curves."""

import json
import re

import pytest
import torch

from puremoe import cli
from tests import recordings

PUBLISHED = recordings.FOLDER / "tutel" / "published_losses.json"
CURVES = json.loads(PUBLISHED.read_text()) if PUBLISHED.exists() else []


def curves(*dtypes):
    found = [
        pytest.param(curve, id=f"{i}-{curve['dtype']}")
        for i, curve in enumerate(CURVES)
        if curve["dtype"] in dtypes
    ]
    absent = pytest.param(None, marks=recordings.ABSENT)
    return lambda test: pytest.mark.reference(
        pytest.mark.parametrize("curve", found or [absent])(test)
    )


def losses(capsys, **flags):
    cli.main(["helloworld", *(f"--{name}={value}" for name, value in flags.items())])
    printed = re.findall(r"loss = (\S+), time = [\d.]+ ms", capsys.readouterr().out)
    assert len(printed) == flags["num_steps"]
    return torch.tensor([*map(float, printed)], dtype=torch.float64)


def compare(capsys, curve, steps, tolerance, device):
    flags = {name: curve[name] for name in ("top", "dtype", "num_local_experts")}
    batch = 1 if curve["dtype"] == "float64" else 16
    ours = losses(capsys, **flags, batch_size=batch, num_steps=steps, device=device)
    theirs = ours.new_tensor([*map(float, curve["losses"][:steps])])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@curves("float64")
def test_the_first_steps_in_float64(curve, capsys):
    compare(capsys, curve, 3, 5e-6, "cpu")


@pytest.mark.gpu
@curves("float64", "float32")
def test_whole_curves_to_three_decimals(curve, capsys):
    compare(capsys, curve, 100, 5e-4, "cuda")


@pytest.mark.gpu
@curves("float16")
def test_the_first_steps_in_float16(curve, capsys):
    compare(capsys, curve, 2, 0.05, "cuda")


@pytest.mark.gpu
def test_cpu_and_gpu_agree(capsys):
    cpu, gpu = (losses(capsys, batch_size=1, num_steps=10, device=name) for name in ("cpu", "cuda"))
    torch.testing.assert_close(cpu, gpu, rtol=0, atol=5e-3)


def test_capacity_factors_of_each_sign(capsys):
    small = {"model_dim": 8, "hidden_size": 8, "num_tokens": 16, "num_local_experts": 4, "top": 1}
    zero, loose, negative, tight = (
        losses(capsys, **small, capacity_factor=factor, num_steps=1, device="cpu")
        for factor in (0, -4, -0.5, 0.5)
    )
    assert zero == loose != negative == tight
