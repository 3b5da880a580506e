"""`cuda_graph` notices what has changed, and its rehearsals disturb nothing."""

import cProfile
import ctypes
import decimal
import itertools
import math
import random
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import datetime
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from markupsafe import _speedups
from safetensors import safe_open
from safetensors.torch import save_file
from torch.func import grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import puremoe as pm
from tests.transforms.test_capture import same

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


def test_a_function_that_reads_a_file_or_the_clock_is_refused(gpu, tmp_path):
    (path := tmp_path / "rate").write_text("2")
    clocks = lambda x: x * (time.time() > 0), lambda x: x * datetime.now().year
    for f in lambda x: x * int(path.read_text()), *clocks:
        with pytest.raises(ValueError, match=r"opens a file|reads the clock"):
            pm.cuda_graph(f)(gpu.tensor(1))


def a_c_function():
    return ctypes.CFUNCTYPE(ctypes.c_double)(lambda: 2.0)


def test_state_in_compiled_code_is_refused(gpu, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "file")
    file, scale = safe_open(tmp_path / "file", "pt"), a_c_function()
    held, name = SimpleNamespace(inner=[scale]), next(x for x in dir(_speedups) if "escape" in x)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return x * self.scale()

    (model := torch.nn.Sequential(Layer()))[0].scale = scale
    escape = getattr(_speedups, name)
    cases = {
        "scale": lambda x: x * scale(),
        "held.inner[0]": lambda x: x * held.inner[0](),
        ".scale": lambda x: model(x),
        "file": lambda x: x * len(file.keys()),
        "escape": pm.remat(lambda x: x * len(escape("<"))),
    }
    for where, f in cases.items():
        with pytest.raises(ValueError, match=f"{re.escape(where)}, which is compiled code"):
            pm.cuda_graph(f)(gpu.tensor(1))


def test_compiled_code_that_is_known_or_declared_pure_is_replayed(gpu):
    scale, unused = a_c_function(), SimpleNamespace(hidden=a_c_function(), shown=1)
    stream, exact, pattern = torch.Generator(), decimal.Decimal(2), re.compile("a")

    @torch.library.custom_op("tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * scale()

    def f(x):
        one = math.cos(0) * float(np.exp(0)) * len(pattern.findall("a")) * unused.shown
        one *= (stream.initial_seed() > 0) * torch.finfo(x.dtype).bits / 32
        one *= int(np.random.default_rng(0).integers(1, 2))
        with torch.autograd.profiler.record_function("f"), sdpa_kernel(SDPBackend.MATH):
            return scaled(torch.relu(x)) * one * float(exact)

    graphed = pm.cuda_graph(f)
    assert [graphed(gpu.tensor(n)) for n in (1, 2)] == [4, 8] and gpu.captures == 1


def test_a_c_value_is_watched(gpu):
    shared, pair = ctypes.c_double(1), (ctypes.c_int * 2)(1, 1)
    f = pm.cuda_graph(lambda x: x * shared.value * pair[1])
    f(gpu.tensor(1))
    shared.value = 2
    assert f(gpu.tensor(1)) == 2 and gpu.captures == 2
    pair[1] = 3
    assert f(gpu.tensor(1)) == 6 and gpu.captures == 3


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
