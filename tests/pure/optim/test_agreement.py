"""The arithmetic, against torch's unfused optimizers and the recordings."""

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import puremoe as pm
from tests.pure.optim.runs import BF16, F16, F32, F64, assert_near, ours, problem, theirs
from tests.recordings import cases

PAIRS = [(F32, F32), (F32, F16), (F32, BF16), (F16, F16), (BF16, BF16), (F16, F32), (BF16, F32)]
PAIRS += [(F64, F64)]
TOLERANCES = {F64: (1e-12, 1e-14), F32: (1e-5, 1e-8), F16: (1e-3, 1e-3), BF16: (4e-3, 4e-3)}

each_pair = pytest.mark.parametrize(("param", "grad"), PAIRS, ids=str)
each_adam = pytest.mark.parametrize(("make", "cls"), [(pm.adam, Adam), (pm.adamw, AdamW)])


@each_pair
@each_adam
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_three_steps(backend, donate, param, grad, make, cls, decay):
    params, history = problem([(64, 65), (7,), ()], backend, param=param, grad=grad)
    actual, _ = ours(make(1e-3, weight_decay=decay), params, history, donate=donate)
    assert [(p.dtype, p.device) for p in actual] == [(p.dtype, p.device) for p in params]
    expected = theirs(cls, params, history, lr=1e-3, weight_decay=decay)
    assert_near(actual, expected, *TOLERANCES[param])


@each_pair
@each_adam
def test_the_update_over_a_hundred_steps(backend, param, grad, make, cls):
    (start,), history = problem([(203,)], backend, 100, param, grad)
    history = [[(g + 0.3) * 10 ** (i % 5 - 3)] for i, (g,) in enumerate(history)]
    (p,), state = ours(make(1e-2, b1=0.8, weight_decay=0.1), [start], history, donate=True)
    (expected,) = theirs(cls, [start], history, lr=1e-2, betas=(0.8, 0.999), weight_decay=0.1)
    start = start.double().cpu()
    update = (p.double() + sum(state.residual)).cpu() - start
    assert (update - (expected - start)).norm() < 3e-5 * (expected - start).norm()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_sixteen_bit_state_rounds_after_every_step(backend, donate, dtype):
    (p,), history = problem([(203,)], backend, 10, dtype)
    history = [[g.sign() + g] for (g,) in history]  # Squares that float16 can hold.
    optimizer = pm.adamw(0.1, state_dtype=dtype)
    (actual,), state = ours(optimizer, [p], history, donate=donate)
    assert state.residual == ()

    p = p.cpu().float()
    oracle = AdamW([p], lr=0.1, foreach=False)
    for (g,) in history:
        p.grad = g.cpu().float()
        oracle.step()
        expected = [p, oracle.state[p]["exp_avg"], oracle.state[p]["exp_avg_sq"]]
        for x in expected:
            x.copy_(x.to(dtype))
    # A near tie may round either way, but most values must be the very same.
    for x, y in zip([actual, *state.mu, *state.nu], expected, strict=True):
        assert x.dtype == dtype and (x.cpu() == y).float().mean() > 0.9
        assert_near(x, y, *[2 * torch.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_sgd(backend, donate, momentum, dtype):
    params, history = problem([(33, 5), (7,)], backend, 5, dtype)
    options = {"lr": 0.01, "momentum": momentum, "weight_decay": 0.1}
    actual, state = ours(pm.sgd(**options), params, history, donate=donate)
    assert state.nu == () and len(state.mu) == (2 if momentum else 0)
    if dtype == BF16:
        actual = [p + r for p, r in zip(actual, state.residual, strict=True)]
    assert_near(actual, theirs(SGD, params, history, **options))


@pytest.mark.parametrize(("param", "state"), [(F32, F64), (F64, F32), (BF16, F64), (F32, BF16)])
def test_any_state_dtype(backend, param, state):
    params, history = problem([(37,)], backend, param=param)
    actual, found = ours(pm.adamw(0.1, state_dtype=state), params, history)
    assert found.mu[0].dtype == found.nu[0].dtype == state
    tolerance = 4e-3 if BF16 in (param, state) else 1e-6
    assert_near(actual, theirs(AdamW, params, history, lr=0.1), tolerance, tolerance)


@pytest.mark.parametrize("spread", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", [0, 1])
def test_dtypes_and_devices_mix_in_one_tree(device, donate, spread, first):
    devices = ["cpu", "cuda"] if spread else [device] * 2
    parts = [
        problem([(5 + i,)], devices[(first + i) % 2], 3, *pair) for i, pair in enumerate(PAIRS * 2)
    ]
    params = [p for (p,), _ in parts]
    history = [[grads[step][0] for _, grads in parts] for step in range(3)]
    optimizer = pm.adamw(0.1, eps=0.1, max_grad_norm=1.0)
    actual, _ = ours(optimizer, params, history, donate=donate)
    expected = theirs(AdamW, params, history, lr=0.1, eps=0.1, max_norm=1.0)
    for p, x, y in zip(params, actual, expected, strict=True):
        assert (x.dtype, x.device) == (p.dtype, p.device)
        assert_near(x, y, TOLERANCES[p.dtype][0], max(TOLERANCES[p.dtype][1], 1e-7))


@cases("adam")
def test_recordings(backend, donate, case):
    p = case.array("p0").to(backend)
    optimizer = (pm.adamw if case.option("adamw") else pm.adam)(
        case.option("lr"),
        b1=case.option("beta1"),
        b2=case.option("beta2"),
        eps=case.option("eps"),
        weight_decay=case.option("weight_decay"),
        bias_correction=case.option("bias_correction"),
        state_dtype=p.dtype,
    )
    scale = case.option("div_scale") if case.option("div_scale") > 0 else None
    state, seen = optimizer.init(p), []
    for g in case.array("grads").to(backend):
        p, state = optimizer.step(p, g, state, donate=donate, loss_scale=scale)
        seen.append(torch.stack([p, state.mu, state.nu]))
    for name, values in zip("pmv", torch.stack(seen, 1), strict=True):
        case.check(name, values)
    case.finish()


def test_bfloat16_keeps_small_updates_and_decay(device):
    one = torch.ones(3, dtype=BF16, device=device)
    moved, _ = ours(pm.adam(1e-4), one, [one] * 1000, donate=True)
    decayed, _ = ours(pm.adamw(1e-3, weight_decay=0.1), one, [0 * one] * 1000, donate=True)
    assert_near(moved, torch.full([3], 0.900), 0, 2e-3)
    assert_near(decayed, torch.full([3], 0.905), 0, 2e-3)


def test_float16_moments_do_not_underflow(backend):
    p = torch.full([3], 0.5, dtype=F16, device=backend)
    actual, _ = ours(pm.adam(1e-3), p, [torch.full_like(p, 1e-3), torch.zeros_like(p)])
    assert_near(actual, torch.full([3], 0.4983), 0, 2e-4)
