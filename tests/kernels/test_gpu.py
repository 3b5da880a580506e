"""What only a GPU shows: the tuned tiles, repeatable bits, no synchronisation, 64-bit offsets."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.func import grad, vmap
from torch.nn import functional as F

import puremoe as pm
from puremoe.kernels import backend
from tests import matrix
from tests.helpers import output_and_gradients, poison_memory, randn, random_params, relative_errors

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _require_the_backend(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "cuda")


def loop_over_experts(params, x, chosen):
    weights = (x @ params["router"]["weight"].T).gather(-1, chosen).softmax(-1)
    y = torch.zeros_like(x)
    for e, (up, down) in enumerate(zip(*params["experts"].values(), strict=True)):
        token, choice = (chosen == e).nonzero().T
        gate, value = (x[token] @ up.T).chunk(2, -1)
        y = y.index_add(0, token, (F.silu(gate) * value) @ down.T * weights[token, choice, None])
    return y


def widened(tree):
    return matrix.tree_map(torch.Tensor.double, tree)


def problem(tokens, dim, hidden, dtype=torch.bfloat16, **options):
    config = pm.MoEConfig(dim, hidden, 5, pm.TopK(2), **options)
    x = randn(tokens, dim, device="cuda", dtype=dtype)
    return config, random_params(config, "cuda", dtype), x


@pytest.mark.parametrize(
    ("tokens", "dim", "hidden", "dtype", "tolerance"),
    [
        (9000, 512, 256, torch.bfloat16, 8e-3),
        (3001, 1024, 1536, torch.bfloat16, 8e-3),
        (2000, 592, 1104, torch.float16, 1e-3),
        (1500, 264, 328, torch.bfloat16, 8e-3),
        (1500, 301, 277, torch.bfloat16, 8e-3),
        (290, 328, 264, torch.bfloat16, 8e-3),
        (100, 1024, 1024, torch.bfloat16, 8e-3),
        (1500, 320, 288, torch.float32, 2e-6),
    ],
    ids=str,
)
def test_large_tiles_are_right_and_repeat(tokens, dim, hidden, dtype, tolerance):
    config, params, x = problem(tokens, dim, hidden, dtype)
    chosen, cotangent = pm.moe(params, x, config)[1].experts, torch.randn_like(x)
    runs = []
    for _ in range(3):
        poison_memory("cuda")
        runs.append(output_and_gradients(lambda *a: pm.moe(*a, config)[0], params, x, of=cotangent))
    expected = output_and_gradients(
        lambda *a: loop_over_experts(*a, chosen), *widened((params, x)), of=cotangent
    )
    assert max(relative_errors(runs[0], expected)) < tolerance
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)


def test_float32_follows_the_tf32_setting(matmul):
    rows, weight = (
        randn(*s, device="cuda", dtype=torch.float32) for s in [(300, 256), (1, 64, 256)]
    )
    errors = {}
    for setting in "ieee", "tf32":
        matmul.fp32_precision = setting
        product = pm.grouped_matmul(rows, weight, [300])
        (errors[setting],) = relative_errors([product], [rows.double() @ weight[0].double().T])
    assert errors["ieee"] < 1e-6 and 1e-5 < errors["tf32"] < 2e-3


@pytest.mark.parametrize("depth", [64, 4096])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])  # Sums of one sign show any bias.
def test_float32_is_as_accurate_as_torchs_own_product(draw, depth):
    rows, weight, dy = (
        draw(s, device="cuda") for s in [(depth, depth), (1, depth, depth), (depth, depth)]
    )
    expected = output_and_gradients(lambda a, w: a @ w[0].T, *widened((rows, weight)), of=dy)
    ours, torchs = (
        relative_errors(output_and_gradients(f, rows, weight, of=dy), expected)
        for f in (lambda a, w: pm.grouped_matmul(a, w, [depth]), lambda a, w: a @ w[0].T)
    )
    assert max(ours) < 1.5 * max(torchs)


def test_float32_keeps_every_bit_and_infinity():
    rows = torch.randn(64, 64, device="cuda") * torch.logspace(-25, 25, 64, device="cuda")
    assert torch.equal(pm.grouped_matmul(rows, torch.eye(64, device="cuda")[None], [64]), rows)
    rows[0, 0], rows[1, 1] = -torch.inf, torch.nan
    product = pm.grouped_matmul(rows, torch.rand(1, 64, 64, device="cuda") + 1, [64])
    assert product[0].isneginf().all() and product[1].isnan().all() and product[2:].isfinite().all()


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


OPTIONS = {
    "top-k": {},
    "groups and noise": {"router": pm.TopK(2, groups=2, keep_groups=1, noise=0.1, jitter=0.1)},
    "expert choice": {"router": pm.ExpertChoice()},
    "sinkhorn": {"router": pm.Sinkhorn(2)},
    "soft": {"router": pm.Soft(2)},
    "hash": {},
    "replay": {},
    "by score": {"capacity": pm.Capacity(0.5, priority="score", group_size=16)},
    "lottery": {"capacity": pm.Capacity(0.5, priority="lottery")},
    "the rest": {
        "gate": pm.CosineGate(8),
        "expert_bias": True,
        "weighting": "before",
        "shared_hidden": 16,
        "shared_gate": True,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_never_synchronises_and_replays_in_a_graph(name):
    config = pm.MoEConfig(32, 16, 4, **{"router": pm.TopK(2), **OPTIONS[name]})
    params, key = random_params(config, "cuda", torch.bfloat16), pm.key(0, device="cuda")
    x = randn(2, 64, 32, device="cuda", dtype=torch.bfloat16)
    mask, ids = torch.rand(64, device="cuda") < 0.9, torch.randint(4, (64,), device="cuda")
    router = {"hash": pm.Hash(ids), "replay": pm.Replay(ids[:, None])}.get(name)
    bias = torch.zeros(4, device="cuda")

    def loss(params, x):
        steer = None if name == "soft" else bias
        y, routing = pm.moe(params, x, config, mask=mask, bias=steer, key=key, router=router)
        extra = pm.balance_loss(routing) + pm.z_loss(routing) + pm.load_importance_loss(routing, 1)
        aux = (
            pm.routing_stats(routing),
            pm.update_bias(bias, routing),
            pm.dense_dispatch(routing, 4),
        )
        return y.float().square().mean() + extra, aux

    def step():
        return vmap(grad(loss, has_aux=True), (None, 0))(params, x)

    step()
    with no_synchronisation():
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    x.copy_(torch.randn_like(x))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


REPLAY = """
config = pm.MoEConfig(8, 8, {count}, pm.TopK(1))
params, x = pm.init_moe(pm.key(0), config, device="cuda"), torch.ones(2, 8, device="cuda")
pm.moe(params, x, config, router=pm.Replay(torch.tensor([[0], [{id}]], device="cuda")))
"""
SIZES = """
rows, weight = torch.ones(12, 8, device="cuda"), torch.ones(2, 8, 8, device="cuda")
pm.grouped_matmul(rows, weight, torch.tensor({sizes}, device="cuda"))
"""
SCORING = """
logits = torch.randn(5, 4, device="cuda")
pm.Replay(pm.TopK(2, scale=2.0)(logits))(logits)
"""
REMAT = """
shift, x = [1.0], torch.ones(10**6, device="cuda", requires_grad=True)
y = pm.remat(lambda x: x + shift[0])(x)
y.sum().backward(retain_graph=True)
torch.cuda.synchronize()
print("The first passes.")
shift[0] = 1.001
y.sum().backward()
"""
ASSERTIONS = {
    "id too large": (REPLAY.format(count=4, id=4), "id out of range"),
    "id that wraps": (REPLAY.format(count=4, id=-(2**32)), "id out of range"),
    "id among thousands": (REPLAY.format(count=7000, id=7000), "id out of range"),
    "sizes too large": (SIZES.format(sizes=[9, 9]), "sum to more than the rows"),
    "size that wraps": (SIZES.format(sizes=[-(2**32), 3]), "sizes that are negative"),
    "other scoring": (SCORING, "recorded weights do not follow"),
    "second run": (REMAT, "The first passes.*second run"),
}


@pytest.mark.parametrize("fault", ASSERTIONS)
def test_a_fault_on_the_device_fails_an_assertion(fault):
    code, message = ASSERTIONS[fault]  # It ends a process's use of the GPU.
    code = f"import torch, puremoe as pm{code}torch.cuda.synchronize()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and re.search(message, result.stdout + result.stderr, re.DOTALL)
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize("groups", [1, 32, 33, 100])
def test_offsets_are_the_running_sum(groups):
    sizes = torch.randint(9, (3, groups), device="cuda")
    starts = backend.load("sort", sizes.device).offsets(sizes, int(sizes.sum(-1).max()))
    assert torch.equal(starts.long(), torch.nn.functional.pad(sizes.cumsum(-1), (1, 0)))


def test_tf32_rounds_as_cublas_does(matmul):
    matmul.fp32_precision = "tf32"
    rows, weight = torch.randn(1024, 512, device="cuda"), torch.randn(1, 512, 512, device="cuda")
    seed = torch.randn(1024, 512)
    products = lambda *a: pm.grouped_matmul(*a, [1024]), lambda rows, weight: rows @ weight[0].T
    ours, theirs = (output_and_gradients(f, rows, weight, of=seed) for f in products)
    truth = output_and_gradients(products[1], rows.double(), weight.double(), of=seed)
    for x, y, true in zip(ours, theirs, truth, strict=True):
        assert ((x - true) * true).sum().abs() < 2e-5 * true.square().sum()
        assert 1e-5 * true.norm() < (x - true).norm() < 1.1 * (y - true).norm()


@pytest.mark.parametrize(
    ("tokens", "hidden", "count", "k"), [(131_073, 1024, 8, 8), (300, 2048, 513, 2)], ids=str
)
def test_huge_offsets_reach_the_last_token_and_expert(tokens, hidden, count, k):
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    config = pm.MoEConfig(2048, hidden, count, pm.TopK(k))

    def draw(*shape, scale=0.02):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale)

    experts = {"up": draw(count, 2 * hidden, 2048), "down": draw(count, 2048, hidden)}
    params, x = (
        {"router": {"weight": draw(count, 2048)}, "experts": experts},
        draw(tokens, 2048, scale=1),
    )
    chosen = torch.arange(count - k, count, device="cuda").expand(tokens, k)
    cotangent = torch.zeros_like(x)
    cotangent[-3:] = draw(3, 2048, scale=1)
    y, router, up, down, dx = output_and_gradients(
        lambda *a: pm.moe(*a, config, router=pm.Replay(chosen))[0], params, x, of=cotangent
    )
    tail = widened((matrix.tree_map(lambda p: p[-k:], params), x[-3:]))
    expected = output_and_gradients(
        lambda *a: loop_over_experts(*a, chosen[-3:] - (count - k)), *tail, of=cotangent[-3:]
    )
    assert max(relative_errors([y[-3:], router[-k:], up[-k:], down[-k:], dx[-3:]], expected)) < 1e-2
    del params, experts, x, y, up, down, dx, cotangent
    torch.cuda.empty_cache()


def test_vmap_does_not_copy_weights_for_each_token():
    config = pm.MoEConfig(256, 256, 8, pm.TopK(2))
    params, x = random_params(config, "cuda", torch.float32), torch.randn(4096, 256, device="cuda")
    expected = pm.moe(params, x, config)[0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = vmap(lambda token: pm.moe(params, token, config)[0])(x)
    assert torch.cuda.max_memory_allocated() - before < 64 << 20
    torch.testing.assert_close(y, expected)
