"""The small 16-bit layer, which has kernels of its own for the gate."""

import random
from itertools import product

import pytest
import torch
from torch.nn import functional as F

import puremoe as pm
from tests import matrix
from tests.helpers import poison_memory, randn, random_params, relative_errors

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def _refuse_cublas(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "cuda")
    monkeypatch.setattr("puremoe.kernels.gpu.route.reference", None)


def dense(up, down, gate, x, chosen, normalize):
    """Every expert on every token."""
    logits = x @ gate.T
    weights = logits.softmax(-1).gather(-1, chosen)
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    opening, value = torch.einsum("td,ehd->teh", x, up).chunk(2, -1)
    shares = torch.zeros_like(logits).scatter(-1, chosen, weights)
    y = torch.einsum("teh,edh->td", F.silu(opening) * value * shares[..., None], down)
    return y, logits, logits.softmax(-1)


def check(config, tokens, dtype, needs=(True,) * 4):
    params = random_params(config, "cuda", dtype)
    x = randn(tokens, config.dim, device="cuda", dtype=dtype)
    operands = *params["experts"].values(), params["router"]["weight"], x
    wide = matrix.tree_map(torch.Tensor.double, operands)

    def with_gradients(results, operands):
        used = [(r, c.to(r.dtype)) for r, c in zip(results, cotangents, strict=True) if r.grad_fn]
        varied = [operand for operand in operands if operand.requires_grad]
        outputs, weights = zip(*used, strict=True)
        return [*results, *torch.autograd.grad(outputs, varied, weights)]

    for *copies, need in zip(operands, wide, needs, strict=True):
        for operand in copies:
            operand.requires_grad_(need)
    cotangents = torch.randn_like(x), *torch.randn(2, tokens, config.num_experts, device="cuda")
    runs = []
    for _ in range(2):
        poison_memory("cuda")
        y, routing = pm.moe(params, x, config)
        runs.append(with_gradients((y, routing.logits, routing.probs), operands))
    assert all(map(torch.equal, *runs))
    best = routing.logits.argsort(dim=-1, descending=True, stable=True)[:, : config.router.k]
    assert torch.equal(routing.experts, best)
    errors = relative_errors(
        runs[0], with_gradients(dense(*wide, best, config.router.normalize), wide)
    )
    assert max(errors[1:3]) < 1e-5 and max(errors) < TOLERANCE[dtype]


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(seed):
    draw = random.Random(seed)
    dim, hidden = 8 * draw.choice([1, 3, 32, 33, 137, 300]), draw.choice([8, 21, 72])
    count, tokens = draw.choice([2, 5, 16, 17, 70]), [1, 7, 9, 129, 300, 2500][seed % 6]
    router = pm.TopK(draw.randint(2, min(count, 40)), normalize=seed % 4 > 0)
    config = pm.MoEConfig(dim if tokens < 1000 else min(dim, 264), hidden, count, router)
    check(config, tokens, draw.choice([*TOLERANCE]))


@pytest.mark.parametrize("needs", [*product([True, False], repeat=4)][:-1], ids=str)
def test_any_of_the_gradients(needs):
    check(pm.MoEConfig(72, 24, 5, pm.TopK(2, normalize=True)), 50, torch.bfloat16, needs)


@pytest.mark.parametrize("name", ["weights", "strided logits", "strided tokens", "misaligned"])
def test_other_operands_agree_with_the_reference(name, monkeypatch):
    monkeypatch.undo()
    config = pm.MoEConfig(72, 24, 5, pm.TopK(2))
    params = random_params(config, "cuda", torch.float16)
    values = randn(1 + 50 * 144, device="cuda", dtype=torch.float16).requires_grad_()

    def gradient(backend):
        monkeypatch.setenv("PUREMOE_BACKEND", backend)
        x = (values[1:] if name == "misaligned" else values[:-1]).view(100, 72)
        y, routing = pm.moe(params, x[::2] if name == "strided tokens" else x, config)
        extra = routing.weights.square() if name == "weights" else routing.logits
        return torch.autograd.grad(y.sum() + extra.sum(), values)

    assert relative_errors(gradient("cuda"), gradient("reference"))[0] < TOLERANCE[torch.float16]
