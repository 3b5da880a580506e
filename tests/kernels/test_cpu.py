"""The C++ library: its builds, its threads, and life without it."""

import ctypes
import os
import random
import subprocess
import sys
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import puremoe as pm
from puremoe.kernels import backend
from puremoe.kernels.cpu import adam, library, survey
from puremoe.kernels.cpu.columns import _native as native_columns
from puremoe.kernels.multi_tensor import tabulate
from puremoe.pure import internals, tree
from puremoe.pure.frozen import Frozen
from tests.pure.optim.runs import BF16, F16, F32, F64, assert_near, assert_same, ours, problem

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(params=[False, True], ids=["fast_divider", "slow_divider"])
def divider(request, build, monkeypatch):
    flag = ctypes.c_bool.in_dll(library.load(library.best()), "puremoe_divider_is_slow")
    monkeypatch.setattr(flag, "value", request.param)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("narrow", [False, True])
def test_builds_and_thread_counts_give_the_same_bits(monkeypatch, dtype, narrow):
    params, history = problem([(2**19 + 37,), (45,)], steps=1, param=dtype)
    optimizer = pm.adamw(0.1, state_dtype=dtype if narrow else None, max_grad_norm=500.0)
    expected = ours(optimizer, params, history * 2, donate=True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for i, name in enumerate(library.runnable()):
        if i:  # The first run was on torch's threads.
            monkeypatch.setattr(library, "openmp", lambda: 0)
        monkeypatch.setattr(library, "best", lambda name=name: name)
        assert_same(ours(optimizer, params, history * 2, donate=True), expected)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_chunk_is_updated_once_however_the_threads_share_them(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(library, "openmp", lambda: 0)
    monkeypatch.setattr(adam, "_CHUNK", 64)
    grads = [torch.arange(float(size)) for size in (2**20 + 5, 0, 3, 1000)]
    params, optimizer = [2 * g for g in grads], pm.sgd(1.0)
    optimizer.step(params, grads, optimizer.init(params), donate=True)
    assert_same(params, grads)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_conversions_are_torchs(build, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = every.float()
    ties = wide[:-1] / 2 + wide[1:] / 2
    hard = [wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1])]
    hard.append(torch.tensor([65519.9, 65520.0, 1e5, 3.4e38, 1e-30]))
    hard.append(torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(F32))  # NaNs that carry.
    for values, target in (every, F32), (torch.cat(hard), dtype):
        # After its first step, SGD's momentum is the gradient in the state's dtype.
        optimizer = pm.sgd(0.0, momentum=0.5, state_dtype=target)
        _, state = ours(optimizer, torch.zeros(len(values)), [values])
        torch.testing.assert_close(state.mu, values.to(target), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("optimizer", [pm.adam, pm.adamw])
@pytest.mark.parametrize("loss_scale", [None, 3.0, 2.0**50])  # The last makes tiny second moments.
def test_16_bit_stages_give_the_bits_of_the_general_loop(divider, optimizer, loss_scale, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    generator = torch.Generator().manual_seed(0)
    shuffled = [every[torch.randperm(len(every), generator=generator)] for _ in range(4)]
    # A whole vector takes its roots another way for the sake of one odd value, so most have none.
    tame = [x.abs().nan_to_num(0, 0) for x in shuffled]
    tame[1][::3] = tame[3][::3] = tame[3][::5] = 0
    columns = [torch.cat(pair)[1:] for pair in zip(shuffled, tame, strict=True)]
    step = optimizer(0.1, weight_decay=0.01, state_dtype=dtype).step

    def bits(leaf_size):
        p, g, mu, nu = (x.split(leaf_size) for x in columns)
        state = pm.OptimizerState(torch.tensor(2), mu, nu, (), torch.zeros(()))
        p, state = step(p, g, state, loss_scale=loss_scale, grad_norm=torch.ones(()))
        results = torch.cat([*p, *state.mu, *state.nu])
        return results.masked_fill(results.isnan(), torch.nan).view(torch.int16)

    general = bits(31)  # Less than a cache line.
    assert torch.equal(bits(2**17), general)
    assert torch.equal(bits(200), general)  # Fewer lines than lie between the stages.


@pytest.mark.parametrize("sign", [1, -1])
def test_a_moment_is_rounded_once(build, sign):
    # Halfway between two floats, but for an addend that a double would lose.
    b1, mu, g = 0.75, sign * (1 + 2.0**-23), torch.tensor([2.0**-80, -(2.0**-80)])
    state = pm.OptimizerState(torch.tensor(1), torch.full((2,), mu), g * 0, (), torch.zeros(()))
    _, state = pm.adam(0.1, b1=b1).step(torch.zeros(2), g, state)
    assert state.mu.tolist() == [b1 * mu + 2.0**-25, b1 * mu - 2.0**-25]


def test_a_nan_rate_is_not_rounded_to_a_number(build):
    rate, p = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(F32), torch.ones(512, dtype=BF16)
    assert ours(pm.adam(rate, state_dtype=BF16), p, [p])[0].isnan().all()


def test_the_survey_finds_what_python_does():
    columns = [[torch.randn(n, 3).to(d) for n, d in [(2, F32), (1, BF16), (4, F32)]] for _ in "gpm"]
    columns[1] = [torch.nn.Parameter(p) for p in columns[1]]
    data, kinds = survey.survey([*columns, [], [(), (), ()]], internals.c_interface())
    assert survey.alike(kinds) == [[0, 2], [1]]
    assert data == tabulate(columns, columns[1:]).data


@pytest.mark.parametrize("seed", range(4))
def test_the_survey_finds_any_overlap_among_scattered_leaves(seed):
    chance, memory = random.Random(seed), torch.empty(1 << 24, dtype=BF16)
    starts = chance.sample(range(0, len(memory) - 8, 5), 600)

    def is_accepted(starts):
        views = [memory[start : start + 5] for start in starts]
        columns = [views[:200], views[200:400], views[400:], [], []]
        return survey.survey(columns, internals.c_interface()) is not None

    assert is_accepted(starts)
    for _ in range(20):
        i, j = chance.sample(range(600), 2)
        moved = [*starts[:i], starts[j] + chance.randrange(1, 5), *starts[i + 1 :]]
        pairs = [(k, x) for k, x in enumerate(moved) if k != i and abs(x - moved[i]) < 5]
        assert is_accepted(moved) == all(max(i, k) < 200 for k, _ in pairs)


def test_the_survey_declines_in_silence_what_has_no_plain_memory(capfd):
    x = torch.ones(2, 2)
    for odd in x.to_sparse(), x.to("meta"), x.T, x[:1], x.view(4):
        assert survey.survey([[odd], [x.clone()], [], [], []], internals.c_interface()) is None
    assert "aoti" not in capfd.readouterr().err


def test_plain_trees_are_listed_as_optree_lists_them():
    def grown(chance, depth):
        kind = chance.choice(["leaf", "none"] if depth == 4 else ["leaf", dict, list, tuple])
        if isinstance(kind, str):
            return None if kind == "none" else torch.zeros(())
        keys = chance.sample(chance.choice([range(9), "abcdefg"]), chance.randrange(5))
        children = {key: grown(chance, depth + 1) for key in keys}
        return children if kind is dict else kind(children.values())

    for seed in range(50):
        first, stranger = (grown(random.Random(seed + i), 0) for i in (0, 1))
        leaves, structure = tree.flatten(first)
        other = tree.unflatten(structure, [(i, {}) for i in range(len(leaves))])
        mine, beside = tree.plain_columns([first, other])
        assert [*map(id, mine)] == [*map(id, leaves)] and beside == structure.flatten_up_to(other)
        if stranger != () and (found := tree.plain_columns([first, stranger])):
            assert [*map(id, found[1])] == [*map(id, structure.flatten_up_to(stranger))]


def test_any_other_tree_is_left_to_optree():
    x, loop = torch.zeros(()), []
    loop.append(loop)
    for first in OrderedDict(a=x), {1: x, "a": x}, [x, 1.0], [x.as_subclass(Frozen)], loop:
        assert tree.plain_columns([first, first]) is None
    for other in {"a": [x]}, {"a": [x], "c": None}, {"a": (x,), "b": None}, {"a": [x], "b": x}:
        assert tree.plain_columns([{"a": [x], "b": None}, other]) is None


def test_without_the_library_it_warns_once_and_works(monkeypatch):
    caches = (library.load, backend.problem, backend._load, backend._warn_once)
    caches += survey._native, native_columns
    monkeypatch.delenv("PUREMOE_BACKEND")
    monkeypatch.setattr(library, "_path", lambda build: None)
    try:
        for cached in caches:
            cached.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            moved, _ = ours(pm.adam(0.1), torch.zeros(2), [torch.ones(2)] * 2, donate=True)
        assert_near(moved, torch.full([2], -0.2))
        assert ["library was not built" in str(w.message) for w in caught] == [True]
        monkeypatch.setenv("PUREMOE_BACKEND", "cpu")
        with pytest.raises(RuntimeError, match="library was not built"):
            ours(pm.adam(0.1), torch.zeros(2), [torch.ones(2)])
    finally:
        for cached in caches:
            cached.cache_clear()


def test_a_library_left_by_an_older_version_is_refused(monkeypatch):
    monkeypatch.setattr(library, "_path", lambda build: torch._C.__file__)
    with pytest.raises(OSError, match="older version; reinstall"):
        library.load.__wrapped__("portable")


def test_the_build_succeeds_without_a_compiler(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    places = ["--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "temp"]
    absent = str(tmp_path / "no-compiler")
    command = [sys.executable, "setup.py", "build_ext", *places]
    environment = os.environ | {"CC": absent, "CXX": absent}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no-compiler" in done.stderr and not list(tmp_path.rglob("*.so"))


FORK = """
import os, signal, torch
torch.set_num_threads(2)
p, g, mu, nu = (torch.zeros(2**20) + value for value in (0, 1, 0, 0))  # Starts torch's threads.

def step():
    import puremoe as pm
    state = pm.OptimizerState(torch.tensor(0), mu, nu, (), torch.zeros(()))
    pm.adam(0.1, max_grad_norm=1e4).step(p, g, state, donate=True)

def step_in_a_child():
    if (child := os.fork()) == 0:
        signal.alarm(30)
        before = p.numpy().copy()
        step()
        os._exit(0 if (p.numpy() < before - 0.09).all() else 1)
    assert os.waitpid(child, 0)[1] == 0

step_in_a_child()  # Which is the first to import puremoe.
step()
step_in_a_child()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_hang():
    subprocess.run([sys.executable, "-c", FORK], cwd=ROOT, timeout=120, check=True)
