"""The layer's options against loops, under the transform matrix."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import puremoe as pm
from tests import oracle
from tests.helpers import output_and_gradients, randn, random_params, relative_errors
from tests.matrix import check, each_transform_compiled_alone, unnested

KEY = pm.key(4)


def weighted(params, x, routing, **options):
    """The experts' sum for a given routing."""
    rows = zip(x, routing.experts.tolist(), routing.weights, routing.kept.tolist(), strict=True)
    return torch.stack(
        [
            sum(
                keep * w * oracle.expert(params["experts"], e, token, **options)
                for e, w, keep in zip(*choices, strict=True)
            )
            for token, *choices in rows
        ]
    )


def cosine_logits(router, x):
    cosines = F.cosine_similarity(
        (x @ router["projection"].T + router["bias"])[:, None], router["keys"], dim=-1
    )
    return cosines * router["log_scale"].exp()


def everything(params, x):
    """A cosine gate, weights before the experts, gated shared experts, and dropping by score."""
    probs, shared = cosine_logits(params["router"], x).softmax(-1), params["shared"]
    y = [
        oracle.expert({name: shared[name][None] for name in ("up", "down")}, 0, token)
        * (shared["gate"] @ token).sigmoid()
        for token in x
    ]
    loads = [0] * 3
    for choice in range(2):
        for t in oracle.ranked(probs.amax(-1)):
            chosen = oracle.ranked(probs[t])[:2]
            e = chosen[choice]
            loads[e] += 1
            if loads[e] <= 2:
                weight = probs[t, e] / probs[t, chosen].sum()
                y[t] = y[t] + oracle.expert(params["experts"], e, weight * x[t])
    return torch.stack(y)


@each_transform_compiled_alone
@pytest.mark.covers("Layer: `CosineGate`, shared experts, weighting before")
def test_many_options_at_once(transform, device):
    config = pm.MoEConfig(
        *(4, 2, 3, pm.TopK(2)),
        capacity=pm.Capacity(0.75, priority="score"),
        gate=pm.CosineGate(3),
        expert_bias=True,
        weighting="before",
        shared_hidden=3,
        shared_gate=True,
    )
    params, x = random_params(config, device), randn(4, 4, device=device)
    params["router"]["keys"] *= 100
    check(transform, lambda *args: pm.moe(*args, config)[0], everything, params, x)


def routed(router, device):
    """The layer, and a loop over the routing that the router gives under plain autograd."""
    config = pm.MoEConfig(4, 2, 4, router, gate=pm.LinearGate(bias=True))
    key = KEY.to(device)

    def loop(params, x):
        logits = F.linear(x, params["router"]["weight"], params["router"]["bias"])
        return weighted(params, x, router(logits, key=key))

    args = random_params(config, device), randn(3, 4, device=device)
    return lambda *args: pm.moe(*args, config, key=key)[0], loop, *args


def users_router(logits, *, mask=None, bias=None, key=None):
    weights, experts = logits.tanh().topk(2)
    return pm.Routing(experts, weights, weights > -0.5, logits)


ROUTERS = {
    "groups": lambda ids: pm.TopK(
        2, score="sigmoid", groups=2, keep_groups=1, noise=0.3, jitter=0.1
    ),
    "expert choice": lambda ids: pm.ExpertChoice(),
    "sinkhorn": lambda ids: pm.Sinkhorn(2, iterations=2, score="softmax_after"),
    "relu": lambda ids: pm.ReLU(),
    "top-p": lambda ids: pm.TopP(0.6, max_k=3),
    "token rounding": lambda ids: pm.TokenRounding(2, tile=2),
    "hash": lambda ids: pm.Hash(ids, 2),
    "replay": lambda ids: pm.Replay(ids[:, None]),
    "user's": lambda ids: users_router,
}
# Routers only choose, so a GPU needs just their ways of being batched, differentiated and traced.
SAMPLE = ["vmap_of_grad", "grad_of_vmap", "second_order", "jvp_of_jvp", "compile_vmap_of_grad"]
each_cell = pytest.mark.parametrize(
    ("transform", "device"),
    [(transform, torch.device("cpu")) for transform in unnested()]
    + [pytest.param(t, torch.device("cuda"), marks=pytest.mark.gpu) for t in SAMPLE],
    ids=str,
)


@pytest.mark.transforms
@each_cell
@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.covers("Router: {name}")
def test_routers(name, transform, device):
    check(transform, *routed(ROUTERS[name](torch.tensor([3, 0, 3], device=device)), device))


@pytest.mark.transforms
@each_cell
@pytest.mark.covers("Router: soft")
def test_soft_moe(transform, device):
    config = pm.MoEConfig(4, 2, 2, pm.Soft(2))
    args = random_params(config, device), randn(3, 4, device=device)
    check(transform, lambda *a: pm.moe(*a, config)[0], lambda *a: oracle.soft(*a, 2), *args)


@pytest.mark.transforms
@each_cell
@pytest.mark.covers("Layer: `dense_dispatch`, with a lottery")
def test_a_lottery_in_groups_as_dense_tensors(transform, device):
    capacity, key = pm.Capacity(slots=1, priority="lottery", group_size=2), KEY.to(device)

    def dense(logits, values):
        weights, _ = pm.dense_dispatch(pm.TopK(2)(logits), capacity, key=key)
        return weights.sum(-1) @ values

    def loop(logits, values):
        routing = pm.TopK(2)(logits)
        kept = pm.plan(routing, capacity=capacity, key=key).kept
        return ((routing.weights * kept)[..., None] * values[routing.experts]).sum(1)

    check(transform, dense, loop, randn(4, 3, device=device), randn(3, 2, device=device))


def three_factors(pre):
    return math.prod(pre.chunk(3, -1)).tanh()


@pytest.mark.parametrize(
    ("activation", "formula"),
    [(torch.tanh, torch.tanh), (pm.Gated(lambda a, b, c: (a * b * c).tanh(), 3), three_factors)],
)
def test_the_users_activation(activation, formula, backend):
    config = pm.MoEConfig(4, 3, 3, pm.TopK(2), activation, expert_bias=True)
    args = random_params(config, backend), randn(5, 4, device=backend)
    check("grad", lambda *a: pm.moe(*a, config)[0], lambda *a: oracle.layer(*a, 2, formula), *args)


def test_the_users_gate_and_experts(device):
    def experts(matrices, rows, sizes):
        return pm.grouped_matmul(rows.sin(), matrices, sizes)

    def gate(centres, x):
        return -(x[:, None] - centres).square().sum(-1)

    def loop(params, x):
        probs = gate(params["router"], x).softmax(-1)
        return torch.stack(
            [
                p.max() * params["experts"][p.argmax()] @ t.sin()
                for p, t in zip(probs, x, strict=True)
            ]
        )

    config = pm.MoEConfig(4, 1, 3, pm.TopK(1), gate=gate, expert_fn=experts)
    params = {"router": randn(3, 4, device=device), "experts": randn(3, 4, 4, device=device)}
    check(
        "vmap_of_grad", lambda *a: pm.moe(*a, config)[0], loop, params, randn(5, 4, device=device)
    )


@pytest.mark.parametrize("router", [pm.TopK(2), users_router])
def test_nan_in_padding_reaches_no_output_and_no_gradient(router, backend):
    config = pm.MoEConfig(4, 3, 4, router, expert_bias=True, shared_hidden=2, shared_gate=True)
    params, x = random_params(config, backend), randn(6, 4, device=backend)
    mask = torch.tensor([True, False, True, True, False, True], device=backend)
    cotangent = torch.randn_like(x)
    padded = x.where(mask[:, None], math.nan)
    y, *grads, dx = output_and_gradients(
        lambda *args: pm.moe(*args, config, mask=mask)[0], params, padded, of=cotangent
    )
    expected = output_and_gradients(
        lambda *a: pm.moe(*a, config)[0], params, x[mask], of=cotangent[mask]
    )
    torch.testing.assert_close([y[mask], *grads, dx[mask]], expected)
    assert not y[~mask].any() and not dx[~mask].any()


def test_a_new_cosine_gate_has_second_derivatives_despite_padding():
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2), gate=pm.CosineGate(3))
    params = pm.init_moe(KEY, config, dtype=torch.float64)  # Its bias is still zero.
    mask = torch.arange(5) < 3

    def padded(params, x):
        return pm.moe(params, x, config, mask=mask)[0][:3]

    check("second_order", padded, lambda p, x: pm.moe(p, x[:3], config)[0], params, randn(5, 4))


@pytest.mark.parametrize("activation", ["swiglu", F.softplus])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_the_experts_and_not_the_router(dtype, activation, device):
    config = pm.MoEConfig(32, 16, 4, pm.TopK(2), activation, expert_bias=True, shared_hidden=8)
    params = random_params(config, device, torch.float32)
    x, cotangent = randn(2, 20, 32, device=device, dtype=torch.float32)

    def lowered(params, x):
        with torch.autocast(device.type, dtype):
            return pm.moe(params, x, config)

    y, routing = lowered(params, x)
    assert y.dtype == dtype
    assert torch.equal(routing.logits, pm.moe(params, x, config)[1].logits)
    actual, expected = (
        output_and_gradients(lambda *args, f=f: f(*args)[0], params, x, of=cotangent)
        for f in (lowered, lambda *args: pm.moe(*args, config))
    )
    assert {g.dtype for g in actual[1:]} == {torch.float32}
    assert 1e-5 < max(relative_errors(actual, expected)) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("gate", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_plain_layer_equals_its_parts_in_mixed_dtypes(gate, autocast, device):
    config, dtype = (
        pm.MoEConfig(32, 16, 4, pm.TopK(2)),
        torch.float32 if autocast else torch.bfloat16,
    )
    params, x = random_params(config, device, dtype), randn(2, 20, 32, device=device, dtype=dtype)
    params["router"]["weight"] = params["router"]["weight"].to(gate)

    def gradients(mask):
        def loss(params, x):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                y, routing = pm.moe(params, x, config, mask=mask)
            return y.float().square().mean() + pm.balance_loss(routing) + pm.z_loss(routing)

        return tree_leaves(torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(params, x))

    plain, parts = gradients(None), gradients(torch.ones(20, dtype=torch.bool, device=device))
    assert [g.dtype for g in plain] == [g.dtype for g in parts]
    assert max(relative_errors(plain, parts)) < torch.finfo(torch.bfloat16).eps


def test_16_bit_logits_are_not_rounded_and_the_router_may_be_wider(device):
    config = pm.MoEConfig(64, 8, 4, pm.TopK(2))
    params = random_params(config, device, torch.bfloat16)
    x, weight = randn(9, 64, device=device, dtype=torch.bfloat16), params["router"]["weight"]
    for dtype in torch.bfloat16, torch.float32:
        routing = pm.moe({**params, "router": {"weight": weight.to(dtype)}}, x, config)[1]
        torch.testing.assert_close(routing.logits, x.float() @ weight.float().T)


@pytest.mark.parametrize("tokens", [255, 512, 777])
def test_the_routers_gradient_counts_every_token(tokens, device):
    x, weight = torch.ones(tokens, 3, device=device), torch.zeros(2, 3, device=device)
    slope = torch.func.grad(lambda w: pm.LinearGate()({"weight": w}, x).sum())(weight)
    assert slope.unique().tolist() == [tokens]


@pytest.mark.parametrize("leading", [(), (5,), (2, 0), (2, 1, 3)], ids=str)
def test_any_leading_axes(leading):
    config = pm.MoEConfig(4, 3, 3, pm.TopK(2))
    params, x = random_params(config), randn(*leading, 4)
    y, routing = pm.moe(params, x, config)
    torch.testing.assert_close(y, oracle.layer(params, x, 2))
    assert routing.experts.shape == (*leading, 2) and routing.mask.shape == leading
    plan = pm.plan(routing)
    torch.testing.assert_close(pm.combine(pm.dispatch(x, plan), plan, routing.weights), x)
    assert pm.balance_loss(routing, per_sequence=True).isfinite()


def test_the_output_can_be_changed_in_place():
    config = pm.MoEConfig(4, 3, 3, pm.TopK(2))
    args = random_params(config), randn(5, 4)
    check(
        "backward",
        lambda p, x: pm.moe(p, x, config)[0].add_(x),
        lambda p, x: oracle.layer(p, x, 2) + x,
        *args,
    )


def test_init_has_the_documented_shapes_and_scale():
    params = pm.init_moe(pm.key(0), pm.MoEConfig(64, 16, 8, pm.TopK(2)), dtype=torch.bfloat16)
    leaves = params["router"]["weight"], params["experts"]["up"], params["experts"]["down"]
    assert [tuple(p.shape) for p in leaves] == [(8, 64), (8, 32, 64), (8, 64, 16)]
    assert {p.dtype for p in leaves} == {torch.bfloat16}
    assert all(0.8 < p.float().var() * p.shape[-1] < 1.2 for p in leaves)
    plain = pm.MoEConfig(64, 16, 8, pm.TopK(2), "relu")
    ensemble = torch.func.vmap(lambda key: pm.init_moe(key, plain))(pm.split(pm.key(0), 2))
    assert ensemble["experts"]["up"].shape == (2, 8, 16, 64)
    assert not torch.equal(*ensemble["experts"]["up"])
