"""A varying number of experts for each token, against dense oracles written from the papers."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import puremoe as pm
from tests import oracle
from tests.helpers import output_and_gradients, randn, random_params
from tests.matrix import check, each_transform_compiled_alone


def relu_weights(logits):
    return logits.relu()


def top_p_weights(logits, p=0.6):
    probs, taken = logits.softmax(-1), torch.zeros_like(logits)
    for t, row in enumerate(probs):
        for e in oracle.ranked(row):
            if (row * taken[t]).sum() < p:
                taken[t, e] = 1
    return probs * taken


def null_weights(logits, k=2, real=5):
    best = logits.softmax(-1).topk(k)
    shares = best.values / best.values.sum(-1, keepdim=True)
    return torch.zeros_like(logits).scatter(-1, best.indices, shares)[:, :real]


def rounded_weights(logits, k=2, tile=4):
    probs, taken = logits.softmax(-1), torch.zeros_like(logits)
    wanted = [oracle.ranked(row)[:k] for row in probs]
    for e in range(logits.shape[1]):
        queue = sorted(oracle.ranked(probs[:, e]), key=lambda t: e not in wanted[t])
        load = sum(e in experts for experts in wanted)
        down = load - load % tile
        goes_up = down + tile - load < load - down and down + tile <= len(logits)
        taken[queue[: down + tile * goes_up], e] = 1
    total = (probs * taken).sum(-1, keepdim=True)
    return probs * taken / total.where(total > 0, 1)


CASES = {
    "relu": ({"router": pm.ReLU()}, relu_weights),
    "top-p": ({"router": pm.TopP(0.6)}, top_p_weights),
    "null experts": ({"router": pm.TopK(2), "null_experts": 3}, null_weights),
    "token rounding": ({"router": pm.TokenRounding(2, tile=4)}, rounded_weights),
}


def configured(name, **more):
    return pm.MoEConfig(6, 4, 5, expert_bias=True, **CASES[name][0], **more)


@pytest.mark.parametrize("tokens", [3, 10, 23])
@pytest.mark.parametrize("name", CASES)
def test_against_a_dense_oracle(name, tokens, device):
    config = configured(name)
    params, x = random_params(config, device), randn(tokens + 2, 6, device=device)
    mask = torch.arange(tokens + 2, device=device) >= 2

    def dense(params, x):
        weights = CASES[name][1](x[2:] @ params["router"]["weight"].T)
        each = [[oracle.expert(params["experts"], e, token) for e in range(5)] for token in x[2:]]
        y = torch.einsum("te,ted->td", weights, torch.stack([*map(torch.stack, each)]))
        return torch.cat([0 * x[:2], y])

    actual = output_and_gradients(lambda *args: pm.moe(*args, config, mask=mask)[0], params, x)
    assert_close(actual, output_and_gradients(dense, params, x))
    assert pm.routing_stats(pm.moe(params, x, config, mask=mask)[1]).dropped == 0


@pytest.mark.parametrize("name", CASES)
def test_no_tokens_and_a_token_of_nan(name):
    config = configured(name)
    params, x = random_params(config), randn(9, 6)
    assert pm.moe(params, x[:0], config)[0].shape == (0, 6)
    x[0] = torch.nan
    assert not pm.moe(params, x, config)[0][1:].isnan().any()


def test_token_rounding_leaves_whole_tiles_near_the_top_k_loads():
    logits = randn(500, 8) + randn(8)
    loads = pm.routing_stats(pm.TokenRounding(2, tile=16)(logits)).load
    assert not (loads % 16).any()
    assert (loads - pm.routing_stats(pm.TopK(2)(logits)).load).abs().max() <= 8


def positive(logits, **_):
    weights, experts = logits.relu().sort(descending=True)
    return pm.Routing(experts, weights, weights > 0, logits)


def thresholded(logits, **_):
    routing = pm.TopK(logits.shape[-1])(logits)
    wanted = logits.gather(-1, routing.experts) > 0
    return routing._replace(kept=wanted, chosen=wanted)


@pytest.mark.parametrize("router", [positive, thresholded, pm.ReLU()])
@pytest.mark.parametrize("capacity", [None, 64])
def test_what_is_not_chosen_is_not_dropped(router, capacity):
    config = pm.MoEConfig(16, 4, 16, router, capacity=capacity)
    params, x = random_params(config), torch.tensor([3.0] + [-3.0] * 15).double().expand(256, 16)
    params["router"]["weight"] = torch.eye(16).double()
    routing = pm.moe(params, x, config)[1]
    assert_close(pm.balance_loss(routing), 16 * x[0].softmax(0)[0])
    slopes = grad(lambda x: pm.balance_loss(pm.moe(params, x, config)[1]))(x)
    assert_close(slopes, grad(lambda x: 16 * x.softmax(-1)[:, 0].mean())(x))
    assert pm.update_bias(torch.zeros(16), routing, 1.0).tolist() == [-1] + [1] * 15
    stats = pm.routing_stats(routing)
    assert stats.demand.tolist() == [256] + [0] * 15
    assert stats.dropped_fraction == (0.75 if capacity else 0)
    replayed = pm.moe(params, x, config, router=pm.Replay(routing, scale=1.0))[1]
    assert_close(pm.routing_stats(replayed), stats)


@pytest.mark.parametrize("options", [{}, {"choices": "first"}, {"relative": True}], ids=str)
def test_listing_more_experts_than_are_chosen_changes_no_loss(options):
    logits = randn(2, 9, 6)
    two, listed = pm.TopK(2)(logits), pm.TopK(6)(logits)
    kept = (torch.arange(6) < 2).expand(2, 9, 6)
    listed = pm.Routing(listed.experts, listed.weights, kept, logits)
    assert_close(pm.balance_loss(listed, **options), pm.balance_loss(two, **options))
    assert_close(pm.load_importance_loss(listed, 0.5), pm.load_importance_loss(two, 0.5))


def saved_bytes(config, params, x):
    storages = {}

    def keep(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        pm.moe(params, x.requires_grad_(), config)
    return sum(storages.values()) - sum(p.nbytes for p in params["experts"].values())


def test_a_budget_makes_memory_follow_the_mean_number_of_experts():
    config = pm.MoEConfig(32, 512, 64, pm.TopK(2))
    params, x = random_params(config, dtype=torch.float32), torch.randn(128, 32)
    two = saved_bytes(config, params, x)
    assert saved_bytes(replace(config, router=pm.ReLU()), params, x) > 25 * two
    assert saved_bytes(replace(config, router=pm.ReLU(), budget=2.2), params, x) < 1.4 * two


def test_a_budget_drops_the_last_choices_first_and_counts_them(device):
    config = pm.MoEConfig(4, 3, 4, pm.ReLU(), budget=1.5)
    params = random_params(config, device)
    params["router"]["weight"] = torch.eye(4, device=device).double()
    x = torch.tensor([[4, 3, 2, 1], [-1, 1, 2, -1], [-1, -1, -1, -1], [1, 2, 3, -1]]).to(
        params["router"]["weight"]
    )
    y, routing = pm.moe(params, x, config)
    assert routing.kept.sum(-1).tolist() == [2, 2, 0, 2]
    assert pm.routing_stats(routing).dropped == 3
    assert_close(y, pm.apply_experts(params, x, routing, replace(config, budget=None)))


def test_a_router_that_keeps_more_than_it_said_has_the_rest_counted():
    def router(logits, **_):
        return pm.TopK(2)(logits)

    router.traits = pm.RouterTraits(rows=lambda tokens, experts: tokens)
    config = pm.MoEConfig(6, 4, 5, router)
    assert pm.routing_stats(pm.moe(random_params(config), randn(7, 6), config)[1]).dropped == 7


def test_the_sparsity_loss_is_the_papers(device):
    def papers(logits, k=1.5):
        weights, (tokens, count) = logits.relu(), logits.shape
        return (weights * (count / (k * tokens) * (weights > 0).sum(0).double())).sum() / tokens

    logits = randn(12, 5, device=device)
    actual = output_and_gradients(lambda z: pm.sparsity_loss(pm.ReLU()(z), 1.5), logits)
    assert_close(actual, output_and_gradients(papers, logits))

    def on_rank(logits):
        routing = pm.ReLU()(logits)
        coefficient = pm.update_sparsity(
            torch.ones((), dtype=logits.dtype, device=device), routing, 1.5, axis="dp"
        )
        return pm.sparsity_loss(routing, 1.5, axis="dp"), coefficient

    spread = pm.shard_map(on_rank, pm.simulated_mesh(dp=2), in_specs=pm.P("dp"), out_specs=pm.P())
    assert_close(spread(logits), (papers(logits), logits.new_tensor(1.2)))


def test_sparsity_control_reaches_its_target():
    config, adam = pm.MoEConfig(8, 4, 8, pm.ReLU(), gate=pm.LinearGate(bias=True)), pm.adam(0.02)
    params, x, coefficient = pm.init_moe(pm.key(0), config), torch.randn(128, 8), torch.tensor(1e-4)
    state, counts = adam.init(params), []

    def loss(params):
        y, routing = pm.moe(params, x, config)
        return (y - x).square().mean() + coefficient * pm.sparsity_loss(routing, 2), routing

    for _ in range(150):
        grads, routing = grad(loss, has_aux=True)(params)
        params, state = adam.step(params, grads, state)
        coefficient = pm.update_sparsity(coefficient, [routing], 2)
        counts.append(routing.chosen.sum() / 128)
    assert counts[0] > 3.5 and abs(sum(counts[-50:]) / 50 - 2) < 0.4


def test_a_routing_that_version_0_1_0_saved_keeps_its_meaning(tmp_path):
    config = pm.MoEConfig(6, 4, 5, pm.TopK(2), capacity=2)
    routing = pm.moe(random_params(config), randn(9, 6), config)[1]
    pm.save(tmp_path, [routing._replace(chosen=None)])
    (loaded,) = pm.load(tmp_path, like=[routing])
    assert_close(loaded, routing)
    assert pm.routing_stats(loaded).dropped > 0


@pytest.mark.parametrize(("tokens", "count"), [(100, 2), (200, 8)])
def test_token_rounding_refuses_a_batch_that_would_round_to_nothing(tokens, count):
    with pytest.raises(ValueError, match="the output would be zero"):
        pm.TokenRounding(2)(randn(tokens, count))


@each_transform_compiled_alone
@pytest.mark.covers("Layer: null experts and a budget")
def test_null_experts_and_a_budget_under_transforms(transform, device):
    config = pm.MoEConfig(4, 2, 3, pm.TopK(2), null_experts=1, budget=1.0)

    def dense(params, x):
        logits = x @ params["router"]["weight"].T
        weights, best = null_weights(logits, real=3), logits.topk(2).indices.tolist()
        queue = [(t, best[t][k]) for k in range(2) for t in range(len(x)) if best[t][k] < 3]
        rows = [0 * token for token in x]
        for t, e in queue[: len(x)]:
            rows[t] = rows[t] + weights[t, e] * oracle.expert(params["experts"], e, x[t])
        return torch.stack(rows)

    args = random_params(config, device), randn(4, 4, device=device)
    check(transform, lambda *args: pm.moe(*args, config)[0], dense, *args)


@each_transform_compiled_alone
@pytest.mark.covers("Layer: `sparsity_loss`")
def test_the_sparsity_loss_under_transforms(transform, device):
    def papers(gate, x):
        weights = (x @ gate).relu()
        return (weights * (weights > 0).sum(0)).sum() * 3 / (2 * 5 * 5)

    args = randn(4, 3, device=device), randn(5, 4, device=device)
    check(transform, lambda gate, x: pm.sparsity_loss(pm.ReLU()(x @ gate), 2), papers, *args)


@each_transform_compiled_alone
@pytest.mark.covers("Layer: `update_sparsity`")
def test_the_sparsity_control_under_transforms(transform):
    def ours(start, logits):
        return pm.update_sparsity(start.square().sum(), pm.ReLU()(logits), 1.1) * logits

    def papers(start, logits):
        is_dense = (logits > 0).sum() > 1.1 * len(logits)
        return start.square().sum() * (1.2 if is_dense else 1 / 1.2) * logits

    check(transform, ours, papers, randn(2), randn(5, 3))
