"""Each transform in the matrix, and each pair of transforms nested both ways."""

import itertools

import pytest
import torch
from torch.func import grad, jvp, vmap

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import randn, random_params

pytestmark = pytest.mark.transforms


def net(w, x):
    """Row by row, with a weight that is used twice."""
    return torch.tanh(torch.sin(x @ w) @ w.T)


def loss(f):
    return lambda w, x: (f(w, x) + 0.3).sin().mean()


def flat_gradient(f, w, x):
    return matrix.autograd(loss(f), w, x)[0]


def looped_gradients(f, w, x):
    return [flat_gradient(f, w, row[None]) for row in x]


def clip(g, limit):
    return g * (limit / g.norm()).clamp(max=1)


# Each wrapper takes a function of `w [3, 3]` and `x [B, 3]` to another, and has a plain twin.
def with_value_and_grad(f):
    def g(w, x):
        value, gradient = pm.value_and_grad(loss(f))(w, x)
        return x @ gradient + value

    return g


def with_accumulate(f):
    def g(w, x):
        rows = torch.cat([x, 2 * x, x[:1] - 1])  # An odd number, so the slices are unequal.
        return x * pm.accumulate(loss(f), microbatches=2, in_dims=(None, 0))(w, rows)

    return g


def plain_accumulate(f):
    def g(w, x):
        rows, n = torch.cat([x, 2 * x, x[:1] - 1]), len(x)
        return x * ((n + 1) * loss(f)(w, rows[: n + 1]) + n * loss(f)(w, rows[n + 1 :])) / len(rows)

    return g


def one_example(f):
    return lambda w, row: loss(f)(w, row[None])


def with_shard_map(f):
    """Each rank takes a multiple of `x`. An inner mesh hides the axis of an outer one."""

    def on_rank(w, xs):
        return pm.psum(f(pm.pvary(w, "dp"), xs[0]), "dp")

    mesh = pm.simulated_mesh(dp=2)
    g = pm.shard_map(on_rank, mesh, in_specs=(pm.P(), pm.P("dp")), out_specs=pm.P())
    return lambda w, x: g(w, torch.stack([x, 2 * x]))


def with_scan(f):
    """The step closes over `w`."""

    def g(w, x):
        carry, ys = pm.scan(
            lambda c, row: (0.5 * c + f(w, c + row), c), x, x[[0, -1, 0, -1]], keep=2
        )
        return carry + ys.mean(0)

    return g


def plain_scan(f):
    def g(w, x):
        carries = [x]
        for row in x[[0, -1, 0, -1]]:
            carries.append(0.5 * carries[-1] + f(w + 0, carries[-1] + row))
        return carries[-1] + sum(carries[:-1]) / 4

    return g


WRAPPERS = {
    "value_and_grad": (
        with_value_and_grad,
        lambda f: lambda w, x: x @ flat_gradient(f, w, x) + loss(f)(w, x),
    ),
    "remat": (pm.remat, lambda f: f),
    "accumulate": (with_accumulate, plain_accumulate),
    "cuda_graph": (pm.cuda_graph, lambda f: f),
    "per_example_grad_norms": (
        lambda f: lambda w, x: x * pm.per_example_grad_norms(one_example(f), w, x)[:, None],
        lambda f: lambda w, x: x * torch.stack(looped_gradients(f, w, x)).norm(dim=(1, 2))[:, None],
    ),
    "clipped_grad_sum": (
        lambda f: lambda w, x: x @ pm.clipped_grad_sum(one_example(f), w, x, max_norm=0.3)[0],
        lambda f: lambda w, x: x @ sum(clip(g, 0.3) for g in looped_gradients(f, w, x)),
    ),
    "scan": (with_scan, plain_scan),
    "grad": (
        lambda f: lambda w, x: x @ grad(loss(f))(w, x),
        lambda f: lambda w, x: x @ flat_gradient(f, w, x),
    ),
    "vmap": (
        lambda f: lambda w, x: vmap(f, (None, 0))(w, torch.stack([x, 2 * x])).prod(0),
        lambda f: lambda w, x: f(w, x) * f(w, 2 * x),
    ),
    "jvp": (
        lambda f: lambda w, x: jvp(f, (w, x), (w.cos(), x.cos()))[1],
        lambda f: lambda w, x: matrix.autograd_jvp(f, (w + 0, x + 0), (w.cos(), x.cos())),
    ),
    "shard_map": (with_shard_map, lambda f: lambda w, x: f(w, x) + f(w, 2 * x)),
}
OURS = list(WRAPPERS)[:7]
PAIRS = [pair for pair in itertools.product(WRAPPERS, repeat=2) if set(pair) & set(OURS)]


@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_pair(outer, inner):
    """The value, and the gradient by autograd and by `value_and_grad`."""
    f, truth = (WRAPPERS[outer][i](WRAPPERS[inner][i](net)) for i in (0, 1))
    w, x = 0.7 * randn(3, 3), randn(2, 3)
    expected = matrix.autograd(matrix.scalar(truth), w, x)
    assert expected[0].abs().sum() > 1e-6
    close = {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(f(w, x), truth(w, x), **close)
    torch.testing.assert_close(matrix.through_backward(matrix.scalar(f), w, x), expected, **close)
    _, grads = pm.value_and_grad(matrix.scalar(f), argnums=(0, 1))(w, x)
    torch.testing.assert_close(grads, expected, **close)


# Compiling takes seconds. Only two treat the compiler specially; the rest are compiled alone.
CASES = [
    (name, transform)
    for name, transform in itertools.product(OURS, matrix.TRANSFORMS)
    if name in ("value_and_grad", "remat") or not transform.startswith("compile_")
]


REFUSED = [
    (name, "checkpoint")
    for name in ("value_and_grad", "per_example_grad_norms", "clipped_grad_sum")
]


def check_wrapper(name, transform):
    f, truth = (wrap(net) for wrap in WRAPPERS[name])
    matrix.check(transform, f, truth, 0.7 * randn(3, 3), randn(2, 3))


@pytest.mark.covers("Transform: `{name}`")
@pytest.mark.parametrize(("name", "transform"), [case for case in CASES if case not in REFUSED])
def test_under_transforms(name, transform):
    check_wrapper(name, transform)


@pytest.mark.covers("Transform: `{name}`", refused=True)
@pytest.mark.parametrize(("name", "transform"), REFUSED)
def test_torchs_checkpoint_is_refused_with_a_remedy(name, transform):
    with pytest.raises(RuntimeError, match=r"Use puremoe\.remat"):
        check_wrapper(name, transform)


@pytest.mark.parametrize(
    "transform",
    ["backward", "grad", "vmap_of_grad", "grad_of_vmap", "second_order", "jacrev", "compile"],
)
@pytest.mark.covers("Transform: `remat` of `moe`")
def test_rematerialised_layers(transform):
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2))
    block = pm.remat(lambda params, x: pm.moe(params, x, config))
    matrix.check(
        transform,
        lambda params, x: block(params, x + block(params, x)[0])[0],
        lambda params, x: oracle.layer(params, x + oracle.layer(params, x, 2), 2),
        random_params(config),
        randn(3, 4),
    )
