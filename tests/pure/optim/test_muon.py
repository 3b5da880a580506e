import math
from importlib import import_module

import pytest
import torch
from torch.func import grad, vmap
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix
from tests.helpers import randn, random_params
from tests.pure.optim.runs import BF16, F32, F64, assert_near, assert_same, ours, problem
from tests.ranks import on

QUINTIC = [(3.4445, -4.775, 2.0315)] * 5


def by_svd(x, coefficients=QUINTIC):
    u, s, v = torch.linalg.svd(x / (x.square().sum() + 1e-14).sqrt(), full_matrices=False)
    for a, b, c in coefficients:
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(("scale", "name"), [("shape", None), ("adamw", "match_rms_adamw")])
def test_torchs_results(nesterov, scale, name, donate, device):
    """Both iterate in bfloat16, but torch also takes the norm in it."""
    params, history = problem([(48, 16), (16, 48), (3, 32, 8)], device)
    actual, state = ours(
        pm.muon(0.02, nesterov=nesterov, scale=scale, dtype=BF16), params, history, donate=donate
    )

    def matrices(leaves):
        return [x.cpu().clone() for x in (*leaves[:2], *leaves[2])]

    leaves = matrices(params)
    optimizer = torch.optim.Muon(leaves, lr=0.02, nesterov=nesterov, adjust_lr_fn=name)
    for grads in history:
        for p, g in zip(leaves, matrices(grads), strict=True):
            p.grad = g
        optimizer.step()
    for x, y, start in zip(matrices(actual), leaves, matrices(params), strict=True):
        assert (x - y).norm() < 0.03 * (y - start).norm()
    assert_near(matrices(state.mu), [optimizer.state[p]["momentum_buffer"] for p in leaves])


@pytest.mark.parametrize("coefficients", [QUINTIC, [(1.5, -0.5, 0.0)] * 3])
def test_each_half_of_each_expert_is_a_matrix(coefficients, donate):
    p, g = randn(2, 3, 12, 4), randn(2, 3, 12, 4)
    optimizer = pm.muon(0.5, parts=2, coefficients=coefficients, weight_decay=0.2)
    halves = [by_svd(x, coefficients) for x in g.view(12, 6, 4) * (1 - 0.95**2)]
    expected = 0.9 * p - 0.5 * math.sqrt(6 / 4) * torch.stack(halves).view(p.shape)
    assert_near(ours(optimizer, p, [g], donate=donate)[0], expected, 1e-9, 1e-10)


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_polar_express_brings_singular_values_nearer_to_one(dtype, device):
    u, _, v = torch.linalg.svd(torch.randn(32, 64), full_matrices=False)
    g = (u * torch.logspace(0, -2, 32) @ v).to(device)

    def error(**options):
        moved, _ = ours(pm.muon(1.0, dtype=dtype, **options), torch.zeros_like(g), [g])
        return (torch.linalg.svdvals(moved.cpu()) - 1).abs().max()

    assert error(coefficients="polar_express") < 0.2 < error() < 0.35


@pytest.mark.parametrize(
    ("size", "eps"), [(1e20, 1e-7), (3e38, 1e-7), (1e-25, 0.0), (1e-35, 1e-30), (1e30, 1e25)]
)
@pytest.mark.parametrize("shape", [(8, 16), (3, 5)], ids=str)
def test_gradients_whose_squares_overflow_or_vanish(size, eps, shape, donate, device):
    g = torch.randn(shape, device=device).sign()

    def moved(size, eps):
        optimizer, history = pm.muon(1.0, momentum=0.3, eps=eps), [size * g, -size * g]
        return ours(optimizer, torch.zeros_like(g), history, donate=donate)[0]

    expected = moved(1.0, eps / size)
    assert (moved(size, eps) - expected).norm() < 0.1 * expected.norm()


def test_the_slope_at_a_huge_gradient():
    p, g = randn(2, 4, 6, dtype=F32)
    slope = grad(lambda g, size: (ours(pm.muon(1.0), p, [g * size])[0] * p).sum())
    assert_near(slope(g, 1e25), slope(g, 1.0), 1e-2, 1e-3)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_unscaling_clipping_skipping_and_masks(dtype, donate, device):
    params, (first, second) = problem([(2, 8, 16), (8, 8)], device, 2, dtype, F32)
    rates, mask = [torch.tensor([0.1, 0.3], device=device), 0.2], [True, False]
    optimizer = pm.muon(rates, decay_mask=mask, max_grad_norm=0.5)
    history = [first, [first[0], math.inf * first[1]], [9 * g for g in second]]
    actual, state = ours(optimizer, params, history, donate=donate, loss_scale=4.0)
    clipped = [[0.5 * g / pm.global_norm(grads) for g in grads] for grads in (first, second)]
    assert state.count == 2
    assert_near(state.mu, [0.05 * (0.95 * x + y) for x, y in zip(*clipped, strict=True)], 1e-4)
    for i, lr, decay in (0, 0.1, 0.1), (1, 0.3, 0.1), (2, 0.2, 0.0):
        p, found, *grads = ([*x[0], x[1]][i] for x in (params, actual, *clipped))
        expected, _ = ours(pm.muon(lr, weight_decay=decay), p, grads)
        assert (found - expected).norm() < 0.05 * (expected - p).norm()


def test_a_derivative_does_not_change_the_step(device):
    (p,), ((g,),) = problem([(2, 8, 16)], device, steps=1)
    optimizer = pm.muon(0.1, dtype=BF16)
    expected = ours(optimizer, p, [g], donate=True)
    assert_same(ours(optimizer, p, [g]), expected)
    assert_same(torch.func.vjp(lambda g: ours(optimizer, p, [g])[0], g)[0], expected[0])


def test_small_steps_add_up_in_16_bits():
    (p,), history = problem([(8, 8)], steps=30, param=BF16)
    optimizer, history = pm.muon(1e-3), [history[0][0]] * 30
    narrow, state = ours(optimizer, p, history, donate=True)
    assert_near(narrow.float() + state.residual, ours(optimizer, p.float(), history)[0], atol=1e-6)


def test_an_expert_with_no_token_has_finite_derivatives():
    config = pm.MoEConfig(4, 4, 8, pm.TopK(1))
    params, x = random_params(config, dtype=F32), randn(3, 4, dtype=F32)

    def trained(numbers, dtype):
        p, data = tree_map(lambda y: y.to(dtype), (params, x))

        def loss(p, weight):
            return weight * pm.moe(p, data, config)[0].sin().sum()

        optimizer = pm.muon(numbers[0], momentum=numbers[1])
        state = optimizer.init(p)
        for weight in numbers[2], 1.0:
            p, state = optimizer.step(p, grad(loss)(p, weight), state)
        return loss(p, 1.0)

    at, steps = torch.tensor([0.01, 0.9, 0.7], dtype=F64), 1e-6 * torch.eye(3, dtype=F64)
    differences = torch.stack([trained(at + h, F64) - trained(at - h, F64) for h in steps]) / 2e-6
    assert_near(grad(trained)(at.float(), F32), differences, 0.02, 1e-3)


@matrix.each_transform
@pytest.mark.covers("Optimizer: `muon` in a `partition`, with its hyperparameters; `ema`")
def test_under_transforms(transform):
    coefficients = [(1.7, -0.9, 0.2)] * (1 if "compile" in transform else 2)

    def f(params, b):
        lr, momentum, eps, decay = b[2].sigmoid()
        muon = pm.muon(lr, momentum=momentum, eps=eps, coefficients=coefficients)
        optimizer = pm.partition({"a": muon, "b": pm.sgd(lr)}, ["a", "b"])
        state = optimizer.init(params)._replace(mu=[params[0].cos(), ()])
        average = pm.ema(params, optimizer.step(params, b[:2], state)[0], decay)
        return torch.cat([x.flatten() for x in average])

    def oracle(params, b):
        lr, momentum, eps, decay = b[2].sigmoid()
        moves = []
        for p, g in zip(params[0], b[0], strict=True):
            x = momentum * (momentum * p.cos() + (1 - momentum) * g) + (1 - momentum) * g
            x = x / (x.square().sum() + eps**2).sqrt()
            for c1, c3, c5 in coefficients:
                x = c1 * x + c3 * x @ x.T @ x + c5 * x @ x.T @ x @ x.T @ x
            moves.append((math.sqrt(3 / 2) * x + 0.1 * p).flatten())
        start = torch.cat([x.flatten() for x in params])
        return start - (1 - decay) * lr * torch.cat([*moves, b[1]])

    matrix.check(
        transform, f, oracle, [randn(2, 3, 2), randn(2)], [randn(2, 3, 2), randn(2), randn(4)]
    )


SPECS = {
    "up": pm.P("a", "b", parts={1: 2}),
    "down": pm.P("a", None, "b"),
    "rows": pm.P(("b", "a")),
    "rows too": pm.P(("b", "a")),
    "both": pm.P("a", "b"),
    "whole": pm.P(),
    "gain": pm.P("b"),
}
SHAPES = {"up": (4, 8, 6), "down": (2, 6, 4), "gain": (4,)}


def two_steps(optimizer, params, grads, **options):
    state = optimizer.init(params)
    for scale in 1, -3:
        grads = tree_map(lambda g, p, scale=scale: g + scale * p, grads, params)
        params, state = optimizer.step(params, grads, state, **options)
    return params


@on()
def test_one_devices_update_for_any_specs(world):
    mesh, device = world.mesh(a=2, b=2), world.device
    shaped = {
        name: torch.empty(SHAPES.get(name, (8, 4)), dtype=F64, device=device) for name in SPECS
    }
    params, grads = (matrix.like(shaped, seed) for seed in range(2))
    rates = {**dict.fromkeys(SPECS, 0.1), "up": torch.tensor([0.1, 0.0, 0.3, 0.2], device=device)}
    optimizer = pm.muon_adamw(rates, max_grad_norm=1.0)
    expected = two_steps(optimizer, params, grads)
    sharded = pm.shard_optimizer(
        optimizer, pm.to_local(params, mesh, SPECS), mesh, SPECS, axis=("a", "b")
    )
    for each in optimizer, sharded:
        for donate in False, True:
            run = pm.shard_map(
                lambda p, g, each=each, donate=donate: two_steps(each, p, g, donate=donate),
                mesh,
                in_specs=SPECS,
                out_specs=SPECS,
            )
            assert_near(run(tree_map(torch.clone, params), grads), expected, 1e-9, 1e-10)

    shards = two_steps(optimizer, *[pm.to_local(x, mesh, SPECS) for x in (params, grads)])
    assert_near(pm.to_whole(shards, mesh, SPECS), expected, 1e-9, 1e-10)


@pytest.mark.transforms
@pytest.mark.parametrize("how", ["grad", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_transform_around_a_mesh(how):
    p, g, spec = randn(4, 6), randn(4, 6), pm.P(None, "a")

    def run(lr, p, g):
        optimizer = pm.muon(lr, coefficients=QUINTIC[:1])
        return optimizer.step(p, g, optimizer.init(p))[0]

    mapped = pm.shard_map(
        run, pm.simulated_mesh(a=2), in_specs=(pm.P(), spec, spec), out_specs=spec
    )
    wrap = matrix.compiled if how == "compile" else lambda f: grad(matrix.scalar(f), (0, 1, 2))
    args = torch.tensor(0.1, dtype=F64), p, g
    assert_near(wrap(mapped)(*args), run(*args) if how == "compile" else wrap(run)(*args), 1e-9)


def test_each_matrix_is_orthogonalised_once(monkeypatch):
    module = import_module("puremoe.pure.optim.muon")
    counts, orthogonalise = [], module.orthogonalise_p

    def counted(x, *args):
        counts.append(len(x))
        return orthogonalise(x, *args)

    monkeypatch.setattr(module, "orthogonalise_p", counted)
    params, mesh = [randn(8, 4, 4), *[randn(4, 8) for _ in range(4)]], pm.simulated_mesh(dp=4)
    sharded = pm.shard_optimizer(pm.muon(0.1), params, mesh, pm.P(), axis="dp")
    step = pm.shard_map(
        lambda p: sharded.step(p, p, sharded.init(p))[0], mesh, in_specs=pm.P(), out_specs=pm.P()
    )
    actual = step(params)
    assert 4 * sum(counts) == 8 + 4
    assert_near(actual, ours(pm.muon(0.1), params, [params])[0])


def test_a_shard_of_unknown_layout_needs_specs():
    def run(p, **options):
        optimizer = pm.muon(0.1)
        return optimizer.step(p.T, p.T.sin(), optimizer.init(p.T), **options)[0].T

    def mapped(**options):
        layout = {"in_specs": pm.P("a"), "out_specs": pm.P("a")}
        return pm.shard_map(lambda p: run(p, **options), pm.simulated_mesh(a=2), **layout)(p)

    p = randn(8, 4)
    with pytest.raises(ValueError, match="which of its dimensions are cut"):
        mapped()
    assert_near(mapped(specs=pm.P(None, "a")), run(p))


def test_a_sweep_of_rates_and_momenta():
    params, history = problem([(2, 4, 3)])
    rates, momenta = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.0, 0.5, 0.9])

    def run(lr, momentum):
        return ours(pm.muon(lr, momentum=momentum), params, history)[0][0]

    looped = torch.stack(
        [run(*pair) for pair in zip(rates.tolist(), momenta.tolist(), strict=True)]
    )
    assert_near(vmap(run)(rates, momenta), looped, atol=1e-5)


def test_the_usual_recipe():
    config = pm.MoEConfig(4, 6, 2, pm.TopK(1), expert_bias=True, shared_hidden=4, shared_gate=True)
    others = "embed", "lm_head.weight", "0.mlp.gate.weight", "0.mlp.gate_proj.weight", "qkv"
    params = {"moe": random_params(config), "gain": randn(4), **{x: randn(4, 4) for x in others}}
    grads = matrix.like(params, 0)
    actual, _ = ours(pm.muon_adamw(0.1), params, [grads])
    halves, muon = (pm.muon(0.1, scale="adamw", parts=n) for n in (2, 1))
    decayed, spared = (pm.adamw(0.1, b2=0.95, weight_decay=x) for x in (0.1, 0.0))
    experts = {"up": halves, "down": muon, "up_bias": spared, "down_bias": spared}
    shared = {"up": halves, "down": muon, "gate": decayed}
    each = {"moe": {"router": {"weight": decayed}, "experts": experts, "shared": shared}}
    each |= {"gain": spared, **dict(zip(others, [decayed] * 3 + [muon] * 2, strict=True))}
    assert_same(actual, tree_map(lambda p, g, x: ours(x, p, [g])[0], params, grads, each))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"params\[1\] has shape \[3\], and Muon takes only matrices"),
        ({"parts": 3}, r"params\[0\] has 4 rows, and parts gives 3"),
        ({"scale": "rms"}, "scale is 'rms'"),
        ({"momentum": 1}, "momentum is 1"),
        ({"coefficients": (3.4, -4.7, 2.0)}, r"\(a, b, c\) for each step"),
        ({"coefficients": "polar"}, "polar_express"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    params = [torch.ones(4, 2), torch.ones(3)]
    with pytest.raises(ValueError, match=message):
        optimizer = pm.muon(0.1, **options)
        optimizer.step(params, matrix.like(params, 0), optimizer.init(params), donate=True)
    assert all((p == 1).all() for p in tree_leaves(params))
