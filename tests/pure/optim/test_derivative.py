"""The fused backward pass of a step, beside autograd through the step's own formulas."""

import itertools
import math

import pytest
import torch
from torch.func import grad, vmap

import puremoe as pm
from puremoe.kernels import adam
from puremoe.pure.optim import primitives
from tests import matrix
from tests.helpers import relative_errors
from tests.pure.optim.runs import BF16, F16, F32, F64, problem

pytestmark = pytest.mark.transforms

RULES = {
    "adamw": lambda lr, h, **o: pm.adamw(lr, b1=h[0], b2=h[1], eps=h[2], eps_root=h[3], **o),
    "adam": lambda lr, h, **o: pm.adam(lr, b1=h[0], b2=h[1], bias_correction=False, **o),
    "momentum": lambda lr, h, **o: pm.sgd(lr, momentum=h[0], **o),
    "sgd": lambda lr, h, **o: pm.sgd(lr, **o),
}
TOLERANCE = {F64: 1e-12, F32: 2e-5, F16: 2e-3, BF16: 2e-2}


def slopes(rule, dtype, device, shapes, limit, spoil=None):
    torch.manual_seed(0)
    params, (first, grads) = problem(shapes, device, 2, dtype)
    numbers = torch.tensor([0.7, 0.9, 0.1, 0.2, 0.3, limit, 2.0, 0.1, 0.4], dtype=F64).to(device)

    def optimizer(h):
        options = {"weight_decay": h[4], "max_grad_norm": h[5], "decay_mask": [True, False, True]}
        return RULES[rule]([h[7], h[8], h[8]], h, **options)

    params, state = optimizer(numbers).step(params, first, optimizer(numbers).init(params))
    if spoil:
        spoil(params, grads)

    def loss(params, grads, slots, h):
        before = pm.OptimizerState(state.count, *slots, state.grad_norm)
        results = optimizer(h).step(params, grads, before, loss_scale=h[6])
        leaves = matrix.tree_leaves((results[0], results[1][1:4]))
        return sum(
            (x * y).double().sum() for x, y in zip(leaves, matrix.like(leaves, 0), strict=True)
        )

    d_params, d_grads, d_slots, d_numbers = grad(loss, (0, 1, 2, 3))(
        params, grads, state[1:4], numbers
    )
    columns = filter(None, map(matrix.tree_leaves, (d_params, d_grads, *d_slots, d_numbers)))
    return [torch.cat([x.flatten() for x in column]) for column in columns]


def check(monkeypatch, rule, dtype, *args):
    actual = slopes(rule, dtype, *args)
    monkeypatch.setattr(primitives, "update", primitives._update_unfused)
    monkeypatch.setattr(primitives, "sum_squares", primitives.summed_squares)
    assert max(relative_errors(actual, slopes(rule, dtype, *args))) <= TOLERANCE[dtype]


@pytest.mark.parametrize("limit", [1.0, math.inf], ids=["clipped", "not clipped"])
@pytest.mark.parametrize(
    ("rule", "dtype"), [*itertools.product(RULES, [F64, BF16]), ("adamw", F16)]
)
def test_every_gradient(rule, dtype, limit, backend, monkeypatch):
    check(monkeypatch, rule, dtype, backend, [(5, 7), (), (19,)], limit)


def test_many_chunks(backend, monkeypatch):
    check(monkeypatch, "adamw", F32, backend, [(70_001,), (0,), (301, 301)], 100.0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda params, grads: grads[0][0].fill_(math.inf),
        lambda params, grads: params[0][0].fill_(-math.inf),
        lambda params, grads: params[0].mul_(2),
    ],
    ids=["a skipped step", "an infinite parameter", "a stale residual"],
)
def test_edges(spoil, backend, monkeypatch):
    check(monkeypatch, "adamw", BF16, backend, [(5, 7), (), (19,)], 1.0, spoil)


def test_a_sweeps_derivatives_take_one_pass(backend, monkeypatch):
    batches, load = [], adam.pulled_back
    monkeypatch.setattr(
        adam, "tabulate", lambda *a, f=adam.tabulate, **k: batches.append(k) or f(*a, **k)
    )
    monkeypatch.setattr(adam, "pulled_back", lambda *a: batches.extend([{}] * 2) or load(*a))
    params, (grads,) = problem([(3, 5), (4,)], backend, 1, F64)

    def total(lr):
        optimizer = pm.adam(lr, eps=0.0)
        return sum(p.sum() for p in optimizer.step(params, grads, optimizer.init(params))[0])

    actual = vmap(grad(total))(torch.tensor([0.1, 0.2, 0.3], dtype=F64, device=backend))
    torch.testing.assert_close(actual, -sum(g.sign().sum() for g in grads).expand(3))
    assert len(batches) == 3  # The step's table, and the backward pass's two.


def test_a_leaf_that_is_not_used_does_not_spoil_the_rest(backend):
    params, grads = [torch.ones(2, device=backend)] * 2, torch.tensor([[1.0, 2.0], [math.nan, 0]])

    def total(lr):
        return pm.sgd(lr).step(params, [*grads.to(backend)], pm.sgd(lr).init(params))[0][0].sum()

    assert grad(total)(torch.tensor(0.1, device=backend)) == -3
