"""Each test runs on a GPU, and on the CPU with a stand-in for the graph."""

from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, vmap
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.kernels.runtime import graphs
from puremoe.transforms import replay


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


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
