"""Ways in which a step could give a wrong number and no error."""

import copy
import itertools
import random

import optree
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import grad, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.kernels.overlap import find_overlap, may_overlap_itself
from puremoe.kernels.reference import adam as reference
from tests.matrix import compiled
from tests.pure.optim.runs import BF16, F16, F32, F64, assert_near, assert_same, clone, ours

FROZEN = {"a": False, "b": True, "c": True}


def loss(params, x):
    return ((params["a"] + params["b"] * params["c"]) * x).square().mean()


GRADIENT = pm.value_and_grad(loss, frozen=FROZEN)


def averaged_over_ranks(params, x):
    def mean(params, x):
        return pm.pmean(GRADIENT(params, x)[1], "dp")

    specs = {"in_specs": (pm.P(), pm.P("dp")), "out_specs": pm.P()}
    return pm.shard_map(mean, pm.simulated_mesh(dp=2), **specs)(params, x)


ROUTES = {
    "direct": lambda p, x: GRADIENT(p, x)[1],
    "accumulate": lambda p, x: pm.accumulate(GRADIENT, microbatches=2, in_dims=(None, 0))(p, x)[1],
    "clipped": lambda p, x: pm.clip_by_global_norm(GRADIENT(p, x)[1], 1e9)[0],
    "vmap": lambda p, x: tree_map(lambda g: g.mean(0), vmap(GRADIENT, (None, 0))(p, x)[1]),
    "by hand": lambda p, x: {
        k: (2 * g + g.clone()).float() / 3 for k, g in GRADIENT(p, x)[1].items()
    },
    "optree": lambda p, x: optree.tree_map(
        lambda g: torch.stack([g, g]).mean(0), GRADIENT(p, x)[1]
    ),
    "copied": lambda p, x: copy.deepcopy(GRADIENT(p, x)[1]),
    "compiled": lambda p, x: compiled(GRADIENT)(p, x)[1],
    "mesh": averaged_over_ranks,
}


def three_leaves(device="cpu"):
    shapes = {"a": (3,), "b": (3,), "c": ()}
    return {name: torch.ones(shape, device=device) for name, shape in shapes.items()}


@pytest.mark.transforms
@pytest.mark.parametrize("route", ROUTES)
def test_frozen_leaves_and_their_state_stay_as_they_are(route, device, donate):
    adam, x = pm.adamw(0.1, max_grad_norm=1.0), torch.randn(4, 3, device=device)
    params = three_leaves(device)
    params, state = adam.step(params, grad(loss)(params, x), adam.init(params))  # Momentum.
    before, grads = clone((params, state)), ROUTES[route](params, x)
    zeros = {name: torch.zeros_like(params[name]) + g for name, g in grads.items()}
    assert not zeros["b"].any() and type(zeros["b"]) is torch.Tensor
    decayed = adam.step(params, zeros, state)[0]
    params, state = adam.step(params, grads, state, donate=donate)
    assert_same(params["a"], decayed["a"])
    for name in "bc":
        assert (decayed[name] != before[0][name]).all()
        old = before[0][name], before[1].mu[name], before[1].nu[name]
        assert_same((params[name], state.mu[name], state.nu[name]), old)


@pytest.mark.transforms
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_frozen_leaves_stay_within_a_transformed_step(wrap, mapped, donate):
    def step(lr):
        params, adam = three_leaves(), pm.adamw(lr)
        grads = {name: g / 2 for name, g in GRADIENT(params, torch.ones(3))[1].items()}
        return adam.step(params, grads, adam.init(params), donate=donate)[0]

    params = wrap(vmap(step) if mapped else step)(torch.full([2] * mapped, 0.1))
    assert (params["a"] < 0.95).all() and (params["b"] == 1).all()
    slope = wrap(grad(lambda lr: step(lr)["b"].sum() + lr))(torch.tensor(0.1))
    assert slope == 1


def test_frozen_leaves_stay_in_a_sharded_optimizer():
    params, mesh = tree_map(lambda x: x.new_ones(4), three_leaves()), pm.simulated_mesh(dp=2)
    adam = pm.shard_optimizer(pm.adamw(0.1), params, mesh, pm.P(), axis="dp", sum_over="dp")

    def step(params, x):
        return adam.step(params, GRADIENT(params, x)[1], adam.init(params))[0]

    specs = {"in_specs": (pm.P(), pm.P("dp")), "out_specs": pm.P()}
    params = pm.shard_map(step, mesh, **specs)(params, torch.randn(2, 4))
    assert (params["a"] < 0.95).all() and (params["b"] == 1).all()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("make", [pm.sgd, pm.adam])
def test_a_residual_does_not_outlive_its_parameter(backend, donate, make, dtype):
    p = torch.ones(70, dtype=dtype, device=backend)
    p, state = ours(make(1e-4), p, [p])
    assert (p == 1).all() and state.residual.all()
    p[::2] = 0
    p, state = make(0.0).step(p, torch.zeros_like(p), state, donate=donate)
    assert not p[::2].any() and not state.residual[::2].any()
    assert_near(state.residual[1::2], torch.full([35], -1e-4), 1e-3)


@pytest.mark.parametrize(
    ("dtype", "state"), [(F32, None), (F64, None), (BF16, None), (BF16, BF16), (F16, F16)], ids=str
)
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("make", [pm.adam, pm.adamw, pm.sgd])
def test_an_infinite_parameter_stays_so(backend, make, decay, dtype, state):
    p = torch.tensor([-torch.inf, torch.inf, 0] * 23, dtype=dtype, device=backend)
    actual, found = ours(make(0.1, weight_decay=decay, state_dtype=state), p, [0 * p.sign()] * 2)
    assert_same(actual, p)
    assert all(x.isfinite().all() for x in tree_leaves(found))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("pattern", ["steady", "once", "noisy"])
def test_float16_state_never_steps_far_beyond_float32s(backend, pattern, dtype):
    sizes = torch.logspace(-7, 1, 70, device=backend)
    factors = {
        "steady": [1] * 300,
        "once": [1] + [0] * 299,
        "noisy": (1 + torch.randn(300)).tolist(),
    }
    history = [(sizes * factor).to(dtype) for factor in factors[pattern]]
    start = torch.zeros(70, dtype=dtype, device=backend)
    narrow, wide = (ours(pm.adam(1e-3, state_dtype=x), start, history)[0] for x in (F16, F32))
    assert (narrow.abs() <= 1.3 * wide.abs() + 0.005).all()
    assert_near(narrow[sizes > 0.01], wide[sizes > 0.01], 0.3)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_donated_views_may_interleave_and_not_overlap(wrap):
    sgd = pm.sgd(1.0)
    base = torch.zeros(3, 4)
    for params, is_sound in ([base[:, :3], base[:, 1:]], False), ([base[:, :2], base[:, 2:]], True):
        step = wrap(lambda *args: sgd.step(*args, donate=True))
        args = params, [torch.ones(p.shape) for p in params], sgd.init(params)
        if is_sound:
            step(*args)
        else:
            with pytest.raises(Exception, match="share memory"):
                step(*args)
        assert (base == -int(is_sound)).all()
    windows = torch.zeros(5).unfold(0, 3, 1)
    with pytest.raises(Exception, match="entries that share memory"):
        step(windows, torch.ones(3, 3), sgd.init(windows))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_checks_overlap_at_every_call(backend):
    sgd, base = pm.sgd(1.0), torch.zeros(6)
    step = torch.compile(lambda *a: sgd.step(*a, donate=True), backend=backend, fullgraph=True)
    params, grads = [torch.zeros(4), torch.zeros(4)], [torch.ones(4), torch.ones(4)]
    assert step(params, grads, sgd.init(params))[0][1][0] == -1
    with pytest.raises(Exception, match="share memory"):
        step([base[:4], base[2:]], grads, sgd.init(params))
    assert not base.any()


def test_overlap_agrees_with_listing_the_entries():
    base, draw = torch.arange(200), random.Random(0).randrange

    def view():
        shape = [draw(1, 5) for _ in range(draw(4))]
        return base.as_strided(shape, [draw(12) for _ in shape], draw(60))

    found = 0
    for _ in range(500):
        views = view(), view(), view()
        entries = [set(x.flatten().tolist()) for x in views]
        pairs = [(i, j) for i, j in itertools.combinations(range(3), 2) if entries[i] & entries[j]]
        assert find_overlap(views, []) in (pairs or [None])
        assert find_overlap(views[:1], views[1:]) in ([x for x in pairs if 0 in x] or [None])
        assert may_overlap_itself(views[0]) or len(entries[0]) == views[0].numel()
        found += bool(pairs)
    assert 100 < found < 400


def by_rank(params):
    return tree_map(lambda p: 1e-3 if p.ndim > 1 else 1e-4, params)


@pytest.mark.parametrize(
    ("lr", "params"),
    [
        (by_rank, {"w": torch.ones(2, 2), "b": torch.ones(2)}),
        (by_rank, torch.ones(2, 2)),
        ({"layer": by_rank, "b": 0.1}, {"layer": [torch.ones(2, 2)], "b": torch.ones(2)}),
        (lambda params: tree_map(lambda p: 1 / p.sum(), params), [torch.ones(2)]),
    ],
)
def test_a_function_of_the_parameters_is_not_taken_for_a_schedule(lr, params):
    with pytest.raises(TypeError, match="is a function of the parameters"):
        pm.adamw(lr).init(params)


@pytest.mark.parametrize("params", [torch.ones(2), [torch.ones(2)]])
@pytest.mark.parametrize(
    "schedule",
    [lambda t: 0.5, lambda t: 0.5 if t < 3 else 0.1, lambda t: 0.5**t / 2, lambda t: t * 2 + 0.5],
)
def test_schedules_still_are_schedules(schedule, params):
    assert tree_leaves(ours(pm.sgd(schedule), params, [params])[0])[0].tolist() == [0.5, 0.5]


def test_a_tree_of_rates_has_none_where_the_parameters_do(donate):
    params, sgd = {"w": torch.ones(1), "b": None}, pm.sgd({"w": 0.5, "b": None})
    grads = {"w": torch.ones(1), "b": None}
    assert sgd.step(params, grads, sgd.init(params), donate=donate)[0] == {"w": 0.5, "b": None}
    params = grads = {"w": torch.ones(1), "b": torch.ones(1)}
    with pytest.raises(ValueError, match=r'lr has nothing for params\["b"\]'):
        sgd.step(params, grads, sgd.init(params))


class Apple(TorchDispatchMode):
    """Refuses float64 on the device, as Metal does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, out)) if isinstance(x, torch.Tensor)]
        if op.namespace == "aten" and any(x.dtype == F64 for x in tensors):
            assert all(x.device.type == "cpu" for x in tensors if x.dtype == F64), op
            assert op is torch.ops.aten._to_copy.default or all(x.is_cpu for x in tensors), op
        if op.overloadpacket is torch.ops.puremoe.optimizer_update:
            with self:
                list(
                    reference.with_moments(
                        args[:5], reference.Scalars(*args[5:9]), reference.Options(*args[9:])
                    )
                )
        if op.overloadpacket is torch.ops.puremoe.sum_squares:
            with self:
                reference.summed_squares(*args)
        return out


def test_apples_gpus_are_never_asked_for_float64():
    with FakeTensorMode(allow_non_fake_inputs=True), Apple():
        p, one = torch.empty(3, device="mps"), torch.empty((), device="mps")
        cosine = pm.cosine_schedule(one, total_steps=9, warmup_steps=2)
        for lr in 0.1, one, cosine, pm.constant_schedule(0.1):
            adam = pm.adamw(lr, max_grad_norm=1.0)
            for options in {}, {"loss_scale": one}, {"grad_norm": one}:
                results = adam.step(p, p, adam.init(p), **options)
                assert all(x.device == p.device for x in tree_leaves(results))
        results = pm.global_norm(p), pm.clip_by_global_norm(p, one)
        assert all(x.device == p.device for x in tree_leaves(results))


def test_a_sum_with_another_tensor_is_not_frozen_however_it_is_passed():
    g, other = GRADIENT(three_leaves(), torch.ones(3))[1]["b"], torch.ones(3)
    sums = (
        torch.add(g, other=other),
        torch.add(input=other, other=g),
        torch.stack(tensors=[g, other]),
    )
    assert [type(x) for x in sums] == [torch.Tensor] * 3
    assert type(torch.stack(tensors=[g, g])) is type(g)
