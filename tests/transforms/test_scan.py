import itertools
import math
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.func import grad, vmap

import puremoe as pm
from tests import matrix
from tests.helpers import randn, random_params
from tests.ranks import on

close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)


def unrolled(f, carry, xs, **_):
    ys = []
    for i in range(len(xs)):
        carry, y = f(carry, xs[i])
        ys.append(y)
    return carry, matrix.stack(ys)


def test_values():
    xs, f = torch.arange(4), lambda carry, x: (10 * carry + x["a"], {"before": carry, "no": None})
    carry, ys = pm.scan(f, torch.tensor(9), {"a": xs})
    assert (carry, ys["before"].tolist(), ys["no"]) == (90123, [9, 90, 901, 9012], None)
    carry, ys = pm.scan(f, torch.tensor(9), {"a": xs}, reverse=True)
    assert (carry, ys["before"].tolist()) == (93210, [9321, 932, 93, 9])
    carry, ys = pm.scan(f, torch.tensor(9), {"a": xs[:0]})
    assert (carry, ys["before"].shape) == (9, (0,))
    assert pm.scan(lambda carry, _: (2 * carry, None), 1, length=5) == (32, None)


def test_a_donated_carry_leaves_earlier_outputs_alone():
    sgd, w = pm.sgd(1.0), torch.zeros(())

    def step(run, g):
        run = sgd.step(run[0], g, run[1], donate=True)
        return run, run[0]

    assert pm.scan(step, (w, sgd.init(w)), torch.ones(3))[1].tolist() == [-1, -2, -3]


def training(scan, config, params, batches, numbers, **options):
    """The step closes over all that is differentiated, some of it deep within the optimizer."""
    lr, b1, weights = numbers
    optimizer = pm.adamw(pm.warmup_schedule(lr, warmup_steps=3), b1=b1, eps_root=1e-6)
    axis = options.pop("axis", None)

    def loss(params, x):
        errors = weights @ (pm.moe(params, x, config, axis=axis)[0] - x.cos()).square().T
        return pm.pmean(errors.mean(), axis) if axis else errors.mean()

    def step(run, x):
        value, grads = pm.value_and_grad(loss)(run[0], x)
        return optimizer.step(run[0], grads, run[1]), value

    (params, _), losses = scan(step, (params, optimizer.init(params)), batches, **options)
    return loss(params, batches[0]) + losses.mean()


def problem(steps, device="cpu"):
    torch.manual_seed(0)
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2))
    numbers = [torch.tensor(x, dtype=torch.float64).to(device) for x in (0.02, 0.8, [1, 2, 3, 4])]
    return config, random_params(config, device), randn(steps, 8, 4, device=device), numbers


@pytest.mark.transforms
@pytest.mark.parametrize(("steps", "keep"), [(1, None), (2, None), (9, None), (9, 3)])
def test_a_training_run(steps, keep, device):
    config, *args = problem(steps, device)
    expected = matrix.autograd(partial(training, unrolled, config), *args)
    close(grad(partial(training, pm.scan, config, keep=keep), (0, 1, 2))(*args), expected)


@on(ranks=4)
def test_a_training_run_on_a_mesh(world):
    config, params, batches, numbers = problem(4, world.device)
    expected = grad(partial(training, unrolled, config, params, batches))(numbers)

    def slopes(params, batches, numbers):
        return grad(partial(training, pm.scan, config, params, batches, axis="ep"))(numbers)

    specs = pm.moe_specs(config, "ep"), pm.P(None, "ep"), pm.P()
    mapped = pm.shard_map(slopes, world.mesh(ep=4), in_specs=specs, out_specs=pm.P())
    close(mapped(params, batches, numbers), expected)


@pytest.mark.transforms
def test_closures_that_are_mapped():
    xs, scales = randn(5, 3), randn(4)

    def total(scan, scale, w):
        return scan(lambda c, x: ((w * c + scale * x).sin(), c), xs[0], xs)[0].sum()

    def over_scales(scan, w):
        return vmap(partial(total, scan), (0, None))(scales, w).square().sum()

    close(*[grad(partial(over_scales, scan))(xs[1]) for scan in (pm.scan, unrolled)])


@pytest.mark.parametrize(
    ("steps", "keep", "most", "runs"), [(200, None, 20, 3), (200, 7, 7, 5), (30, 30, 30, 2)]
)
def test_what_a_backward_pass_keeps(steps, keep, most, runs):
    made, alive = [], []

    def step(carry, x):
        made.append(weakref.ref(torch.func.debug_unwrap(carry := carry.sin()).untyped_storage()))
        alive.append(sum(memory() is not None for memory in made))
        return carry, None

    _, slope = pm.value_and_grad(lambda w: pm.scan(step, w, length=steps, keep=keep)[0])(randn())
    assert slope != 0
    assert most - 2 <= max(alive) <= most + runs  # Each pass has one in hand.
    assert len(made) <= runs * steps


@dataclass(frozen=True)
class Holder:
    w: torch.Tensor

    def __call__(self, carry, x):
        return (self.w * carry + x).sin(), carry


def reads_a_global(carry, x):
    return Holder(GLOBAL)(carry, x)  # noqa: F821


def in_a_global(w, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL", w)
    return lambda *args: reads_a_global(*args)


def in_a_module(w, _):
    module = torch.nn.PReLU(3)
    module.weight = w
    return lambda carry, x: Holder(-module(-torch.ones_like(x)[None])[0])(carry, x)


PLACES = {
    "attribute": lambda w, _: Holder(w),
    "method": lambda w, _: Holder(w).__call__,
    "default": lambda w, _: lambda c, x, w=w, *, v=w: Holder((w + v) / 2)(c, x),
    "partial": lambda w, _: partial(lambda c, x, w: Holder(w["w"][0])(c, x), w={"w": [w]}),
    "global": in_a_global,
    "module": in_a_module,
}


@pytest.mark.parametrize("place", PLACES)
def test_where_a_tensor_is_found(place, monkeypatch):
    w, xs = torch.nn.Parameter(randn(3)), randn(6, 3)
    actual = pm.scan(PLACES[place](w, monkeypatch), xs[0], xs)[0].sum()
    expected = unrolled(Holder(w), xs[0], xs)[0].sum()
    close(*[torch.autograd.grad(y, w) for y in (actual, expected)])


def test_variables_that_are_rebound_afterwards():
    def loss(scan, w):
        total = 0
        for power in 1, 2:
            total += scan(lambda c, x: (c.sin() * w**power + x, c), w, torch.ones(5))[0]  # noqa: B023
            w = w + 1
        return total

    close(*[grad(partial(loss, scan))(torch.tensor(0.3).double()) for scan in (pm.scan, unrolled)])


def test_what_would_give_a_wrong_gradient_is_refused():
    w, settings, stored = torch.ones(2, requires_grad=True), {"power": 2}, []

    def run(f):
        return pm.scan(lambda carry, _: (f(carry).sin(), None), w, length=6)[0].sum()

    with pytest.raises(ValueError, match=r"scan: a gradient has reached a tensor that .* stored"):
        (run(lambda c: stored.append(2 * c) or c) + stored[2].sum()).backward()
    with pytest.raises(ValueError, match="scan: the function changes a list"):
        run(lambda c, terms=[w]: terms.append(c) or c)
    with pytest.raises(ValueError, match=r"scan: .* global generator"):
        run(torch.nn.Dropout())
    hidden = weakref.ref(w)
    with pytest.raises(ValueError, match=r"scan: .* closes over"):
        run(lambda c: c * hidden())
    loss, settings["power"] = run(lambda c: c ** settings["power"]), 3
    with pytest.raises(ValueError, match=r"scan: .* second run"):
        loss.backward()


def test_a_step_with_a_state_is_refused_though_its_results_agree():
    w, calls = torch.zeros(2, requires_grad=True), itertools.count(1)
    loss = pm.scan(lambda c, _: (c * next(calls), None), w, length=9)[0].sum()
    with pytest.raises(ValueError, match=r"scan: .* second run"):
        loss.backward()


def test_a_change_to_a_middle_step_is_refused():
    scales = [1.0] * 8
    w = torch.ones(2, requires_grad=True)
    loss = pm.scan(lambda c, i: ((c * scales[i]).sin(), None), w, torch.arange(8))[0].sum()
    scales[3] = 2.0
    with pytest.raises(ValueError, match=r"scan: .* second run"):
        loss.backward()


def test_a_captured_derivative(gpu):
    def slope(scan, w, xs):
        return pm.value_and_grad(lambda w: scan(Holder(w), w, xs)[0].sum())(w)

    captured = pm.cuda_graph(partial(slope, pm.scan))
    for w in gpu.tensor(0.5, 1), gpu.tensor(2, -1):
        xs = torch.randn(6, 2, device=gpu.device)
        torch.testing.assert_close(captured(w, xs), slope(unrolled, w, xs))
    assert gpu.captures == 1


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", [pm.adamw, pm.muon])
@pytest.mark.parametrize("limit", [None, 0.1])
def test_a_derivative_through_an_optimizer_never_waits_for_the_device(make, limit, device):
    """A copy to the host fails from a meta tensor, and in a capture."""

    def slopes(lr, w):
        def loss(lr, w):
            optimizer = make(lr, max_grad_norm=limit)

            def step(run, _):
                return optimizer.step(run[0], run[0].sin(), run[1]), None

            return pm.scan(step, (w, optimizer.init(w)), length=3)[0][0].square().sum()

        return pm.value_and_grad(loss, argnums=(0, 1))(lr, w)[1]

    args = torch.tensor(0.1, dtype=torch.float64), randn(4, 4)
    actual = pm.cuda_graph(slopes)(*[x.to(device) for x in args])
    torch.testing.assert_close(actual, tuple(x.to(device) for x in slopes(*args)))


@pytest.mark.parametrize(
    ("f", "xs", "options", "message"),
    [
        (lambda c, x: (c, x), None, {}, "pass length"),
        (lambda c, x: (c, x), torch.ones(3), {"length": 2}, "length is 2, but xs has 3"),
        (lambda c, x: (c, x), [torch.ones(3), torch.ones(2)], {}, r"xs\[1\] has 2"),
        (lambda c, x: (c, x), torch.ones(1024), {"keep": 9}, "at least 10"),
        (lambda c, x: c, torch.ones(3), {}, r"must return \(carry, y\)"),
        (lambda c, x: (c, math.pi), torch.ones(3), {}, "y is a float"),
        (lambda c, x: (c, [x] * int(x)), torch.arange(3), {}, "one step's y is"),
    ],
)
def test_bad_input(f, xs, options, message):
    with pytest.raises((TypeError, ValueError), match=f"scan: .*{message}"):
        pm.scan(f, torch.ones(2), xs, **options)


@pytest.mark.parametrize("wrap", [pm.cuda_graph, partial(torch.compile, backend="eager")])
def test_a_step_that_is_captured_or_compiled(wrap):
    w, xs = torch.nn.Parameter(randn(3)), randn(6, 3)
    step = wrap(lambda carry, x: ((w * carry + x).sin(), carry))
    losses = [scan(step, xs[0], xs)[0].sum() for scan in (pm.scan, unrolled)]
    close(*[torch.autograd.grad(y, w) for y in losses])
