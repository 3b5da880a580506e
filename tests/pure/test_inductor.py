"""`torch.compile` with its default backend, which is what users get."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import randn, random_params

pytestmark = [pytest.mark.transforms, pytest.mark.slow]

CONFIG = pm.MoEConfig(5, 3, 3, pm.TopK(2))


def compiled(f):
    return matrix.compiled(f, backend="inductor")


def layer(params, x):
    return pm.moe(params, x, CONFIG)[0]


def loop(params, x):
    return oracle.layer(params, x, 2)


def test_the_layer(device):
    params, x, f = random_params(CONFIG, device), randn(6, 5, device=device), compiled(layer)
    torch.testing.assert_close(f(params, x), loop(params, x))
    actual = matrix.through_backward(matrix.scalar(f), params, x)
    torch.testing.assert_close(actual, matrix.autograd(matrix.scalar(loop), params, x))


def test_a_gradient(device):
    params, x = random_params(CONFIG, device), randn(6, 5, device=device)
    _, actual = compiled(pm.value_and_grad(matrix.scalar(layer), argnums=(0, 1)))(params, x)
    torch.testing.assert_close(actual, matrix.autograd(matrix.scalar(loop), params, x))


@pytest.mark.parametrize("donate", [False, True])
def test_a_whole_step(donate, device):
    adam = pm.adamw(pm.warmup_schedule(0.1, warmup_steps=2), max_grad_norm=0.5)

    @compiled
    def step(params, state, x):
        _, grads = pm.value_and_grad(matrix.scalar(pm.remat(layer)))(params, x)
        return adam.step(params, grads, state, donate=donate)

    params = random_params(CONFIG, device)
    state, expected = adam.init(params), matrix.tracked(tree_map(torch.clone, params))
    theirs = torch.optim.AdamW(tree_leaves(expected))
    for rate, x in zip([0.05, 0.1, 0.1], randn(3, 6, 5, device=device), strict=True):
        params, state = step(params, state, x)
        theirs.zero_grad()
        matrix.scalar(loop)(expected, x).backward()
        torch.nn.utils.clip_grads_with_norm_(
            tree_leaves(expected),
            0.5,
            torch.nn.utils.get_total_norm([p.grad for p in tree_leaves(expected)]) - 1e-6,
        )
        theirs.param_groups[0]["lr"] = rate
        theirs.step()
    torch.testing.assert_close(params, expected)
