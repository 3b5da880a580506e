import math

import pytest
import torch
from torch.func import grad

import puremoe as pm
from tests import oracle
from tests.helpers import randn
from tests.matrix import check, each_transform

assert_close = torch.testing.assert_close

MEASURES = {
    "balance": pm.balance_loss,
    "first": lambda routing: pm.balance_loss(routing, choices="first"),
    "relative": lambda routing: pm.balance_loss(routing, relative=True),
    "per sequence": lambda routing: pm.balance_loss(routing, per_sequence=True),
    "z": pm.z_loss,
    "load and importance": lambda routing: pm.load_importance_loss(routing, 0.5),
    "entropy": lambda routing: pm.routing_stats(routing).entropy,
    "dropped": lambda routing: (
        pm.routing_stats(routing).dropped_fraction + 0 * routing.logits.sum()
    ),
}


def balance(logits, counted, k=2, relative=False):
    shares, means = [0] * logits.shape[-1], 0
    for z in logits:
        chosen, probs = oracle.ranked(z)[:k], z.softmax(0)
        means = means + probs / (probs[chosen].sum() if relative else 1) / len(logits)
        for e in chosen[:counted]:
            shares[e] += 1 / (counted * len(logits))
    return len(shares) * (logits.new_tensor(shares) * means).sum()


def load_and_importance(clean, noisy, sigma):
    threshold = noisy.sort().values[:, -2:-1]
    load = (1 - torch.distributions.Normal(0.0, sigma).cdf(threshold - clean)).sum(0)
    return sum(v.var() / (v.mean() ** 2 + 1e-10) for v in (clean.softmax(1).sum(0), load)) / 2


@each_transform
@pytest.mark.covers("Losses: balance, load and importance, z, entropy")
def test_against_their_formulas_under_every_transform(transform, device):
    def losses(clean, noise):
        routing = pm.TopK(2)(clean + noise)._replace(clean_logits=clean)
        return torch.stack([f(routing) for name, f in MEASURES.items() if name != "dropped"])

    def formulas(clean, noise):
        sequences = clean + noise
        z = sequences.flatten(0, 1)
        return torch.stack(
            [
                balance(z, 2),
                balance(z, 1),
                balance(z, 2, relative=True),
                sum(balance(sequence, 2) for sequence in sequences) / len(sequences),
                z.exp().sum(1).log().square().mean(),
                load_and_importance(clean.flatten(0, 1), z, 0.5),
                -(z.softmax(1) * z.log_softmax(1)).sum(1).mean(),
            ]
        )

    check(transform, losses, formulas, *randn(2, 2, 3, 4, device=device))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("k", [1, 2, 4])
def test_balance_is_one_for_uniform_routing(k, score):
    logits = torch.stack([torch.arange(4.0).roll(i) for i in range(4)])
    assert_close(pm.balance_loss(pm.TopK(k, score=score)(logits)), torch.tensor(1.0))


def by_hand(logits, mask):
    """A user's routing, which has left its padding as it was."""
    experts, weights, kept, *_ = pm.TopK(2)(logits, mask=mask)
    return pm.Routing(experts.where(kept, -1), weights, kept, logits, mask=mask)


@pytest.mark.parametrize("router", [pm.TopK(2), by_hand])
@pytest.mark.parametrize("name", [name for name in MEASURES if name != "dropped"])
def test_masked_tokens_do_not_count(name, router, device):
    real = randn(1, 5, 4, device=device)
    padded = torch.full((2, 7, 4), math.nan).to(real)
    padded[0, :5], mask = real[0], torch.zeros(2, 7, dtype=torch.bool, device=device)
    mask[0, :5] = True
    slopes, value = torch.func.grad_and_value(lambda z: MEASURES[name](router(z, mask=mask)))(
        padded
    )
    expected = torch.func.grad_and_value(lambda z: MEASURES[name](pm.TopK(2)(z)))(real)
    assert_close((slopes[:1, :5], value), expected)
    assert not slopes[~mask].any()


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("name", MEASURES)
def test_with_no_real_tokens_everything_is_zero(name, tokens, device):
    logits = torch.full((2, tokens, 4), math.nan, device=device)
    mask = torch.zeros(2, tokens, dtype=torch.bool, device=device)
    slopes, value = torch.func.grad_and_value(lambda z: MEASURES[name](pm.TopK(2)(z, mask=mask)))(
        logits
    )
    assert value == 0 and not slopes.any()


@pytest.mark.parametrize("name", [name for name in MEASURES if name != "dropped"])
def test_hessian_vector_products_in_float32(name):
    slope = grad(lambda z: MEASURES[name](pm.TopK(2)(z)))
    logits, direction = randn(2, 2, 5, 4)
    actual = torch.func.jvp(slope, (logits.float(),), (direction.float(),))[1]
    assert_close(actual, torch.func.jvp(slope, (logits,), (direction,))[1].float())


def test_a_routing_in_16_bits_is_summed_in_float32():
    logits = randn(2048, 4, dtype=torch.float16)
    exact = pm.TopK(2)(logits)
    narrow = exact._replace(logits=logits, probs=exact.probs.half(), clean_logits=logits)
    assert_close(pm.balance_loss(narrow), pm.balance_loss(exact), atol=0, rtol=1e-4)
    assert_close(*(pm.load_importance_loss(r, 0.5) for r in (narrow, exact)), atol=0, rtol=0)


def test_balance_does_not_grow_with_repeated_micro_batches():
    x, weight = randn(6, 5), randn(4, 5)

    def slope(repeats):
        return grad(lambda w: pm.balance_loss(pm.TopK(2)(x.repeat(repeats, 1) @ w.T)))(weight)

    assert_close(slope(4), slope(1))


def test_statistics():
    logits = torch.tensor([[0.0, -math.inf], [0.0, 0.0], [0.0, -math.inf], [-math.inf, 0.0]])
    routing = pm.TopK(1)(logits, mask=torch.tensor([True, True, True, False]))
    stats = pm.routing_stats(routing._replace(kept=pm.plan(routing, capacity=2).kept))
    assert (stats.load.tolist(), stats.demand.tolist(), stats.dropped) == ([2, 0], [3, 0], 1)
    assert_close(torch.stack(stats[3:]), torch.tensor([1 / 3, math.log(2) / 3]))
