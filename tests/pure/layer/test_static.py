"""The dropless exchange with static shapes, and the steps that it lets a graph capture."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import puremoe as pm
from puremoe import P, Parallel
from puremoe.kernels.runtime.communication import Channel
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.matrix import autograd
from tests.ranks import on
from tests.transforms.recording import no_waits, recorded

CONFIG = pm.MoEConfig(dim=4, hidden=4, num_experts=4, router=pm.TopK(2))


def mapped_layer(mesh, layout, config=CONFIG):
    def layer(params, x):
        return pm.moe(params, x, config, axis=layout)[0]

    rows = P(layout.axes)
    return pm.shard_map(layer, mesh, in_specs=(pm.moe_specs(config, layout), rows), out_specs=rows)


def one_device(params, x):
    return oracle.layer(params, x, 2)


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Mesh: `moe` with `static=True`")
@on("simulated")
def test_under_a_transform(world, transform):
    layer = mapped_layer(world.mesh(ep=2), Parallel("ep", static=True))
    matrix.check(transform, layer, one_device, random_params(CONFIG), randn(4, 4))


@pytest.mark.parametrize(
    "layout",
    [
        Parallel(("a", "b"), static=True),
        Parallel(("a", "b"), static=True, chunks=2, hierarchical=True),
        Parallel("a", hidden="b", static=True, chunks=4),
    ],
    ids=repr,
)
@on()
def test_every_layout_gives_one_devices_gradients_and_reads_no_count(world, layout):
    params, x = random_params(CONFIG, world.device), randn(12, 4, device=world.device)
    x[:3] = x[0]  # All of the first rank's tokens need the same peers.
    with mock.patch.object(Channel, "ragged", side_effect=AssertionError):
        matrix.check("backward", mapped_layer(world.mesh(a=2, b=2), layout), one_device, params, x)


@on("gloo", "nccl", ranks=2)
def test_ranks_may_hold_unequal_numbers_of_tokens(world):
    mesh, layout = world.mesh(ep=2), Parallel("ep", static=True)
    params, specs = random_params(CONFIG, world.device), pm.moe_specs(CONFIG, "ep")

    def loss(params, x):
        return pm.psum(pm.moe(params, x, CONFIG, axis=layout)[0].sin().sum(), "ep")

    layouts = {"in_specs": (specs, P("ep")), "out_specs": specs, "local": True}
    step, x = pm.shard_map(torch.func.grad(loss), mesh, **layouts), randn(5, 4, device=world.device)
    expected = autograd(lambda params: one_device(params, x).sin().sum(), params)[0]
    for first in 2, 5:
        grads = step(pm.to_local(params, mesh, specs), x.tensor_split([first])[world.rank].clone())
        assert_close(pm.to_whole(grads, mesh, specs), expected)


@pytest.mark.parametrize("chunks", [1, 2])
@on("gloo", "nccl", ranks=2)
def test_a_captured_step_follows_the_routing_and_never_waits(world, chunks):
    mesh, layout, device = world.mesh(ep=2), Parallel("ep", chunks=chunks), world.device
    specs, adam = pm.moe_specs(CONFIG, layout), pm.adam(0.05, max_grad_norm=1.0)

    def loss(params, x):
        y, routing = pm.remat(lambda *a: pm.moe(*a, CONFIG, axis=layout))(params, x)
        return pm.pmean(y.square().mean(), "ep") + pm.balance_loss(routing), routing.experts

    def step(params, state, x):
        measured, grads = pm.value_and_grad(loss, has_aux=True)(params, x)
        return *adam.step(params, grads, state, donate=True), measured

    whole = pm.init_moe(pm.key(0), CONFIG, device=device)
    held = specs, pm.state_specs(adam.init(whole), specs)

    def start():
        params = {**whole, "router": {"weight": whole["router"]["weight"].clone()}}
        return pm.to_local((params, adam.init(params)), mesh, held)

    layouts = {"in_specs": (*held, P("ep")), "out_specs": (*held, (P(), P("ep")))}
    eager = pm.shard_map(step, mesh, local=True, check_replicated=False, **layouts)
    graphed = pm.cuda_graph(eager, donate=(0, 1))
    batches = [pm.to_local(x, mesh, P("ep")) for x in torch.randn(4, 16, 4).to(device)]
    plain, run, routings = start(), start(), set()
    with recorded(device) as recorder:
        for i, x in enumerate(batches):
            *plain, expected = eager(*plain, x)
            with (
                mock.patch.object(Channel, "ragged", side_effect=AssertionError),
                no_waits(device, i > 0),
            ):
                *run, found = graphed(*run, x)
            assert_close((run, found), (plain, expected))
            routings.add(str(found[1].tolist()))
    assert (recorder.captures, recorder.replays, len(routings)) == (1, 4, 4)


def within_rows(params, x, rows, k=2, experts_per_rank=2):
    """One rank's output and kept choices, if it may send so many rows to each rank."""
    probs = (x @ params["router"]["weight"].T).softmax(-1)
    choices, sent = [oracle.ranked(p)[:k] for p in probs], {}
    y, kept = [0 * token for token in x], torch.zeros(len(x), k, dtype=torch.bool)
    for choice in range(k):
        for t, token in enumerate(x):
            e = choices[t][choice]
            there = sent.setdefault(e // experts_per_rank, set())
            if t in there or len(there) < rows:
                there.add(t)
                weight, kept[t, choice] = probs[t, e] / probs[t, choices[t]].sum(), True
                y[t] = y[t] + weight * oracle.expert(params["experts"], e, token)
    return torch.stack(y), kept.to(x.device)


def on_a_budget(params, x):
    return [
        torch.cat(both)
        for both in zip(*[within_rows(params, own, 3) for own in x.chunk(2)], strict=True)
    ]


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Mesh: `moe` with a `budget` for each rank")
@on("simulated")
def test_a_budget_under_a_transform(world, transform):
    layer = mapped_layer(world.mesh(ep=2), Parallel("ep", budget=0.6))
    matrix.check(
        transform, layer, lambda *a: on_a_budget(*a)[0], random_params(CONFIG), randn(10, 4)
    )


@on(ranks=2)
def test_a_routing_shows_what_a_budget_dropped(world):
    layout = Parallel("ep", budget=0.5, chunks=2)
    params, x = random_params(CONFIG, world.device), randn(12, 4, device=world.device)

    def layer(params, x):
        y, routing = pm.moe(params, x, CONFIG, axis=layout)
        unlimited = pm.route(params, x, CONFIG, axis="ep")
        return y, routing.kept, pm.apply_experts(params, x, unlimited, CONFIG, axis=layout)

    specs = {"in_specs": (pm.moe_specs(CONFIG, layout), P("ep")), "out_specs": P("ep")}
    y, kept = on_a_budget(params, x)
    assert not kept.all()
    assert_close(pm.shard_map(layer, world.mesh(ep=2), **specs)(params, x), (y, kept, y))


def test_budgets_that_cannot_be_are_refused():
    for budget in 0, 1.5, float("nan"):
        with pytest.raises(ValueError, match="Parallel: budget is"):
            Parallel("ep", budget=budget)
    for config, message in [
        (pm.MoEConfig(4, 4, 4, pm.TopK(2), capacity=2), "both a capacity and a budget"),
        (pm.MoEConfig(4, 4, 4, pm.Soft()), "Soft drops nothing"),
    ]:
        layer = mapped_layer(pm.simulated_mesh(ep=2), Parallel("ep", budget=0.5), config)
        with pytest.raises(ValueError, match=message):
            layer(random_params(config), randn(4, 4))
