"""Each test runs on a GPU, and on the CPU with a stand-in for the graph."""

import cProfile
import itertools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.func import grad, vmap
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.kernels import ambient, graphs
from puremoe.transforms import replay


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Recorder:
    """Counts captures and replays. On the CPU it also imitates them: a capture changes no input,
    and a replay reads and writes the same memory each time."""

    def __init__(self, device):
        self.device, self.record = device, graphs.capture if device.type == "cuda" else self.imitate
        self.captures = self.replays = 0
        self.is_capturing = False

    def capture(self, device, f, inputs):
        run, outputs = self.record(device, f, inputs)
        self.captures += 1

        def counted():
            self.replays += 1
            run()

        return counted, outputs

    def imitate(self, device, f, inputs):
        def record(inputs):
            self.is_capturing = True
            try:
                return f(inputs)
            finally:
                self.is_capturing = False

        def run():
            for output, value in zip(outputs, record(inputs), strict=True):
                output.data.copy_(value)

        outputs = [torch.full_like(y, 99) for y in record([x.clone() for x in inputs])]
        return run, outputs

    def tensor(self, *values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)


@pytest.fixture
def gpu(device, monkeypatch):
    recorder = Recorder(device)
    monkeypatch.setattr(graphs, "capture", recorder.capture)
    if device.type == "cpu":
        monkeypatch.setattr(
            graphs, "can_capture", lambda d: d == device and not recorder.is_capturing
        )
        monkeypatch.setattr(graphs, "warm_up", lambda _, f: f())
        monkeypatch.setattr(ambient, "generator_states", lambda _: [])
    return recorder


def test_on_the_cpu_it_calls_the_function():
    x = torch.ones(2)
    assert pm.cuda_graph(lambda x, *, n: (x.sum().item(), n), donate=(0,))(x, n=1) == (2, 1)


def test_one_graph_for_each_set_of_shapes_and_constants(gpu):
    f = pm.cuda_graph(lambda x, *, power: {"y": x["a"] ** power, "power": power})
    calls = [((1, 2), 2), ((3, 4), 2), ((5,), 2), ((6, 7), 3), ((8, 9), 2)]
    results = [f({"a": gpu.tensor(*values)}, power=power) for values, power in calls]
    same(results, [{"y": gpu.tensor(*values) ** power, "power": power} for values, power in calls])
    assert (gpu.captures, gpu.replays) == (3, 5)


def test_each_order_of_keys_has_its_own_graph(gpu):
    f = pm.cuda_graph(lambda xs, **more: torch.cat([*xs[0].values(), *more.values()]))
    a, b = gpu.tensor(1), gpu.tensor(2)
    for _ in range(2):
        assert f([{"a": a, "b": b}], a=a, b=b).tolist() == [1, 2, 1, 2]
        assert f([{"b": b, "a": a}], a=a, b=b).tolist() == [2, 1, 1, 2]
        assert f([{"a": a, "b": b}], b=b, a=a).tolist() == [1, 2, 2, 1]
    assert gpu.captures == 3


def test_autocast_has_its_own_graph(gpu):
    f, x = pm.cuda_graph(lambda x: x @ x), gpu.tensor(1)[None]
    with torch.autocast(gpu.device.type, torch.bfloat16):
        assert f(x).dtype == torch.bfloat16
    assert f(x).dtype == torch.float32


@pytest.mark.parametrize("update", [torch.add, torch.Tensor.add_])
def test_donated_arguments_are_updated_in_place(gpu, update):
    def step(state, x):
        loss, old = (state["w"] * x).sum(), state["w"].clone()
        return loss, {"scale": state["scale"] * 2, "w": update(state["w"], x)}, old

    f = pm.cuda_graph(step, donate=(0,))
    state = first = {"scale": gpu.tensor(1)[0], "w": gpu.tensor(0, 0)}
    history = []
    for i in range(3):
        loss, state, old = f(state, gpu.tensor(1, i))
        history.append((loss.item(), old))
        assert all(state[name] is first[name] for name in first)
    same(state, {"scale": gpu.tensor(8)[0], "w": gpu.tensor(3, 3)})
    same(history, [(0.0, gpu.tensor(0, 0)), (1.0, gpu.tensor(1, 0)), (4.0, gpu.tensor(2, 1))])


def test_results_that_alias_donated_arguments(gpu):
    f = pm.cuda_graph(lambda a, b: (b[:], a + b, a[:1]), donate=(0, 1))
    a, b = gpu.tensor(0, 0), gpu.tensor(1, 1)
    seen = []
    for _ in range(5):
        a, b, old = f(a, b)
        seen.append(old)
    assert (torch.cat(seen).tolist(), a[0], b[0]) == ([0, 1, 1, 2, 3], 5, 8)


def test_two_runs_share_a_graph_and_not_their_state(gpu):
    f = pm.cuda_graph(lambda a, b, x: (2 * a + x, 3 * b), donate=(0, 1))
    one = gpu.tensor(1)
    a, b = f(gpu.tensor(1), gpu.tensor(1), one)
    c, d = f(gpu.tensor(10), gpu.tensor(10), a)
    assert (a, b, c, d) == (3, 3, 23, 30)
    b, a = f(b, a, one)  # Each where the other was recorded.
    assert (a, b, c, d, gpu.captures) == (9, 7, 23, 30, 1)


def test_donation_invalidates_a_pending_backward_pass(gpu):
    w, x = gpu.tensor(2), gpu.tensor(1).requires_grad_()
    f = pm.cuda_graph(lambda w: w + 1, donate=0)
    pending = (f(w) * x).sum()
    f(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_large_results_are_lent_and_never_overwritten(gpu, monkeypatch):
    monkeypatch.setattr(replay, "LEND_BYTES", 8)
    f = pm.cuda_graph(lambda x: [x + 0.5] * 2)
    keep = (torch.rand(60) < 0.1).tolist()
    kept, lent = {}, 0
    lend = graphs.lend

    def counted(x):
        nonlocal lent
        lent += 1
        return lend(x)

    monkeypatch.setattr(graphs, "lend", counted)
    for i in range(60):
        view = f(gpu.tensor(i, i))[i % 2][1:]
        assert view == i + 0.5
        kept = {j: y for j, y in kept.items() if j > i - 4} | ({i: view} if keep[i] else {})
        del view
        assert all(y == j + 0.5 for j, y in kept.items())
    assert lent > 10
    assert gpu.captures == 1


@pytest.mark.transforms
def test_under_a_transform_it_calls_the_function(gpu):
    f, x = pm.cuda_graph(lambda x: x.sin().sum(), donate=0), gpu.tensor(1, 2)
    same(vmap(grad(f))(x), x.cos())
    with torch.autograd.forward_ad.dual_level():
        dual = f(torch.autograd.forward_ad.make_dual(x, x))
        same(torch.autograd.forward_ad.unpack_dual(dual).tangent, (x.cos() * x).sum())
    with pytest.warns(RuntimeWarning, match="an argument has requires_grad"):
        same(torch.autograd.grad(f(x.requires_grad_()), x)[0], x.cos())
    assert gpu.captures == 0


@pytest.mark.transforms
def test_transforms_inside(gpu):
    def loss(w, x):
        return pm.remat(lambda w, x: (w * x).sin())(w, x).mean()

    def f(w, x):
        mesh = pm.simulated_mesh(dp=2)
        total = pm.shard_map(
            lambda x: pm.psum(x, "dp"), mesh, in_specs=pm.P("dp"), out_specs=pm.P()
        )
        return (
            pm.accumulate(pm.value_and_grad(loss), microbatches=3, in_dims=(None, 0))(w, x),
            pm.clipped_grad_sum(loss, w, x, max_norm=0.5),
            torch.func.jvp(vmap(grad(loss), (None, 0)), (w, x), (w, x)),
            total(x),
        )

    graphed = pm.cuda_graph(f)
    for i in range(2):
        arguments = gpu.tensor(1, i), gpu.tensor(*range(i, i + 8)).view(4, 2)
        same(graphed(*arguments), f(*arguments))
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_bad_input(gpu):
    x, tracked = gpu.tensor(1, 2), gpu.tensor(1, 2).requires_grad_()
    for f, donate, args, message in (
        (torch.Tensor.neg_, (), (x,), r"writes to args\[0\]; donate it"),
        (torch.add, (0, 1), (x, x), r"args\[0\] and args\[1\] share memory"),
        (torch.neg, (1,), (x,), "donate has 1, but there are 1 positional"),
        (torch.add, (), (x, torch.ones((), device="meta")), r"args\[1\] is on meta"),
        (lambda x: x.to("meta"), (), (x,), "result is on meta"),
        (lambda x: x * tracked, (), (x,), "result has requires_grad"),
        (lambda x: SimpleNamespace(y=-x), (), (x,), "result is a SimpleNamespace, which holds"),
        (torch.add, (), (x, {1}), r"args\[1\] is a set, which cannot be hashed"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"cuda_graph: .*{message}"):
            pm.cuda_graph(f, donate=donate)(*args)
    assert x.tolist() == [1, 2]


@torch.inference_mode()
def test_a_write_is_noticed_in_inference_mode(gpu):
    cache = gpu.tensor(1, 2)
    with pytest.raises(ValueError, match=r"writes to args\[0\]; donate it"):
        pm.cuda_graph(torch.Tensor.neg_)(cache)
    pm.cuda_graph(torch.Tensor.neg_, donate=0)(cache)
    assert cache.tolist() == [-1, -2]


def test_warns_of_a_graph_for_every_call(gpu):
    f = pm.cuda_graph(torch.add)
    with pytest.warns(RuntimeWarning, match="it has made 16 graphs"):
        assert [f(gpu.tensor(1), i) for i in range(17)] == list(range(1, 18))


@pytest.mark.parametrize("donate_inside", [True, False])
def test_training_gives_the_eager_bits_in_flat_memory(gpu, donate_inside):
    on_gpu = gpu.device.type == "cuda"
    steps = 1000 if on_gpu and donate_inside else 8
    config = pm.MoEConfig(64, 64, 4, pm.TopK(2))
    adam = pm.adamw(1e-3, max_grad_norm=1.0)

    def loss(params, x):
        y, routing = pm.moe(params, x, config)
        return (y - x).square().mean() + 0.01 * pm.balance_loss(routing)

    def step(params, state, x):
        value, grads = pm.value_and_grad(loss)(params, x)
        return value, *adam.step(params, grads, state, donate=donate_inside)

    def train(step):
        params = tree_map(torch.clone, first)
        state, memory = adam.init(params), []
        for i in range(steps):
            value, params, state = step(params, state, batches[i % 16])
            if on_gpu and i > 1 and i % 100 in (2, 7):
                memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        return (value, params, state), memory

    first = pm.init_moe(pm.key(0), config, dtype=torch.bfloat16, device=gpu.device)
    batches = torch.randn(16, 32, 64).to(gpu.device, torch.bfloat16)
    actual, memory = train(pm.cuda_graph(step, donate=(0, 1)))
    same(actual, train(step)[0])
    assert (actual[2].count, gpu.captures, gpu.replays) == (steps, 1, steps)
    assert not any(map(torch.equal, tree_leaves(actual[1]), tree_leaves(first)))
    assert all(now[0] <= memory[0][0] and now[1] <= memory[0][1] for now in memory)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.nonzero, torch.Tensor.cpu])
def test_a_host_synchronisation_is_named_and_spoils_nothing(wait):
    def step(w):
        wait(w.add_(1))
        return w

    w = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="cuda_graph: the function synchronises with the host"):
        pm.cuda_graph(step, donate=0)(w)
    assert w.item() == 1
    assert torch.rand(1, device="cuda") < 1
    assert pm.cuda_graph(torch.neg)(w).item() == -1


SCALE = 1.0


def scaled_by_a_global(x):
    return x * SCALE


class Settings:
    __slots__ = ("slot",)
    shared = 1.0

    def __call__(self, x):
        return x * self.slot * self.shared

    @property
    def twice(self):
        return 2 * self.slot


def changes(device):
    """Pairs of a function, and something to do that changes its result."""
    scale, bias = 1.0, torch.ones(1, device=device)
    box, table, row = SimpleNamespace(inner=SimpleNamespace(s=1.0)), {"s": 1.0}, [1.0]
    settings, array, flags, host = Settings(), np.ones(1), set(), torch.ones(())
    settings.slot, local, variable = 1.0, threading.local(), ContextVar("s", default=1.0)
    local.s, net = 1.0, torch.nn.Sequential(torch.nn.LeakyReLU(0.5), torch.nn.Dropout(1.0)).eval()
    linear = torch.nn.Linear(1, 1, device=device).requires_grad_(False)

    def rebind():
        nonlocal scale, bias
        scale, bias = 2.0, bias + 1

    def read(holder):
        return holder.s

    def inner():
        return box.inner

    def set_inner():
        box.inner.s = 2.0

    def sgd(x):
        optimizer = pm.sgd(host)
        return optimizer.step(x.clone(), x, optimizer.init(x), donate=True)[0]

    cached, weak = cache(inner), weakref.ref(local)
    adam = pm.adam(lambda count: table["s"])
    return {
        "variable": (lambda x: x * scale, rebind),
        "tensor": (lambda x: x + bias, rebind),
        "under transforms": (vmap(grad(lambda x: pm.remat(lambda x: x * x * scale)(x))), rebind),
        "compiled": (torch.compile(lambda x: x * scale, backend="eager", fullgraph=True), rebind),
        "inner graph": (pm.cuda_graph(lambda x: x * scale), rebind),
        "global": (lambda x: scaled_by_a_global(x), lambda: globals().update(SCALE=SCALE + 1)),
        "attribute": (lambda x: x * box.inner.s, set_inner),
        "passed on": (lambda x: x * read(box.inner), set_inner),
        "returned": (lambda x: x * inner().s, set_inner),
        "computed name": (lambda x: x * getattr(box.inner, "S".lower()), set_inner),
        "new attribute": (lambda x: x * getattr(box, "s", 1), lambda: setattr(box, "s", 2)),
        "cached": (lambda x: x * cached().s, set_inner),
        "weak": (lambda x: x * weak().s, lambda: setattr(local, "s", 2.0)),
        "partial": (partial(lambda b, x: x * b.inner.s, box), set_inner),
        "default": (lambda x, b=box: x * b.inner.s, set_inner),
        "slot": (settings, lambda: setattr(settings, "slot", 2.0)),
        "property": (lambda x: x * settings.twice, lambda: setattr(settings, "slot", 2.0)),
        "class": (settings, lambda: setattr(Settings, "shared", Settings.shared + 1)),
        "dict": (lambda x: x * table["s"], lambda: table.update(s=2.0)),
        "new key": (lambda x: x * table.get("t", 1), lambda: table.update(t=2.0)),
        "schedule": (lambda x: adam.step(x, x, adam.init(x))[0], lambda: table.update(s=2.0)),
        "list": (lambda x: x * row[-1], lambda: row.append(2.0)),
        "set": (lambda x: x * (1 + ("a" in flags)), lambda: flags.add("a")),
        "array": (lambda x: x * float(array[0]), lambda: array.fill(2)),
        "thread's own": (lambda x: x * local.s, lambda: setattr(local, "s", 2.0)),
        "context variable": (lambda x: x * variable.get(), lambda: variable.set(2.0)),
        "submodule": (net, lambda: setattr(net[0], "negative_slope", 0.25)),
        "mode": (net, net.train),
        "data": (linear, lambda: setattr(linear.bias, "data", linear.bias + 1)),
        "CPU tensor": (lambda x: x * host, lambda: host.fill_(2)),
        "CPU tensor through NumPy": (lambda x: x * host.item(), lambda: host.numpy().fill(2)),
        "CPU rate": (sgd, lambda: host.fill_(2)),
    }


@pytest.mark.parametrize("kind", changes("cpu"))
def test_what_has_changed_is_never_replayed(gpu, kind):
    if gpu.device.type == "cpu" and kind.startswith("CPU"):
        pytest.skip("the stand-in reads these where they lie")
    (f, change), x = changes(gpu.device)[kind], gpu.tensor(-3)
    graphed = pm.cuda_graph(f)
    before = [graphed(x) for _ in range(3)][-1]
    assert gpu.captures == 1
    change()
    after = [graphed(x) for _ in range(3)][-1]
    assert gpu.captures == 2 and after != before
    same(after, f(x))


def test_a_flag_has_its_own_graph(gpu, matmul):
    f, x = pm.cuda_graph(lambda x: x @ x), torch.randn(256, 256, device=gpu.device)
    for precision in "ieee", "tf32", "ieee":
        matmul.fp32_precision = precision
        same(f(x), x @ x)
    assert gpu.captures == 2


def test_what_the_function_does_not_read_may_change(gpu):
    class Trainer:
        def __init__(self):
            self.adam, self.rate, self.params = pm.adam(0.1), 0.5, gpu.tensor(1)
            self.state, self.step, self.losses = self.adam.init(self.params), 0, []

        def update(self, params, state):
            return self.adam.step(params, params * self.rate, state, donate=True)

    run, other = Trainer(), gpu.tensor(1, 2)
    graphed = pm.cuda_graph(lambda *args: run.update(*args), donate=(0, 1))
    for i in range(4):
        run.params, run.state = graphed(run.params, run.state)
        run.rate = float("0.5")  # Another object, of the same value.
        run.losses.append(i)
        run.adam.step([other], [other.clone()], run.adam.init([other]), donate=True)
    assert gpu.captures == 1


def test_a_function_that_does_other_work_each_time_is_refused(gpu):
    numbers, bias = itertools.count(), gpu.tensor(0)

    def rebinds(x):
        nonlocal bias
        bias = bias + 1
        return x + bias

    for f in rebinds, lambda x: x * next(numbers), lambda x: x * random.random():
        with pytest.raises(ValueError, match="does other work each time"):
            pm.cuda_graph(f)(gpu.tensor(1))


def test_rehearsals_leave_no_trace_in_what_is_closed_over(gpu):
    total, norm = gpu.tensor(0), torch.nn.BatchNorm1d(1, device=gpu.device, affine=False)
    f = pm.cuda_graph(lambda x: norm(x[:, None]) + total.add_(1))
    f(gpu.tensor(9, 11))
    calls = 1 if gpu.device.type == "cuda" else 2  # The stand-in's capture really runs.
    assert (total, norm.num_batches_tracked) == (calls, calls)
    assert abs(norm.running_mean - 10 * (1 - 0.9**calls)) < 1e-5

    sgd, w = pm.sgd(0.1), gpu.tensor(1)
    state = sgd.init(w)
    with pytest.raises(ValueError, match="overwrites a tensor that it closes over"):
        pm.cuda_graph(lambda x: sgd.step(w, w * x, state, donate=True)[1].count)(gpu.tensor(1))


def test_the_warning_names_what_keeps_changing(gpu):
    f = pm.cuda_graph(lambda x: x * rate)
    with pytest.warns(RuntimeWarning, match="what changes, such as rate"):
        for rate in range(17):
            assert f(gpu.tensor(1)) == rate


def test_a_profiler_outlasts_a_capture(gpu):
    with cProfile.Profile() as profile:
        pm.cuda_graph(torch.neg)(gpu.tensor(1))
        scaled_by_a_global(1)
    assert scaled_by_a_global.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.gpu
def test_another_thread_may_copy_during_a_capture():
    def step(x):
        assert pool.submit(lambda: torch.ones(3).to("cuda").sum().item()).result() == 3
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        assert pm.cuda_graph(step)(torch.ones(1, device="cuda")) == 2
