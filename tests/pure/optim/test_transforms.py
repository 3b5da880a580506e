import math

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.kernels import backend as selection
from tests import matrix
from tests.pure.optim.runs import BF16, F32, F64, assert_near, assert_same, ours, problem

pytestmark = pytest.mark.transforms


def clipped(grads, max_norm):
    norm = sum(g.square().sum() for g in grads).sqrt()
    return [g * (max_norm / norm).clamp(max=1) for g in grads]


def operands(device):
    """Parameters; then gradients, with six logits of hyperparameters."""
    params, (grads,) = problem([(2, 3), (2,)], device, 1, F64)
    return params, [*grads, torch.randn(6, dtype=F64).to(device)]


def flat(leaves):
    return torch.cat([x.flatten() for x in leaves])


@matrix.each_transform
@pytest.mark.covers("Optimizer: `adamw`, with its hyperparameters")
def test_adamw_under_transforms(device, transform):
    steps = 1 if "compile" in transform else 2  # Tracing takes seconds for each.

    def f(params, b):
        lr, b1, b2, eps, decay, max_norm = b[2].sigmoid()
        options = {"b1": b1, "b2": b2, "eps": eps, "weight_decay": decay, "max_grad_norm": max_norm}
        optimizer = pm.adamw([lr, pm.constant_schedule(0.3)], decay_mask=[True, False], **options)
        params, state = optimizer.step(params, b[:2], optimizer.init(params))
        return flat(params if steps == 1 else optimizer.step(params, params, state)[0])

    def oracle(params, b):
        lr, b1, b2, eps, decay, max_norm = b[2].sigmoid()
        rates = torch.cat([lr.expand(6), lr.new_full([2], 0.3)])
        decays = torch.cat([decay.expand(6), lr.new_zeros(2)])
        p, g, m, v = flat(params), flat(b[:2]), 0, 0
        for t in range(1, steps + 1):
            (g,) = clipped([g], max_norm)
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            p = p * (1 - rates * decays)
            g = p = p - rates * m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + eps)
        return p

    matrix.check(transform, f, oracle, *operands(device))


# These take the primitives that AdamW does, and compiling them again would be slow.
@pytest.mark.parametrize("transform", [t for t in matrix.TRANSFORMS if "compile" not in t])
@pytest.mark.covers("Optimizer: `adam`, `sgd`, `clip_by_global_norm`")
def test_clipping_sgd_and_adam_under_transforms(device, transform):
    def f(p, b):
        lr, momentum, decay, max_norm, scale, _ = b[1].sigmoid()
        (g,), norm = pm.clip_by_global_norm(b[:1], max_norm)
        sgd = pm.sgd(pm.warmup_schedule(lr, warmup_steps=2), momentum=momentum)
        p, _ = sgd.step(p, g, sgd.init(g)._replace(mu=g * norm), loss_scale=scale)
        adam = pm.adam(lr, eps=0.5, weight_decay=decay)
        return adam.step(p, g, adam.init(p))[0]

    def oracle(p, b):
        lr, momentum, decay, max_norm, scale, _ = b[1].sigmoid()
        (g,) = clipped(b[:1], max_norm)
        p = p - lr / 2 * (momentum * g * b[0].square().sum().sqrt() + g / scale)
        return p - lr * (g + decay * p) / ((g + decay * p).abs() + 0.5)

    (p, _), (g, _, logits) = operands(device)
    matrix.check(transform, f, oracle, p, [g, logits])


def test_each_member_has_its_own_rate(backend):
    one = torch.ones(2, device=backend)
    moved = vmap(lambda lr: ours(pm.adam(lr), one, [one])[0])(torch.tensor([0.1, 0.2, 0.3]))
    assert_near(moved, torch.tensor([[0.9] * 2, [0.8] * 2, [0.7] * 2]))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_is_one_call_with_the_bits_of_a_loop(backend, monkeypatch, dims, dtype):
    def run(params, grads, lr):
        optimizer = pm.adamw(lr, b1=lr, skip_nonfinite=True)
        return ours(optimizer, params, [grads, grads])

    params, (grads,) = problem([(3, 4099), (3, 0), (3,), (3, 5, 7)], backend, 1, dtype)
    grads[2][1] = math.inf  # Only this member skips.
    whole = (params, grads, torch.tensor([0.1, 0.2, 0.3], device=backend))
    args = [x if dim == 0 else matrix.pick(x, 0) for x, dim in zip(whole, dims, strict=True)]
    expected = [
        run(*(x if dim is None else matrix.pick(x, i) for x, dim in zip(args, dims, strict=True)))
        for i in range(3)
    ]

    kernels, tables = selection.load("adam", params[0].device), []
    update = kernels.update
    monkeypatch.setattr(kernels, "update", lambda t, *rest: (tables.append(t), update(t, *rest)))
    assert_same(vmap(run, dims)(*args), matrix.stack(expected))
    assert len(tables) == 2
    if dims[1] is None:  # Shared gradients are read where they lie.
        assert tables[0].rows["inputs"][0, 0] == grads[0].data_ptr()


def test_members_keep_their_own_state(backend):
    optimizer = pm.adamw(pm.cosine_schedule(0.1, total_steps=9))
    params, (grads,) = problem([(2, 5)], backend, 1, BF16)
    state = vmap(optimizer.init)(params)
    state.count[1] = 4
    expected = [optimizer.step(*matrix.pick((params, grads, state), i)) for i in range(2)]
    assert_same(vmap(optimizer.step)(params, grads, state), matrix.stack(expected))


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_the_derivative_at_a_zero_gradient(device, jacobian):
    optimizer, p = pm.adam(0.1), torch.ones(2, device=device)
    slope = jacobian(lambda g: optimizer.step(p, g, optimizer.init(p))[0])
    assert_near(slope(torch.tensor([0.0, 1.0], device=device)).diag(), torch.tensor([-1e7, 0.0]))


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_derivatives_stay_finite_through_zero_and_skipped_steps(device, jacobian, dtype):
    def run(p, history, hyper):
        optimizer = pm.adamw(**hyper, skip_nonfinite=True)
        state = optimizer.init(p)
        for g in history:
            p, state = optimizer.step(p, g, state)
        return p.float().sum()

    numbers = {"lr": 0.1, "b1": 0.9, "b2": 0.99, "eps": 1e-8, "weight_decay": 0.0}
    hyper = {k: torch.tensor(v, device=device) for k, v in numbers.items()}
    hyper["max_grad_norm"] = torch.tensor(1.0, device=device)
    history = torch.tensor([[0, 0], [math.inf, math.nan], [0, 3], [0, 0]], device=device)
    slopes = jacobian(run, (0, 1, 2))(torch.ones(2, device=device, dtype=dtype), history, hyper)
    assert all(x.isfinite().all() for x in tree_leaves(slopes))
    assert (slopes[1][1] == 0).all() and slopes[2]["lr"] < 0 and slopes[2]["weight_decay"] < 0


def test_a_rates_gradient_passes_through_sixteen_bit_parameters(device):
    def loss(lr, dtype):
        optimizer, p = pm.adamw(lr), start.to(dtype)
        state = optimizer.init(p)
        for g in history:
            p, state = optimizer.step(p, g, state)
        return p.float().square().sum()

    start, *history = torch.randn(21, 50, device=device).add(0.5).bfloat16()
    lr = torch.tensor(1e-3, device=device)
    assert_near(grad(loss)(lr, BF16), grad(loss)(lr, F32), 2e-2)


def test_the_differentiated_step_has_the_kernels_values(backend):
    params, history = problem([(37,), (5,)], backend, param=BF16)
    optimizer = pm.adamw(0.1, max_grad_norm=1.0)
    tracked = tree_map(lambda g: g.clone().requires_grad_(), history)
    unfused, fused = (ours(optimizer, params, grads) for grads in (tracked, history))
    assert unfused[0][0].requires_grad
    assert_near(unfused, fused, 1e-5, 1e-6)
