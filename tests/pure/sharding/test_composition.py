"""Collectives under transforms, against the same mathematics on one tensor `[ranks, rows, ...]`."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import puremoe as pm
from tests.matrix import (
    autograd,
    autograd_hvp,
    autograd_jvp,
    check,
    each_transform,
    like,
    variants,
)
from tests.ranks import on

AXIS = ("a", "b")
PAIRS = [(0, 2), (2, 1), (1, 0)]
COUNTS = [[1, 0, 2, 1], [0, 0, 0, 0], [0, 3, 0, 0], [1, 1, 1, 1]]


def each_has(x):
    return x.expand(4, *x.shape)


def ragged(x):
    counts = pm.shard(torch.tensor(COUNTS, device=x.device), AXIS, dim=0)[0]
    return pm.ragged_all_to_all(x, counts, AXIS, capacity=5)[0]


def ragged_oracle(x):
    sent = [x[i, : sum(counts)].split(counts) for i, counts in enumerate(COUNTS)]
    return torch.stack([torch.cat([s[j] for s in sent] + [0 * x[0]])[:5] for j in range(4)])


def exchanged(x):
    return x.transpose(0, 1).reshape(4, 1, -1)


# Each maps a rank's [4, 2] to a varying value; its oracle maps [4, 4, 2] to all four of them.
CASES = {
    "psum": (lambda x: pm.pvary(pm.psum(x, AXIS).sin(), AXIS), lambda x: each_has(x.sum(0).sin())),
    "pmean": (lambda x: pm.pvary(pm.pmean(x, AXIS), AXIS), lambda x: each_has(x.mean(0))),
    "pmax": (lambda x: pm.pvary(pm.pmax(x, AXIS), AXIS), lambda x: each_has(x.amax(0))),
    "unshard_shard": (
        lambda x: pm.shard(pm.unshard(x, AXIS, dim=1).cumsum(1), AXIS, dim=0),
        lambda x: torch.cat(x.unbind(), 1).cumsum(1)[:, None],
    ),
    "all_gather": (lambda x: pm.all_gather(x, AXIS, dim=0), lambda x: each_has(x.flatten(0, 1))),
    "psum_scatter": (lambda x: pm.psum_scatter(x, AXIS, dim=0), lambda x: x.sum(0)[:, None]),
    "all_to_all": (lambda x: pm.all_to_all(x, AXIS, split_dim=0, concat_dim=1), exchanged),
    "ppermute": (
        lambda x: pm.ppermute(x, AXIS, PAIRS),
        lambda x: torch.stack([x[1], x[2], x[0], 0 * x[3]]),
    ),
    "ragged": (ragged, ragged_oracle),
}


def problem(world, names):
    """A rank's function of its rows and a replicated weight; the whole function; and inputs."""

    def local(x, w):
        x = x[0] * pm.pvary(w, AXIS)
        mixed = torch.cat([CASES[name][0](x).flatten() for name in names])
        return (mixed * (1 + pm.axis_index(AXIS)))[None]

    def oracle(x, w):
        mixed = torch.cat([CASES[name][1](x * w).flatten(1) for name in names], 1)
        return mixed * torch.arange(1, 5, device=x.device)[:, None]

    x, w = torch.randn(4, 4, 2).double(), torch.randn(2).double()
    return local, oracle, x.to(world.device), w.to(world.device)


def mapped(world, f, in_specs=(pm.P(AXIS), pm.P()), out_specs=pm.P(AXIS)):  # noqa: B008
    return pm.shard_map(f, world.mesh(a=2, b=2), in_specs=in_specs, out_specs=out_specs)


@each_transform
@pytest.mark.covers("Mesh: collectives on simulated ranks")
@on("simulated")
def test_simulated_collectives_under_a_transform_from_outside(world, transform):
    local, oracle, x, w = problem(world, list(CASES))
    check(transform, mapped(world, local), oracle, x, w)


@each_transform
@pytest.mark.covers("Mesh: collectives on real ranks")
@on("gloo")
def test_real_collectives_under_a_transform_from_outside(world, transform):
    local, oracle, x, w = problem(world, list(CASES))
    check(transform, mapped(world, local), oracle, x, w)


@pytest.mark.transforms
@on("simulated-gpu", "nccl")
def test_all_collectives_under_transforms_on_the_gpu(world):
    local, oracle, x, w = problem(world, list(CASES))
    for transform in ("backward", "jvp", "vmap_of_grad", "second_order"):
        check(transform, mapped(world, local), oracle, x, w)


@pytest.mark.transforms
@pytest.mark.parametrize("name", CASES)
@on()
def test_each_collective_under_transforms_from_inside(world, name):
    local, oracle, x, w = problem(world, [name])
    dx, dw = like((x, w), 1)
    ws = torch.stack(variants(w, 2))

    def loss(x, w):
        return pm.psum(local(x, w).sin().sum(), AXIS)

    def true_loss(x, w):
        return oracle(x, w).sin().sum()

    def inside(x, w, dx, dw, ws):
        gradient = grad(loss, (0, 1))
        slope = grad(lambda x, w: jvp(loss, (x, w), (dx, dw))[1], (0, 1))
        return {
            "grad": gradient(x, w),
            "jvp": jvp(local, (x, w), (dx, dw))[1],
            "vmap": vmap(local, (None, 0), 1)(x, ws),
            "vmap of grad": vmap(gradient, (None, 0), (1, 0))(x, ws),
            "jvp of grad": jvp(gradient, (x, w), (dx, dw))[1],
            "grad of jvp": slope(x, w),
        }

    each = [autograd(true_loss, x, w) for w in ws]
    curvature = autograd_hvp(true_loss, (x, w), (dx, dw))
    expected = {
        "grad": autograd(true_loss, x, w),
        "jvp": autograd_jvp(oracle, (x, w), (dx, dw)),
        "vmap": torch.stack([oracle(x, w) for w in ws], 1),
        "vmap of grad": (torch.stack([g[0] for g in each], 1), torch.stack([g[1] for g in each])),
        "jvp of grad": curvature,
        "grad of jvp": curvature,
    }
    both = pm.P(AXIS), pm.P()
    out_specs = {key: both if "grad" in key else both[0] for key in expected}
    actual = mapped(world, inside, (*both, *both, pm.P()), out_specs)(x, w, dx, dw, ws)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
