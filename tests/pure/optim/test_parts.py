"""What may differ within a tree or over time: optimizers, hyperparameters, and the average."""

import math

import pytest
import torch
from torch.func import grad, vmap
from torch.optim import SGD, Adam, AdamW
from torch.utils._pytree import tree_leaves

import puremoe as pm
from tests.helpers import randn, random_params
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
from tests.ranks import on

SHAPES = [(4, 3, 5), (4, 3), (7,), (4,)]
SIGN = pm.UpdateRule(lambda p: p.new_zeros(()), lambda g, n, p, count: (g.sign(), n + 1), True)


def test_each_part_steps_as_it_would_alone(backend, donate):
    params, history = problem(SHAPES, backend)
    each = [pm.muon(0.1), pm.adamw(0.2, state_dtype=BF16), pm.optimizer(SIGN, 0.3), None]
    inner = pm.partition({"x": each[1], "y": each[2]}, lambda params: [*"xxyy"])
    whole = pm.partition({0: each[0], 1: inner, None: None}, [0, 1, 1, None])
    actual, state = ours(whole, params, history, donate=donate)
    for i, optimizer in enumerate(each[:3]):
        p, alone = ours(optimizer, params[i], [grads[i] for grads in history])
        assert_same((actual[i], state.mu[i], state.nu[i]), (p, alone.mu, alone.nu))
    assert_same(actual[3], params[3])
    assert state.mu[3] == state.nu[3] == () and state.count == 3


@pytest.mark.parametrize("whose", ["its own", "the parts'"])
def test_clipping_is_by_the_norm_of_all_that_is_trained(whose, backend, donate):
    params, history = problem(SHAPES, backend)
    own, parts = ({"max_grad_norm": 1.0}, {})[:: 1 if whose == "its own" else -1]
    optimizers = {"a": pm.sgd(0.1, **parts), "b": pm.sgd(0.2, momentum=0.5, **parts), "c": None}
    actual, _ = ours(pm.partition(optimizers, [*"abbc"], **own), params, history, donate=donate)
    each = [{"lr": 0.1}, *[{"lr": 0.2, "momentum": 0.5}] * 2]
    assert_near(
        actual[:3], theirs(SGD, params[:3], [g[:3] for g in history], max_norm=1, each=each)
    )


def test_all_parts_skip_together(backend, donate):
    params, (good, bad) = problem(SHAPES, backend, 2)
    bad[0][0, 0, 0], good[3][0] = math.nan, math.inf
    optimizers = {"a": pm.muon(0.1), "b": pm.adam(0.1, skip_nonfinite=True), "c": None}
    whole = pm.partition(optimizers, [*"abbc"])
    skipped, state = ours(whole, params, [bad, good], donate=donate)
    assert_same((skipped, state), ours(whole, params, [good]))
    assert state.count == 1


def test_a_frozen_part_may_hold_integers(donate):
    params = {"base": torch.arange(3), "w": torch.ones(3)}
    optimizer = pm.partition({"w": pm.sgd(1.0), "base": None}, {name: name for name in params})
    _, grads = pm.value_and_grad(lambda p: (p["base"] * p["w"]).sum())(params)
    actual, state = ours(optimizer, params, [grads], donate=donate)
    assert_same(actual, {"base": torch.arange(3), "w": torch.tensor([1.0, 0.0, -1.0])})
    assert len(tree_leaves(state)) == 2


def test_a_partitions_state_is_saved_and_moved(tmp_path):
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2))
    params, x, order = random_params(config), randn(9, 4), torch.tensor([2, 0, 3, 1])
    optimizer = pm.muon_adamw(0.1)

    def step(params, state):
        return optimizer.step(params, grad(lambda p: pm.moe(p, x, config)[0].sum())(params), state)

    def moved(run):
        return tuple(pm.move_experts(part, order, config) for part in run)

    run = step(params, optimizer.init(params))
    pm.save(tmp_path, run)
    loaded = pm.load(tmp_path, like=(params, optimizer.init(params)))
    assert_near(tree_leaves(step(*moved(loaded))), tree_leaves(moved(step(*run))))


@pytest.mark.parametrize(
    ("optimizers", "labels", "message"),
    [
        ({"a": pm.sgd(1.0)}, ["a", "b"], r"params\[1\] has the label 'b'"),
        ({"a": pm.sgd(1.0)}, ["a"], r"labels has nothing for params\[1\]"),
        ({"a": pm.Optimizer(len, len)}, "a", "not one of ours"),
        ([pm.sgd(1.0)], 0, "must be a dict"),
    ],
)
def test_a_bad_partition(optimizers, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pm.partition(optimizers, labels).init([torch.ones(1)] * 2)


def test_every_hyperparameter_may_be_a_tree(backend, donate):
    params, history = problem(SHAPES, backend)
    columns = {"b1": [0.9, 0.5, 0.9, 0.9], "b2": [0.9, 0.9, 0.9, 0.6], "eps": [0.1, 0.1, 0.1, 0.3]}
    columns |= {"weight_decay": [0.0, 0.2, 0.0, 0.1], "lr": [0.1, 0.2, 0.3, 0.1]}
    actual, _ = ours(pm.adamw(**columns), params, history, donate=donate)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    each = [{"betas": (row.pop("b1"), row.pop("b2")), **row} for row in rows]
    assert_near(actual, theirs(AdamW, params, history, each=each))


def test_every_hyperparameter_may_be_a_schedule(backend, donate):
    (p,), history = problem([(9,)], backend, param=F64)
    ends = {"b1": 0.9, "b2": 0.8, "eps": 0.1, "weight_decay": 0.3, "max_grad_norm": 2.0, "lr": 0.1}
    schedules = {name: pm.warmup_schedule(x, warmup_steps=3) for name, x in ends.items()}
    actual, _ = ours(pm.adam(**schedules), [p], history, donate=donate)
    optimizer = Adam([p := p.clone()])
    for step, (g,) in enumerate(history, 1):
        b1, b2, eps, decay, limit, lr = (x * step / 3 for x in ends.values())
        optimizer.param_groups[0] |= {
            "betas": (b1, b2),
            "eps": eps,
            "weight_decay": decay,
            "lr": lr,
        }
        p.grad = g * min(1, limit / g.norm())
        optimizer.step()
    assert_near(actual, [p], 1e-12, 1e-12)


@pytest.mark.parametrize(
    "make", [pm.adamw, pm.sgd, lambda lr, **options: pm.optimizer(SIGN, lr, **options)]
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_rate_and_a_decay_for_each_expert(make, dtype, backend, donate):
    params, history = problem(SHAPES, backend, param=dtype)
    rates, decays = torch.tensor([[0.1, 0.0, 0.3, 0.2], [0.0, 0.5, 0.1, 0.2]], device=backend)
    options = {"weight_decay": [decays, 0.1, 0.1, decays], "max_grad_norm": 1.0}
    optimizer = make([rates, lambda count: rates, 0.4, 0.4], skip_nonfinite=True, **options)
    actual, _ = ours(optimizer, params, history, donate=donate)

    def apart(leaves):
        return [*leaves[0], *leaves[1], leaves[2], *leaves[3]]

    options["weight_decay"] = apart([decays, [0.1] * 4, 0.1, decays])
    alone = make(apart([rates, rates, 0.4, [0.4] * 4]), **options)
    expected, _ = ours(alone, apart(params), map(apart, history))
    assert_near(apart(actual), expected, 1e-5 if dtype == F32 else 0)


@pytest.mark.transforms
def test_rates_for_each_expert_are_mapped_and_differentiated(backend):
    p, g, rates = (randn(*shape, device=backend) for shape in ((4, 3), (4, 3), (2, 4)))

    def stepped(rate):
        return ours(pm.sgd(rate), p, [g])[0]

    assert_near(vmap(stepped)(rates), p - rates[..., None] * g)
    assert_near(grad(lambda rate: stepped(rate).sum())(rates[0]), -g.sum(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": torch.ones(3)}, r"lr has 3 values for params of shape \[2, 3\]"),
        ({"lr": torch.ones(2, 3)}, "one for each expert"),
        ({"b1": torch.ones(2) / 2}, "b1 has shape"),
        ({"b2": lambda count: 1.0}, "for b2, the schedule's result is 1.0"),
        ({"weight_decay": lambda p: 0.1 * (p.ndim > 1)}, "weight_decay is a function of the param"),
        ({"eps": [0.1, -1]}, r"eps\[1\] is -1"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(pm.adamw(**{"lr": 0.1, **options}), torch.ones(2, 3), [torch.ones(2, 3)])


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_eps_root(dtype, backend, donate):
    (p,), history = problem([(300,)], backend, param=dtype)
    optimizer = pm.adam(0.1, eps=0.01, eps_root=0.5, state_dtype=dtype)
    actual, _ = ours(optimizer, [p], history, donate=donate)
    p, m, v = p.double(), 0, 0
    for t, (g,) in enumerate(history, 1):
        m, v = 0.9 * m + 0.1 * g.double(), 0.999 * v + 0.001 * g.double() ** 2
        p = p - 0.1 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t) + 0.5).sqrt() + 0.01)
    assert_near(actual, [p], *[3 * torch.finfo(dtype).eps] * 2)


def test_eps_root_bounds_the_slope_at_a_zero_gradient(backend):
    def stepped(g):
        return ours(pm.adam(0.1, eps=0.0, eps_root=1e-4), g.new_zeros(()), [g])[0]

    assert_near(grad(stepped)(torch.zeros((), device=backend)), torch.tensor(-10.0))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_an_average_does_not_stall(dtype, device):
    params = {"w": torch.tensor([2.0, -math.inf], dtype=dtype, device=device), "n": torch.tensor(7)}
    average = {"w": params["w"] / 2, "n": torch.tensor(0)}
    before = clone(average), average
    for _ in range(200):
        average = pm.ema(average, params, 0.999)
    assert_near(average, {"w": torch.tensor([2 - 0.999**200, -math.inf]), "n": torch.tensor(7)})
    assert average["w"].dtype == F32
    assert_same(*before)


def test_a_tree_of_decays_and_bad_averages():
    zeros, ones = [torch.zeros(2)] * 2, [torch.ones(2)] * 2
    assert_near(pm.ema(zeros, ones, [0.0, torch.tensor(0.75)]), [ones[0], ones[0] / 4])
    with pytest.raises(ValueError, match=r"average\[1\] has shape \[1\]"):
        pm.ema([zeros[0], torch.zeros(1)], ones, 0.5)
    with pytest.raises(ValueError, match=r"average has nothing for params\[1\]"):
        pm.ema(zeros[:1], ones, 0.5)
    with pytest.raises(ValueError, match="decay is over 1"):
        pm.ema(zeros, ones, 99)


@on("gloo")
def test_an_average_of_shards_is_known_for_one(world):
    whole, mesh = torch.arange(8.0), world.mesh(dp=4)
    shards = pm.to_local(whole, mesh, pm.P("dp"))
    assert_near(pm.global_norm(pm.ema(torch.zeros(2), shards, 0.5)), whole.norm() / 2)


@on("simulated", "gloo")
def test_a_sharded_partition_with_a_packed_base(world):
    mesh, specs = world.mesh(dp=4), pm.P()
    params = {"base": torch.arange(8), "w": torch.ones(4, 2), "b": torch.ones(4)}
    grads = {**params, "w": torch.arange(8.0).view(4, 2)}
    parts = {"base": None, "w": pm.muon(0.1), "b": pm.adam(0.1)}
    whole = pm.partition(parts, {name: name for name in params}, max_grad_norm=1.0)
    sharded = pm.shard_optimizer(whole, params, mesh, specs, axis="dp")
    step = pm.shard_map(
        lambda *args: sharded.step(*args, sharded.init(args[0])),
        mesh,
        in_specs=specs,
        out_specs=(specs, sharded.state_specs),
    )
    assert_near(tree_leaves(step(params, grads)), tree_leaves(ours(whole, params, [grads])), 1e-4)


@pytest.mark.transforms
def test_the_usual_recipe_compiles():
    params = random_params(pm.MoEConfig(4, 3, 2, pm.TopK(1)))
    optimizer = pm.muon_adamw({"experts": torch.tensor([0.1, 0.2]), "router": 0.1})
    step = torch.compile(optimizer.step, fullgraph=True, backend="eager")
    actual = step(clone(params), params, optimizer.init(params), donate=True)
    assert_near(tree_leaves(actual), tree_leaves(ours(optimizer, params, [params])))
