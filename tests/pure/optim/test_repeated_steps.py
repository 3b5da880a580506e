"""Nothing about an earlier donated step changes the result or the checks of a later one."""

import gc
import pickle
import random
import weakref

import pytest
import torch

import puremoe as pm
from tests.pure.optim.runs import BF16, F32, assert_same, clone, problem


def optimizers(knob):
    """Each depends on `knob`, a tensor that changes in place, or on something else that varies."""
    return {
        "constant": pm.adamw(0.1),
        "sgd": pm.sgd(0.1),
        "rate": pm.adamw(knob),
        "decay": pm.adamw(0.1, weight_decay=knob),
        "b1": pm.adam(0.1, b1=knob),
        "b2": pm.adam(0.1, b2=knob),
        "eps": pm.adam(0.1, eps=knob),
        "schedule": pm.adam(lambda count: 0.1 / (1 + int(count))),
        "mask": pm.adamw(0.1, decay_mask=lambda params: bool(knob > 0.5)),
        "clip": pm.adam(0.1, max_grad_norm=0.5),
        "skip": pm.adam(0.1, skip_nonfinite=True),
    }


@pytest.mark.parametrize("name", optimizers(torch.zeros(())))
def test_any_sequence_of_steps_equals_the_pure_ones(backend, name):
    draw, knob = random.Random(name), torch.zeros(())
    optimizer = optimizers(knob)[name]
    extras = [{}] * 4 + [{"loss_scale": 4.0}, {"grad_norm": torch.tensor(3.0)}]
    for _ in range(10):
        shapes = [(draw.choice([0, 1, 7, 2048, 70_001]),) for _ in range(draw.choice([2, 2, 3]))]
        params, history = problem(shapes, backend, 4, draw.choice([F32, F32, BF16]))
        params[0] = params[0].to(draw.choice([params[0].dtype, F32]))
        state = optimizer.init(params)
        for grads in history:
            knob.fill_(draw.random())
            extra = draw.choice(extras)
            expected = optimizer.step(params, grads, state, **extra)
            before, old = clone((params, state)), (params, state)
            params, state = clone(old)  # New addresses at every step.
            optimizer.step(params, grads, state, donate=True, **extra)
            assert_same((params, state, old), (*expected, before))


@pytest.fixture
def warm(backend):
    """An optimizer that has taken two steps, and the arguments of its next."""
    optimizer, (params, (grads,)) = pm.adamw(0.1), problem([(3, 2), (5,)], backend, 1)
    state = optimizer.init(params)
    for _ in range(2):
        optimizer.step(params, grads, state, donate=True)
    return optimizer, params, grads, state


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, g, s: g[1].resize_(4), r"grads\[1\] has shape \[4\]"),
        (lambda p, g, s: setattr(s.nu[1], "data", s.nu[1].half()), r"nu\[1\] has dtype"),
        (lambda p, g, s: s.mu[1].set_(p[1]), "share memory"),
        (lambda p, g, s: g.pop(), r"grads has nothing for params\[1\]"),
    ],
)
def test_a_later_step_is_checked_like_the_first(warm, spoil, message):
    optimizer, params, grads, state = warm
    spoil(params, grads, state)
    before = clone((params, state))
    with pytest.raises(ValueError, match=message):
        optimizer.step(params, grads, state, donate=True)
    assert_same((params, state), before)


def test_a_pending_backward_notices_a_later_step(warm):
    optimizer, params, grads, state = warm
    losses = [x.requires_grad_().square().sum() for x in (params[1], state.mu[0], state.nu[1])]
    optimizer.step(params, grads, state, donate=True)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_no_leaf_is_kept_alive(warm):
    _, params, grads, state = warm
    trees = params, grads, state.mu, state.nu
    references = [weakref.ref(tree.pop()) for tree in trees]
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_used_optimizer_can_be_pickled(warm):
    optimizer, *args = warm
    assert_same(pickle.loads(pickle.dumps(optimizer)).step(*args), optimizer.step(*args))


def test_a_change_of_backend_is_noticed(warm, monkeypatch):
    optimizer, *args = warm
    monkeypatch.setenv("PUREMOE_BACKEND", "abacus")
    with pytest.raises(ValueError, match="PUREMOE_BACKEND names 'abacus'"):
        optimizer.step(*args, donate=True)
