"""Each router against its paper's formula, written out for one token at a time."""

import math

import pytest
import torch

import puremoe as pm
from tests import oracle
from tests.helpers import randn, random_params
from tests.oracle import ranked

assert_close = torch.testing.assert_close


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("score", ["softmax", "softmax_after", "sigmoid"])
def test_top_k(score, normalize, biased, device):
    logits, bias = randn(20, 6, device=device), 0.3 * randn(6, device=device) if biased else None
    routing = pm.TopK(3, score=score, normalize=normalize, scale=2.5)(logits, bias=bias)
    for z, experts, weights in zip(logits, routing.experts, routing.weights, strict=True):
        scores = {"softmax": z.softmax(0), "softmax_after": z, "sigmoid": z.sigmoid()}[score]
        chosen = ranked(scores + bias if biased else scores)[:3]
        expected = z[chosen].softmax(0) if score == "softmax_after" else scores[chosen]
        assert experts.tolist() == chosen
        assert_close(weights, 2.5 * expected / (expected.sum() if normalize else 1))


def test_one_choice_keeps_its_probability_and_so_the_routers_gradient():
    logits = torch.tensor([[1.0, 0.0]] * 3)
    slopes = torch.func.grad(lambda z: pm.TopK(1)(z).weights.sum())(logits)
    assert_close(pm.TopK(1)(logits).weights, torch.full((3, 1), 0.731), atol=1e-3, rtol=0)
    assert_close(slopes, torch.tensor([[0.197, -0.197]] * 3), atol=1e-3, rtol=0)
    assert pm.TopK(1, normalize=True)(logits).weights.tolist() == [[1.0]] * 3


def test_scores_and_bias_stay_in_float32_in_a_bfloat16_model(device):
    config = pm.MoEConfig(8, 8, 2, pm.TopK(1))
    params = pm.init_moe(pm.key(0), config, dtype=torch.bfloat16, device=device)
    x, bias = torch.zeros(3, 8).to(device, torch.bfloat16), torch.tensor([7.00, 7.01]).to(device)
    routing = pm.moe(params, x, config, bias=bias)[1]
    assert routing.experts.tolist() == [[1]] * 3
    assert routing.weights.dtype == routing.logits.dtype == torch.float32
    updated = pm.update_bias(torch.full((2,), 0.5).to(x), routing)
    assert_close(updated.cpu(), torch.tensor([0.501, 0.499]), atol=1e-7, rtol=0)


def test_routers_compare_and_print_by_their_options():
    assert len({pm.TopK(2), pm.TopK(2), pm.TopK(2, scale=2.0), pm.Sinkhorn(2)}) == 3
    assert repr(pm.TopK(2, score="sigmoid")) == "TopK(k=2, score='sigmoid')"


def test_saturated_sigmoids_neither_tie_nor_divide_by_zero():
    routing = pm.TopK(2, score="sigmoid")(torch.tensor([[30.0, 40.0, 0.0], [-300, -200, -200]]))
    assert routing.experts.tolist() == [[1, 0], [1, 2]]
    assert routing.weights.tolist() == [[0.5, 0.5]] * 2


def test_group_limited_top_k_is_deepseek_v3s(device):
    logits, bias = randn(30, 16, device=device), 0.2 * randn(16, device=device)
    router = pm.TopK(3, score="sigmoid", scale=2.5, groups=4, keep_groups=2)
    routing = router(logits, bias=bias)
    assert not torch.equal(routing.experts, pm.TopK(3, score="sigmoid")(logits, bias=bias).experts)
    for z, experts, weights in zip(logits, routing.experts, routing.weights, strict=True):
        affinity = z.sigmoid()
        groups = ranked((affinity + bias).view(4, 4).sort().values[:, -2:].sum(1))[:2]
        chosen = [e for e in ranked(affinity + bias) if e // 4 in groups][:3]
        assert experts.tolist() == chosen
        assert_close(weights, 2.5 * affinity[chosen] / affinity[chosen].sum())


def test_noise_and_jitter_have_their_spread_and_follow_the_key(device):
    logits, (key, other) = torch.full((4000, 8), 2.0, device=device), pm.split(pm.key(0), 2)
    noisy, jittered = (
        pm.TopK(2, noise=0.5)(logits, key=key),
        pm.TopK(2, jitter=0.1)(logits, key=key),
    )
    assert (noisy.logits.mean(), noisy.logits.std()) == (near(2, 0.01), near(0.5, 0.01))
    assert (jittered.logits.min(), jittered.logits.max()) == (near(1.8, 1e-3), near(2.2, 1e-3))
    assert torch.equal(noisy.clean_logits, logits)
    assert_close(noisy[:5], pm.TopK(2)(noisy.logits)[:5])
    assert torch.equal(noisy.logits, pm.TopK(2, noise=0.5)(logits, key=key).logits)
    assert not torch.equal(noisy.logits, pm.TopK(2, noise=0.5)(logits, key=other).logits)


class near:
    def __init__(self, value, distance):
        self.value, self.distance = value, distance

    def __eq__(self, tensor):
        return abs(float(tensor) - self.value) <= self.distance


def test_expert_choice(device):
    config = pm.MoEConfig(6, 5, 4, pm.ExpertChoice(1.5))
    params, x = random_params(config, device), randn(14, 6, device=device)
    mask = torch.arange(14, device=device) != 3
    y, routing = pm.moe(params, x, config, mask=mask)
    affinity, expected = (x @ params["router"]["weight"].T).softmax(-1), torch.zeros_like(x)
    for e in range(4):
        for t in [t for t in ranked(affinity[:, e]) if t != 3][: math.ceil(1.5 * 14 / 4)]:
            expected[t] += affinity[t, e] * oracle.expert(params["experts"], e, x[t])
    assert_close(y, expected)
    assert pm.routing_stats(routing).load.tolist() == [6] * 4


def test_a_subclass_of_expert_choice_may_keep_more_than_its_slots():
    class NoneLeftOut(pm.ExpertChoice):
        def __call__(self, logits, **options):
            routing = super().__call__(logits, **options)
            return routing._replace(kept=routing.kept | (torch.arange(4) == 0))

    config = pm.MoEConfig(6, 5, 4, NoneLeftOut(0.1))
    params, x = random_params(config), randn(14, 6)
    y, routing = pm.moe(params, x, config)
    assert y.any(-1).all()
    assert_close(y, pm.moe(params, x, config, router=lambda *_, **__: routing)[0])


def test_dropping_a_choice_in_place_does_not_mask_its_token():
    routing = pm.TopK(2)(randn(5, 4))
    routing.kept[:3] = False
    assert pm.routing_stats(routing).dropped == 6


def test_sinkhorn(device):
    logits = randn(64, 4, device=device) + torch.tensor([3.0, 1, 0, 0], device=device)
    plan = logits.exp()
    for _ in range(20):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
    routing = pm.Sinkhorn(1)(logits)
    assert routing.experts.flatten().tolist() == plan.argmax(1).tolist()
    assert_close(routing.weights, logits.softmax(1).gather(1, routing.experts))
    assert (
        pm.routing_stats(routing).load.max() < 24 < pm.routing_stats(pm.TopK(1)(logits)).load.max()
    )

    padded = torch.cat([logits, torch.full_like(logits, 9.0).triu(), logits[:1] * torch.nan])
    mask = (torch.arange(129, device=device) % 128) < 64  # The NaN token is not even masked.
    assert torch.equal(pm.Sinkhorn(1)(padded, mask=mask).experts[:64], routing.experts)


def test_hash_is_a_fixed_even_table_of_ids(device):
    ids = torch.arange(2000, device=device)
    table = pm.Hash(ids, 2, seed=5)(randn(2000, 4, device=device))
    assert table.weights.unique().tolist() == [0.5]
    assert (pm.routing_stats(table).load - 1000).abs().max() < 80
    assert not torch.equal(table.experts, pm.Hash(ids, 2)(table.logits).experts)
    for i in 0, 7, 1999:
        assert table.experts[i].tolist() == ranked(pm.uniform(pm.fold_in(pm.key(5), i), [4]))[:2]

    config, text = pm.MoEConfig(6, 5, 4, pm.TopK(2)), torch.tensor([[7, 3, 7], [0, 1999, 3]])
    x, router = randn(2, 3, 6, device=device), pm.Hash(text.to(device), 2, seed=5)
    routing = pm.moe(random_params(config, device), x, config, router=router)[1]
    assert torch.equal(routing.experts, table.experts[text])


def test_replay_repeats_choices_and_drops_with_new_weights(device):
    config = pm.MoEConfig(6, 5, 4, pm.TopK(2), capacity=3)
    params, (before, x) = random_params(config, device), randn(2, 2, 5, 6, device=device)
    recorded = pm.moe(params, before, config)[1]
    dropless = pm.MoEConfig(6, 5, 4, pm.Replay(recorded))
    y, routing = pm.moe(params, x, dropless)
    assert torch.equal(routing.kept, recorded.kept) and not routing.kept.all()
    assert_close(y, oracle.layer(params, x, 2, slots=3, chosen=recorded.experts.flatten(0, 1)))


def test_soft_moe(device):
    config = pm.MoEConfig(6, 5, 3, pm.Soft(slots=2), expert_bias=True)
    params, x = random_params(config, device), randn(3, 5, 6, device=device)
    mask = torch.arange(5, device=device) < torch.tensor([[5], [3], [0]], device=device)
    y, routing = pm.moe(params, x.where(mask[..., None], torch.nan), config, mask=mask)
    assert_close(y[0], oracle.soft(params, x[0], 2))
    assert_close(y[1, :3], oracle.soft(params, x[1, :3], 2))
    assert not y[~mask].any()
    assert_close(routing.weights.sum(-1), mask.double())


def test_soft_can_replace_a_router_for_a_call_or_be_replaced():
    configs = [pm.MoEConfig(6, 5, 3, router) for router in (pm.Soft(2), pm.TopK(2))]
    x, mask = randn(5, 6), torch.arange(5) < 4
    for wanted, other in configs, configs[::-1]:
        params = random_params(wanted)
        actual = pm.moe(params, x, other, mask=mask, router=wanted.router)
        assert_close(actual, pm.moe(params, x, wanted, mask=mask))


def test_bias_updates_even_out_a_skewed_load(device):
    logits = randn(512, 8, device=device) + torch.linspace(0, 2, 8, device=device)
    router, bias = pm.TopK(2, score="sigmoid"), torch.zeros(8, device=device)
    assert pm.routing_stats(router(logits)).load.max() > 2 * 128
    for _ in range(150):
        bias = pm.update_bias(bias, router(logits, bias=bias), 3e-3)
    assert (pm.routing_stats(router(logits, bias=bias)).load - 128).abs().max() < 16


ROUTERS = {
    "top-k": lambda ids: pm.TopK(3),
    "groups": lambda ids: pm.TopK(3, groups=3, keep_groups=2, noise=1.0, jitter=0.1),
    "expert choice": lambda ids: pm.ExpertChoice(),
    "sinkhorn": lambda ids: pm.Sinkhorn(3),
    "hash": lambda ids: pm.Hash(ids, 3),
}


@pytest.mark.parametrize("tokens", [0, 1, 50])
@pytest.mark.parametrize("name", ROUTERS)
def test_a_tokens_experts_are_distinct_whatever_the_logits(name, tokens, device):
    values = torch.tensor([0, 1, -1, math.inf, -math.inf, math.nan], device=device)
    logits, mask = values[torch.randint(6, (tokens, 6))], (torch.rand(tokens) < 0.8).to(device)
    router = ROUTERS[name](torch.arange(tokens, device=device))
    routing = router(logits, mask=mask, key=pm.key(0))
    for experts in routing.experts.tolist():
        assert len(set(experts) & set(range(6))) == len(experts)
    assert not routing.kept[~mask].any() and not routing.weights[~mask].any()
    assert torch.equal(routing.mask, mask)
