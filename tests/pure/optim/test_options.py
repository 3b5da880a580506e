"""Hyperparameters, schedules, clipping and loss scaling."""

import math

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import puremoe as pm
from tests.pure.optim.runs import (
    BF16,
    F16,
    F32,
    F64,
    assert_near,
    assert_same,
    clone,
    ours,
    problem,
    theirs,
)

SHAPES = [(40, 3), (7,), (5,)]


@pytest.mark.parametrize("on_host", [False, True])
def test_every_hyperparameter_may_be_a_tensor(backend, donate, on_host):
    params, history = problem(SHAPES, backend)
    numbers = {"lr": 0.1, "b1": 0.5, "b2": 0.8, "eps": 0.1, "weight_decay": 0.3, "max_grad_norm": 2}
    tensors = {k: torch.tensor(v, device="cpu" if on_host else backend) for k, v in numbers.items()}
    options = {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3, "max_norm": 2}
    for hyper in numbers, tensors:
        actual, _ = ours(pm.adamw(**hyper), params, history, donate=donate)
        assert_near(actual, theirs(AdamW, params, history, **options))


def test_betas_of_zero(backend):
    params, history = problem(SHAPES, backend)
    actual, _ = ours(pm.adam(0.1, b1=0, b2=0), params, history)
    assert_near(actual, theirs(Adam, params, history, lr=0.1, betas=(0.0, 0.0)))


def test_without_bias_correction(backend):
    p = torch.zeros(3, device=backend)
    actual, _ = ours(pm.adam(1.0, b1=0.5, b2=0.99, bias_correction=False), p, [p + 2])
    assert_near(actual, torch.full([3], -0.5 * 2 / math.sqrt(0.01 * 4)))


@pytest.mark.parametrize(("make", "cls"), [(pm.adam, Adam), (pm.adamw, AdamW), (pm.sgd, SGD)])
@pytest.mark.parametrize("mask", [[True, False], lambda p: [True, [x.ndim > 1 for x in p[1]]]])
def test_rates_and_decay_for_each_leaf(backend, donate, make, cls, mask):
    params, history = problem(SHAPES, backend)
    params[1], history = params[1].double(), [[a, b.double(), c] for a, b, c in history]
    rates = [0.1, [torch.tensor(0.2, dtype=F64, device=backend), pm.constant_schedule(0.3)]]
    nested = [[first, rest] for first, *rest in [params, *history]]
    optimizer = make(rates, weight_decay=0.5, decay_mask=mask)
    (first, rest), _ = ours(optimizer, nested[0], nested[1:], donate=donate)
    each = [{"lr": lr, "weight_decay": 0.5 * (lr == 0.1)} for lr in (0.1, 0.2, 0.3)]
    assert_near([first, *rest], theirs(cls, params, history, each=each))


def test_a_rate_stands_for_all_leaves_below_it():
    params = {"a": [torch.zeros(()), torch.zeros(())], "b": torch.zeros(()), "c": None}
    grads = {"a": [torch.ones(())] * 2, "b": torch.ones(()), "c": None}
    optimizer = pm.sgd({"a": 1, "b": 2, "c": 3})
    new, _ = optimizer.step(params, grads, optimizer.init(params))
    assert new == {"a": [-1, -1], "b": -2, "c": None}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (pm.constant_schedule(2.0), [2, 2, 2]),
        (pm.warmup_schedule(3.0, warmup_steps=3), [1, 2, 3, 3]),
        (pm.warmup_schedule(3.0, warmup_steps=0), [3, 3]),
        (pm.cosine_schedule(5.0, total_steps=3, final=1.0), [5, 4, 2, 1, 1]),
        (pm.cosine_schedule(4.0, total_steps=5, warmup_steps=2), [2, 4, 4, 3, 1, 0, 0]),
        (pm.cosine_schedule(4.0, total_steps=2, warmup_steps=2), [2, 4, 4, 0]),
        (lambda count: 0.5**count, [1, 0.5, 0.25]),
    ],
)
def test_schedules(device, donate, schedule, rates):
    optimizer, p = pm.sgd(schedule), torch.zeros((), device=device)
    state = optimizer.init(p)
    for i in range(len(rates)):
        p, state = optimizer.step(p, torch.ones_like(p), state, donate=donate)
        assert p.item() == pytest.approx(-sum(rates[: i + 1]))
    assert state.count.device == p.device and state.count == len(rates)


@pytest.mark.parametrize("max_norm", [0.5, 1e3, math.inf])
def test_unscaling_then_clipping(backend, donate, max_norm):
    params, history = problem([*SHAPES, (70_001,)], backend, grad=F16)
    scaled = [[g * 64 for g in grads] for grads in history]
    optimizer = pm.adam(0.1, eps=0.1, weight_decay=0.1, max_grad_norm=max_norm)
    actual, state = ours(optimizer, params, scaled, donate=donate, loss_scale=torch.tensor(64.0))
    options = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1, "max_norm": max_norm}
    assert_near(actual, theirs(Adam, params, history, **options))
    assert_near(state.grad_norm, torch.cat([g.flatten() for g in history[-1]]).double().norm())


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("by_scale", [False, True])
def test_a_nonfinite_step_leaves_no_trace(backend, donate, bad, by_scale):
    params, history = problem(SHAPES, backend, param=BF16)
    params[0] = params[0].float()
    overflowed = clone(history[0])
    overflowed[-1][-1] = bad
    schedule = pm.warmup_schedule(0.1, warmup_steps=5)
    optimizer = pm.adamw(schedule, max_grad_norm=1.0, skip_nonfinite=not by_scale)
    options = {"donate": donate, "loss_scale": 2.0 if by_scale else None}
    interrupted = [history[0], overflowed, *history[1:]]
    assert_same(
        ours(optimizer, params, interrupted, **options), ours(optimizer, params, history, **options)
    )
    assert not ours(optimizer, params, [overflowed], **options)[1].grad_norm.isfinite()


def test_huge_finite_gradients_are_clipped_not_skipped(backend):
    p = torch.zeros(4, device=backend)
    actual, state = ours(pm.sgd(1.0, max_grad_norm=2.0, skip_nonfinite=True), p, [p + 1e30])
    assert_near((actual, state.grad_norm), (-torch.ones(4), torch.tensor(2e30)))


def test_a_shard_steps_by_the_norm_it_is_given(backend, donate):
    params, (grads,) = problem(SHAPES, backend, 1)
    optimizer = pm.adamw(0.1, eps=0.1, max_grad_norm=1.0)
    options = {"donate": donate, "loss_scale": 4.0}
    whole, _ = ours(optimizer, params, [grads], **options)
    norm = pm.global_norm(grads)
    part, _ = ours(optimizer, params[1:], [grads[1:]], grad_norm=norm, **options)
    assert_near(part, whole[1:])
    skipped, _ = ours(optimizer, params[1:], [grads[1:]], grad_norm=norm * math.inf, **options)
    assert_same(skipped, params[1:])


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_clip_by_global_norm(backend, dtype):
    grads, _ = problem([(300, 301), (7,), (0,), ()], backend, 0, dtype)
    grads = [1e4 * grads[0].T, grads[1][1:], *grads[2:]]
    before = clone(grads)
    norm = torch.cat([g.flatten() for g in grads]).double().norm()
    clipped, found = pm.clip_by_global_norm(grads, 3.0)
    assert found.dtype == torch.promote_types(dtype, F32) and clipped[0].dtype == dtype
    assert_near(found, norm, 1e-7)
    assert_near(clipped, [g.double() * 3 / norm for g in grads], 2 * torch.finfo(dtype).eps)
    assert_same(pm.clip_by_global_norm(grads, 2 * norm)[0], before)
    assert_same(grads, before)


def test_the_norm_of_nothing():
    assert pm.clip_by_global_norm({}, 1.0) == ({}, 0)
    assert_same(pm.clip_by_global_norm(torch.zeros(2), 0.0), (torch.zeros(2), torch.zeros(())))


def test_the_loss_scale_moves_as_torchs_does(device):
    oracle = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)
    scale, p = pm.init_loss_scale(8.0, device=device), torch.zeros(2, requires_grad=True)
    plain, optimizer = SGD([p], lr=0.1), pm.sgd(0.1)
    q = torch.zeros(2, device=device)
    state = optimizer.init(q)
    for g in torch.randn(40).masked_fill(torch.rand(40) < 0.25, math.inf):
        plain.zero_grad()
        oracle.scale((p * g).sum()).backward()
        oracle.step(plain)
        oracle.update()
        q, state = optimizer.step(q, (g * scale.value).expand(2), state, loss_scale=scale.value)
        scale = pm.update_loss_scale(scale, state.grad_norm, interval=3)
        assert scale.value == oracle.get_scale()
    assert_near(q, p)


@pytest.mark.parametrize(("value", "norm"), [(2.0**127, 1.0), (2.0**-126, math.nan)])
def test_the_loss_scale_stays_usable(value, norm):
    scale = pm.update_loss_scale(pm.init_loss_scale(value), torch.tensor(norm), interval=1)
    assert scale.value == value
