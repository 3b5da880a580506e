import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import puremoe as pm
from tests.damage import memory_cap
from tests.helpers import randn, random_params


def queued(routing, limit, priority, group_size, tickets):
    """The queue rule, one assignment at a time."""
    experts, kept = routing.experts.tolist(), routing.kept.tolist()
    slots = [[-1] * len(row) for row in experts]
    for first in range(0, len(experts), group_size):
        tokens = range(first, first + group_size)
        if priority == "score":
            tokens = sorted(tokens, key=lambda t: -routing.probs[t].max())
        line = [(t, c) for c in range(len(experts[0])) for t in tokens if kept[t][c]]
        for e in range(routing.logits.shape[-1]):
            queue = [(t, c) for t, c in line if experts[t][c] == e]
            if priority == "lottery":
                winners = sorted(queue, key=lambda entry: -tickets[entry[0], e])[:limit]
                queue = [entry for entry in queue if entry in winners]
            for slot, (t, c) in enumerate(queue[:limit]):
                slots[t][c] = slot
    return slots


@pytest.mark.parametrize("priority", ["position", "score", "lottery"])
@pytest.mark.parametrize("seed", range(6))
def test_the_queue_rule(seed, priority, device):
    draw = random.Random(seed)
    groups, size, k, limit = draw.randint(1, 3), draw.randint(1, 12), draw.randint(1, 3), seed
    mask = (torch.rand(groups * size) < 0.8).to(device)
    routing = pm.TopK(k)(randn(len(mask), 4, device=device), mask=mask)
    capacity = pm.Capacity(slots=limit, priority=priority, group_size=size if groups > 1 else None)
    tickets = torch.rand_like(routing.logits) if priority == "lottery" else None
    slots = pm.queue_slots(routing, capacity, tickets=tickets)
    assert slots.tolist() == queued(routing, limit, priority, size, tickets)

    weights, taken = pm.dense_dispatch(routing, capacity, tickets=tickets)
    assert weights.shape == (len(mask), 4, limit) and taken.sum() == (slots >= 0).sum()
    for t, c in (slots >= 0).nonzero().tolist():
        assert weights[t, routing.experts[t, c], slots[t, c]] == routing.weights[t, c]

    # No expert passes its capacity in any group, and none drops what it has room for.
    kept = pm.plan(routing, capacity=capacity, key=pm.key(seed)).kept
    cells = torch.arange(len(mask), device=device)[:, None] // size * 4 + routing.experts
    demand, load = (Counter(cells[flags].tolist()) for flags in (routing.kept, kept))
    assert all(load[cell] == min(count, limit) for cell, count in demand.items())


def test_a_lottery_is_fair():
    routing, capacity = pm.TopK(1)(torch.zeros(8, 2)), pm.Capacity(slots=2, priority="lottery")
    draw = torch.func.vmap(lambda key: pm.plan(routing, capacity=capacity, key=key).kept)
    assert (draw(pm.split(pm.key(0), 2000)).double().mean(0) - 0.25).abs().max() < 0.04


@pytest.mark.parametrize("factor", [0.3, 1.0, 1.25])
def test_both_libraries_formulas(factor):
    for tokens, count, k in (1, 4, 1), (27, 4, 2), (100, 7, 3):
        tutel = k * int(factor * math.ceil(tokens / count))
        colossal = int(k * factor * tokens / count)
        ours = pm.Capacity(factor, per_choice=True, multiple=3, minimum=0)
        assert ours.per_expert(tokens, count, k) == math.ceil(tutel / 3) * 3
        ours = pm.Capacity(factor, multiple=2, minimum=5)
        assert ours.per_expert(tokens, count, k) == max(colossal + colossal % 2, 5)


@pytest.mark.parametrize("slots", [2, 0])
def test_dropped_tokens_give_exactly_zero_and_take_no_rows(slots, backend):
    config = pm.MoEConfig(4, 4, 3, pm.TopK(1), capacity=slots, expert_bias=True)
    params = random_params(config, backend)
    params["router"]["weight"].zero_()
    y, routing = pm.moe(params, randn(1, 4, 4, device=backend), config)
    assert y[0].any(-1).tolist() == routing.kept.flatten().tolist() == [t < slots for t in range(4)]
    stats = pm.routing_stats(routing)
    assert (stats.dropped, stats.dropped_fraction) == (4 - slots, 1 - slots / 4)
    assert pm.plan(routing).sizes.tolist() == [slots, 0, 0]


def test_masked_tokens_take_no_capacity():
    routing = pm.TopK(1)(torch.zeros(4, 2), mask=torch.tensor([False, False, True, True]))
    assert pm.plan(routing, capacity=2).kept.flatten().tolist() == [False, False, True, True]


@pytest.mark.transforms
@pytest.mark.parametrize("length", [4, 6])
def test_a_capacity_for_each_sequence_is_that_of_each_alone(length):
    each, alone = pm.Capacity(0.75, per_sequence=True), pm.Capacity(0.75)
    config, single = (pm.MoEConfig(8, 8, 4, pm.TopK(2), capacity=c) for c in (each, alone))
    params, x = pm.init_moe(pm.key(0), config), torch.randn(3, length, 8)
    expected, routing = torch.func.vmap(lambda row: pm.moe(params, row, single))(x)
    assert not routing.kept.all()
    torch.testing.assert_close(pm.moe(params, x, config)[0], expected)

    chosen = pm.TopK(2)(routing.logits)
    assert pm.plan(chosen, capacity=each).kept.equal(routing.kept)
    dense = torch.func.vmap(lambda row: pm.dense_dispatch(row, alone))(chosen)
    torch.testing.assert_close(pm.dense_dispatch(chosen, each), dense)
    with pytest.raises(ValueError, match="group_size and per_sequence are both set"):
        pm.Capacity(1, group_size=2, per_sequence=True)


VAST = [
    pm.Capacity(1e30),
    pm.Capacity(1e308, per_choice=True, priority="lottery"),
    pm.Capacity(slots=10**30),
    pm.Capacity(1.0, minimum=10**30),
    pm.Capacity(1.0, multiple=10**30, group_size=2),
]


@pytest.mark.parametrize("capacity", VAST, ids=range(len(VAST)))
def test_a_vast_capacity_drops_nothing_and_takes_no_memory(capacity):
    dropless = pm.MoEConfig(8, 6, 4, pm.TopK(2))
    params, x, config = random_params(dropless), randn(12, 8), replace(dropless, capacity=capacity)
    expected, routing = pm.moe(params, x, dropless)
    spread = pm.shard_map(
        lambda params, x: pm.moe(params, x, config, key=pm.key(0), axis="ep")[0],
        pm.simulated_mesh(ep=2),
        in_specs=(pm.moe_specs(config, "ep"), pm.P("ep")),
        out_specs=pm.P("ep"),
    )
    with memory_cap():
        torch.testing.assert_close(pm.moe(params, x, config, key=pm.key(0))[0], expected)
        torch.testing.assert_close(spread(params, x), expected)
        with pytest.raises(ValueError, match="far more slots than"):
            pm.dense_dispatch(routing, capacity, key=pm.key(0))
