"""Top-k, the plan, dispatch and combine, against loops and the dense formulation."""

import math
import random

import pytest
import torch

import puremoe as pm
from tests import oracle
from tests.helpers import LAYOUTS, exact, output_and_gradients, poison_memory, randn


def routing_of(experts, num_experts, kept=None):
    kept = torch.ones_like(experts, dtype=torch.bool) if kept is None else kept
    logits = torch.zeros(len(experts), num_experts, device=experts.device)
    return pm.Routing(experts, torch.ones_like(experts).float(), kept, logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (8, 8), (33, 5), (512, 8)])
def test_top_k_breaks_ties_by_index(experts, k, dtype, device):
    logits = torch.randint(-3, 4, (37, experts)).to(device, dtype)
    logits[::2] = -logits[::2]  # Minus zero ties with zero.
    chosen = pm.TopK(k)(logits.T.contiguous().T).experts
    assert chosen.tolist() == [oracle.ranked(row)[:k] for row in logits]


def test_zero_logits_choose_the_first_experts_batched_or_not(device):
    logits = torch.zeros(3, 5, 8, device=device)
    for router in pm.TopK(2), torch.func.vmap(pm.TopK(2)):
        assert router(logits).experts.tolist() == [[[0, 1]] * 5] * 3


def test_non_finite_logits_give_distinct_experts_and_spare_their_neighbours(device):
    normal = randn(6, 8, device=device, dtype=torch.float32)
    logits = normal.clone()
    logits[1], logits[2], logits[3, 5], logits[4, :7] = math.nan, -math.inf, math.inf, math.nan
    routing, clean = pm.TopK(2)(logits), pm.TopK(2)(normal)
    assert routing.experts[[1, 2, 4]].tolist() == [[0, 1], [0, 1], [7, 0]]
    assert routing.experts[3, 0] == 5 != routing.experts[3, 1]
    for field, expected in zip(routing, clean, strict=True):
        assert torch.equal(field[[0, 5]], expected[[0, 5]])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_the_routing_kernel_agrees_with_the_reference(seed):
    draw = random.Random(seed)
    groups, size = draw.choice([(1, 8), (4, 2), (7, 10), (8, 32), (70, 1)])
    count, keep = groups * size, draw.randint(1, groups)
    grouping = {"groups": groups, "keep_groups": keep, "group_best": draw.randint(1, 3)}
    router = pm.TopK(
        draw.randint(1, min(keep * size, 40)),
        score=["softmax", "softmax_after", "sigmoid"][seed % 3],
        normalize=seed % 2 == 0,
        scale=draw.choice([0, 1, 2.5]),
        **draw.choice([{}, grouping]),
    )
    dtype = draw.choice([torch.float32, torch.float64])
    logits = torch.randn(2, 19, count, dtype=dtype)
    if router.score == "softmax_after":  # Sums of these are exact, so ties are the same ties.
        logits = (2 * logits).round()
    logits[0, 1], logits[0, 2], logits[0, 3, 5], logits[0, 4, 2:] = (
        math.nan,
        -math.inf,
        math.inf,
        -90,
    )
    mask = draw.choice([None, torch.rand(2, 19) < 0.8])
    bias = draw.choice([None, torch.randint(-2, 3, (2, count)) / 8])
    seeds = torch.randn(3, 2, 19, count, dtype=dtype)

    def run(device):
        z, *steering = (x if x is None else x.to(device) for x in (logits, mask, bias))
        dims = [0, *(x if x is None else 0 for x in steering)]
        z = z.detach().requires_grad_()
        routing = torch.func.vmap(lambda z, m, b: router(z, mask=m, bias=b), (*dims,))(z, *steering)
        used = [routing.weights, routing.probs, routing.logits][seed % 5 % 3 :]
        cotangents = [g[..., : y.shape[-1]].to(y) for g, y in zip(seeds, used, strict=False)]
        gradient = torch.autograd.grad(used, z, cotangents)[0].flatten(0, 1)[5:]
        return [x.cpu() for x in (*routing, gradient)]

    torch.testing.assert_close(run("cuda"), run("cpu"), equal_nan=True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "k", "count"),
    [(0, 2, 4), (1, 1, 1), (33, 3, 5), (5000, 2, 512), (3000, 8, 3), (700, 1, 5000), (90, 2, 7000)],
)
def test_plan_is_a_stable_sort(tokens, k, count, device):
    experts, kept = torch.randint(count, (tokens, k)), torch.rand(tokens, k) < 0.8
    poison_memory(device)
    plan = pm.plan(routing_of(experts.to(device), count, kept.to(device)))
    ids, flags = experts.tolist(), kept.tolist()
    order = sorted((ids[t][c], c, t) for t in range(tokens) for c in range(k) if flags[t][c])
    sources = [t * k + c for _, c, t in order]
    rows = {source: row for row, source in enumerate(sources)}
    assert plan.sources.tolist() == sources + [-1] * (tokens * k - len(sources))
    assert plan.targets.flatten().tolist() == [rows.get(i, -1) for i in range(tokens * k)]
    assert plan.sizes.tolist() == experts[kept].bincount(minlength=count).tolist()


def test_batched_plans_equal_single_ones(device):
    logits = randn(3, 2500, 6, device=device)
    batched = torch.func.vmap(lambda z: pm.plan(pm.TopK(2)(z), capacity=830))(logits)
    for i, z in enumerate(logits):
        assert all(map(torch.equal, [x[i] for x in batched], pm.plan(pm.TopK(2)(z), capacity=830)))


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("width", [32, 144])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "router_tolerance"),
    [(torch.float32, 1e-6, 5e-5), (torch.float16, 1e-2, 1e-2)],
)
def test_equals_the_dense_one_hot_formulation(k, width, dtype, tolerance, router_tolerance, device):
    tokens, count, slots = 16, 4, 3 * k

    def sparse(x, router, experts):
        routing = pm.TopK(k)(x.float() @ router.float().T)
        plan = pm.plan(routing, capacity=slots)
        rows = pm.grouped_matmul(pm.dispatch(x, plan), experts, plan.sizes)
        return pm.combine(rows, plan, routing.weights)

    def dense(x, router, experts):
        weights, chosen = (x @ router.T).softmax(-1).topk(k)
        weights = weights / weights.sum(-1, keepdim=True) if k > 1 else weights
        queue = torch.nn.functional.one_hot(chosen.T.flatten(), count)
        places = queue.cumsum(0) * queue
        one_hot = (places[..., None] == torch.arange(1, slots + 1)).double().unflatten(0, (k, -1))
        assert one_hot.sum() < tokens * k
        buffers = torch.einsum("ktec,td->ecd", one_hot, x) @ experts.mT
        return torch.einsum("ktec,tk,ecd->td", one_hot, weights, buffers)

    scale = width**-0.5
    args = randn(tokens, width) / 2, scale * randn(count, width), scale * randn(count, width, width)
    args, cotangent = [x.to(device, dtype) for x in args], (randn(tokens, width) / 2).to(dtype)
    actual = output_and_gradients(sparse, *args, of=cotangent)
    expected = output_and_gradients(dense, *exact(args), of=cotangent)
    bounds = tolerance, tolerance, router_tolerance, tolerance
    for a, e, bound in zip(exact(actual), expected, bounds, strict=True):
        torch.testing.assert_close(a, e, rtol=bound, atol=bound)


@pytest.mark.parametrize("seed", range(16))
def test_dispatch_and_combine_over_sizes_and_layouts(seed, device):
    draw = random.Random(seed)
    tokens, width, k = draw.choice([0, 1, 9, 40]), draw.choice([1, 7, 32, 130]), draw.randint(1, 6)
    arrange = [*LAYOUTS.values()][seed % len(LAYOUTS)]
    routing = pm.TopK(k)(randn(tokens, 6, device=device))
    plan = pm.plan(routing, capacity=max(1, tokens * k // 6))
    targets = plan.targets.tolist()

    def loop(x, before, after):
        shares = [
            sum((before[t, c] * after[t, c] for c in range(k) if targets[t][c] >= 0), x[t, 0] * 0)
            for t in range(tokens)
        ]
        return x * torch.stack(shares)[:, None] if tokens else x * 0

    def kernels(x, before, after):
        return pm.combine(pm.dispatch(x, plan, before), plan, after)

    *args, cotangent = (arrange(randn(tokens, n, device=device)) for n in (width, k, k, width))
    poison_memory(device)
    actual, expected = (output_and_gradients(f, *args, of=cotangent) for f in (kernels, loop))
    torch.testing.assert_close(actual, expected)


def test_nan_in_what_is_dropped_or_spare_reaches_nothing(device):
    experts = torch.tensor([[0], [0], [0]], device=device)
    plan = pm.plan(routing_of(experts, 2), capacity=2)
    x = torch.tensor([[1.0], [2.0], [math.nan]], device=device)
    rows = pm.dispatch(x, plan, x)
    assert rows.flatten().tolist() == [1, 4, 0]
    rows[2] = math.nan
    assert pm.combine(rows, plan, x).flatten().tolist() == [1, 8, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (3, 33, 5), (2, 9001, 70), (40, 9000)], ids=str)
@pytest.mark.parametrize("per_sequence", [False, True])
def test_the_losses_kernels_agree_with_the_reference(shape, dtype, per_sequence):
    logits, mask = torch.randn(shape, dtype=dtype), torch.rand(shape[:-1]) < 0.7
    experts = torch.randint(-1, shape[-1] + 1, (*shape[:-1], 3))
    chosen = torch.rand(experts.shape) < 0.8

    def run(device):
        z = logits.where(mask[..., None], math.nan).to(device).requires_grad_()
        ids, kept, real = (x.to(device) for x in (experts, chosen, mask))
        routing = pm.Routing(ids, ids.float(), kept, z, z.square(), real)
        losses = pm.balance_loss(routing, per_sequence=per_sequence), pm.z_loss(routing)
        grads = (
            torch.autograd.grad(loss, x)[0]
            for loss, x in zip(losses, (routing.probs, z), strict=True)
        )
        return [x.cpu() for x in (*losses, *grads)]

    poison_memory("cuda")
    torch.testing.assert_close(run("cuda"), run("cpu"), atol=0, rtol=1e-4)
