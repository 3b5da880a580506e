"""Losses and statistics over a whole mesh, and moving experts to even out its ranks."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.func import grad

import puremoe as pm
from puremoe import P, Parallel
from tests.helpers import randn, random_params
from tests.matrix import like
from tests.ranks import on

CONFIG = pm.MoEConfig(4, 4, 8, pm.TopK(2), expert_bias=True, gate=pm.LinearGate(bias=True))
LAYOUT = Parallel("ep", data="dp")


@on()
def test_losses_and_statistics_are_those_of_one_device(world):
    config = replace(CONFIG, router=pm.TopK(2, noise=0.5))
    params, x = random_params(config, world.device), randn(8, 3, 4, device=world.device)
    mask = (torch.arange(24).view(8, 3) > 7).to(world.device)  # The first rank has no real token.

    def measure(params, x, mask, axis=None):
        def loss(params):
            key = pm.key(1, device=world.device)
            routing = pm.moe(params, x, config, mask=mask, key=key, axis=axis)[1]
            losses = [
                pm.balance_loss(routing, axis=axis),
                pm.balance_loss(routing, axis=axis, per_sequence=True, choices="first"),
                pm.z_loss(routing, axis=axis),
                pm.load_importance_loss(routing, 0.5, axis=axis),
            ]
            bias = pm.update_bias(torch.zeros(8, device=world.device), routing, axis=axis)
            return sum(losses), (losses, pm.routing_stats(routing, axis=axis), bias)

        grads, rest = grad(loss, has_aux=True)(params)
        return grads["router"], rest

    specs = pm.moe_specs(config, LAYOUT), P(LAYOUT.axes), P(LAYOUT.axes), P()
    mapped = pm.shard_map(measure, world.mesh(dp=2, ep=2), in_specs=specs, out_specs=P())
    actual, expected = mapped(params, x, mask, LAYOUT), measure(params, x, mask)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@on("simulated", "gloo", ranks=2)
def test_ranks_that_lean_opposite_ways_are_balanced_together(world):
    def losses(probs):
        routing = pm.TopK(1)(probs.log())
        return pm.balance_loss(routing, axis="r"), pm.balance_loss(routing)[None]

    mapped = pm.shard_map(losses, world.mesh(r=2), in_specs=P("r"), out_specs=(P(), P("r")))
    together, alone = mapped(torch.tensor([[0.9, 0.1], [0.1, 0.9]]))
    assert together == pytest.approx(1.0) and alone.tolist() == pytest.approx([1.8, 1.8])


def busiest(load, ranks):
    return load.view(ranks, -1).sum(1).max().item()


def test_a_placement_is_near_the_best_that_there_is():
    for _ in range(30):
        load = (100 * torch.randn(8).exp()).long()
        order = pm.place_experts(load, 2, tolerance=0.0)
        halves = [load[list(half)].sum() for half in itertools.combinations(range(8), 4)]
        best = min(max(half, load.sum() - half) for half in halves)
        assert sorted(order.tolist()) == list(range(8))
        assert busiest(load[order], 2) <= min(busiest(load, 2), 1.1 * best)
    skewed = 1000 / torch.arange(8.0, 72.0)
    assert busiest(skewed, 8) > 2.5 * skewed.sum() / 8
    assert busiest(skewed[pm.place_experts(skewed, 8)], 8) <= 1.01 * skewed.sum() / 8
    for even in torch.zeros(4), torch.tensor([5, 1, 2, 4]):
        assert pm.place_experts(even, 2).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("gate", [CONFIG.gate, pm.CosineGate(8)], ids=["linear", "cosine"])
def test_moving_experts_changes_neither_the_function_nor_its_training(gate):
    config, adam, x = replace(CONFIG, gate=gate), pm.adamw(0.01), randn(16, 4)
    model = {"scale": randn(8, 4), "layer": random_params(config)}
    bias, order = 0.05 * randn(8), torch.randperm(8)

    def output(model, bias):
        return pm.moe(model["layer"], x * model["scale"].sum(0), config, bias=bias)[0]

    def train(model, state, bias):
        for _ in range(2):
            grads = grad(lambda model: output(model, bias).square().sum())(model)
            model, state = adam.step(model, grads, state)
        return model, state, bias

    before = train(model, adam.init(model), bias)
    orders = {"scale": None, "layer": order}
    moved = [
        pm.move_experts(*pair, config) for pair in zip(before, (orders, orders, order), strict=True)
    ]
    assert torch.equal(
        moved[0]["layer"]["experts"]["up"], before[0]["layer"]["experts"]["up"][order]
    )
    ours, theirs = train(*moved), train(*before)
    torch.testing.assert_close(output(*ours[::2]), output(*theirs[::2]), rtol=1e-9, atol=1e-9)


@on()
def test_experts_move_between_ranks(world):
    params, order = random_params(CONFIG, world.device), torch.randperm(8).to(world.device)
    state = pm.adam(0.1).init(params)._replace(mu=like(params, 1), nu=like(params, 2))
    specs = pm.moe_specs(CONFIG, Parallel("a", hidden="b"))
    finer = {"router": P("b"), "experts": P(("a", "b"))}
    for x, laid_out in (params, specs), (state, pm.OptimizerState(P(), finer, specs, P(), P())):

        def move(x, order, laid_out=laid_out):
            return pm.move_experts(x, order, CONFIG, specs=laid_out)

        mesh = world.mesh(a=2, b=2)
        moved = pm.shard_map(move, mesh, in_specs=(laid_out, P()), out_specs=laid_out)(x, order)
        expected = torch.utils._pytree.tree_map(lambda x: x[order] if x.ndim else x, x)
        torch.testing.assert_close(moved, expected, rtol=0, atol=0)


@on("gloo", ranks=2)
def test_ranks_must_agree_on_the_order(world):
    order = torch.arange(8).roll(world.rank)
    with pytest.raises(ValueError, match="move_experts: order is declared replicated"):
        world.mesh(ep=2).run(lambda: pm.move_experts(torch.ones(8), order, CONFIG), None)


def test_a_move_that_could_change_the_function_is_refused():
    params, order = random_params(CONFIG), torch.randperm(8)
    grouped = replace(CONFIG, router=pm.TopK(2, groups=2, keep_groups=1))
    router, gate = type("Own", (pm.TopK,), {})(2), type("Own", (pm.LinearGate,), {})()
    for args, message in [
        ((params, order, replace(CONFIG, router=router)), "may choose by an expert's number"),
        ((params, order, replace(CONFIG, gate=gate)), "which parameters of the gate"),
        ((params, order, grouped), "may choose by an expert's number"),
        ((params, order, replace(CONFIG, gate=lambda p, x: x)), "which parameters of the gate"),
        ((params, order.clamp(max=6), CONFIG), "must name each expert once"),
        (({"layer": params, "more": order}, order, CONFIG), "a tree of orders"),
        ((params, [order], CONFIG), "order is not a prefix"),
        ((torch.ones(4), order, CONFIG), r"x has shape \[4\] .* pass specs"),
    ]:
        with pytest.raises(ValueError, match=message):
            pm.move_experts(*args)
    with pytest.raises(ValueError, match="8 experts, which 3 ranks do not divide"):
        pm.place_experts(order, 3)
    with pytest.raises(ValueError, match="must be finite and not negative"):
        pm.place_experts(torch.tensor([1, torch.nan]), 2)
