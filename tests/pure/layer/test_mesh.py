"""The layer across ranks gives the outputs and gradients of a loop over tokens on one device."""

import random
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe import P, Parallel
from puremoe.kernels.runtime.communication import Channel
from tests import oracle
from tests.helpers import exact, randn, random_params
from tests.matrix import autograd, dot, like
from tests.ranks import on

BOTH = ("a", "b")
LAYOUTS = {
    "experts": Parallel(BOTH),
    "experts, other order": Parallel(("b", "a"), chunks=2),
    "experts and data": Parallel("b", data="a"),
    "data": Parallel(data=BOTH),
    "tokens copied": Parallel("a", hidden="b"),
    "weights gathered": Parallel("a", hidden="b", gather="b"),
    "in between": Parallel(hidden=BOTH, gather="b"),
    "hidden and data": Parallel(hidden="b", data="a", chunks=2),
    "some experts gathered": Parallel(BOTH, gather="b"),
    "no token moves": Parallel("a", hidden="b", gather=BOTH),
    "chunks": Parallel("a", hidden="b", chunks=3),
    "two levels": Parallel(BOTH, hierarchical=True),
    "two levels in chunks": Parallel("a", hidden="b", hierarchical=True, chunks=2),
}
CONFIG = pm.MoEConfig(dim=4, hidden=4, num_experts=8, router=pm.TopK(3), expert_bias=True)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10, check_device=False)


def on_ranks(mesh, config, layout, params, x, dy, mask=None, key=None):
    """The output, and the gradients as each rank takes them."""

    def local(params, x, dy, mask):
        options = {"mask": mask, "key": key, "axis": layout}
        y, pull = vjp(lambda p, x: pm.moe(p, x, config, **options)[0], params, x)
        return y, *pull(dy)

    specs, rows = pm.moe_specs(config, layout), P(layout.axes)
    mapped = pm.shard_map(
        local, mesh, in_specs=(specs, rows, rows, rows), out_specs=(rows, specs, rows)
    )
    return mapped(params, x, dy, mask)


def on_one_device(f, *args):
    params, x, dy = exact(args)
    return f(params, x), *autograd(lambda p, x: dot(f(p, x), dy), params, x)


def problem(world, config, *tokens):
    x = randn(*tokens, config.dim, device=world.device)
    return random_params(config, world.device), x, like(x, 1)


@cache
def solved(slots):
    """A problem for four ranks and the oracle's answer, with a capacity counted for each sender."""
    torch.manual_seed(0)
    x = randn(20, CONFIG.dim)
    args = random_params(CONFIG), x, like(x, 1)

    def whole(params, x):
        return torch.cat([oracle.layer(params, part, 3, slots=slots) for part in x.chunk(4)])

    return args, on_one_device(whole, *args)


def check_layout(world, name, slots):
    args, expected = solved(slots)
    args, config = tree_map(lambda x: x.to(world.device), args), replace(CONFIG, capacity=slots)
    close(on_ranks(world.mesh(a=2, b=2), config, LAYOUTS[name], *args), expected)


@pytest.mark.parametrize("slots", [None, 2])
@pytest.mark.parametrize("name", LAYOUTS)
@on("gloo")
def test_every_layout_gives_the_output_and_gradients_of_one_device(world, name, slots):
    check_layout(world, name, slots)


@pytest.mark.parametrize("slots", [None, 2])
@pytest.mark.parametrize("name", ["experts", "weights gathered", "chunks", "two levels in chunks"])
@on("simulated", "nccl")
def test_layouts_in_a_simulation_and_on_the_gpu(world, name, slots):
    check_layout(world, name, slots)


def raw_gradients(world, n):
    layouts = [Parallel("ep"), Parallel(hidden="ep"), Parallel(hidden="ep", gather="ep", chunks=2)]
    args = problem(world, CONFIG, 4, 3)
    expected = on_one_device(lambda p, x: oracle.layer(p, x, 3), *args)
    for layout in layouts:
        close(on_ranks(world.mesh(ep=n), CONFIG, layout, *args), expected)


@on("simulated", "gloo", "simulated-gpu", ranks=1)
def test_gradients_on_one_rank(world):
    raw_gradients(world, 1)


@on("gloo", "nccl", ranks=2)
def test_gradients_on_two_ranks(world):
    raw_gradients(world, 2)


@on("gloo")
def test_gradients_on_four_ranks(world):
    raw_gradients(world, 4)


def own_experts(params, rows, sizes):
    return pm.grouped_matmul(rows.sin(), params["w"], sizes)


def same_expert_twice(logits, **options):
    routing = pm.TopK(2)(logits, **options)
    return routing._replace(experts=routing.experts[:, :1].expand(-1, 2))


class Centred(pm.TopK):
    """It looks across tokens, which the router that it derives from does not."""

    def __call__(self, logits, *, mask=None, **options):
        mean = logits.where(mask[:, None], 0).sum(0) / mask.sum()
        return super().__call__(logits - mean, mask=mask, **options)


OPTIONS = {
    "before": {"weighting": "before"},
    "shared": {"shared_hidden": 3, "shared_gate": True, "gate": pm.CosineGate(4)},
    "three parts": {"activation": pm.Gated(lambda a, b, c: a * b.sin() * c, 3)},
    "ungated": {"activation": "gelu", "expert_bias": False},
    "one expert": {"num_experts": 1, "router": pm.TopK(1)},
    "own experts": {"expert_fn": own_experts},
    "noise": {"router": pm.TopK(2, noise=1.0, jitter=0.1)},
    "expert choice": {"router": pm.ExpertChoice(1.5)},
    "sinkhorn": {"router": pm.Sinkhorn(2, iterations=3)},
    "soft": {"router": pm.Soft(2)},
    "wrapped": {"router": lambda logits, **options: pm.Sinkhorn(2)(logits, **options)},
    "subclass": {"router": Centred(1)},
    "token rounding": {"router": pm.TokenRounding(2, tile=2)},
    "relu and nulls": {"router": pm.ReLU(), "null_experts": 2, "budget": 8.0},
    "twice": {"router": same_expert_twice},
}


@pytest.mark.parametrize("name", OPTIONS)
@on("gloo")
def test_every_option_of_the_layer_carries_over(world, name):
    config = replace(CONFIG, **OPTIONS[name])
    params, x, dy = problem(world, config, 4, 3)
    mask, layout = torch.arange(12).view(4, 3) % 5 > 0, Parallel("a", hidden="b", chunks=2)
    x[~mask] = torch.nan
    if name == "own experts":
        params["experts"], layout = {"w": randn(8, 4, 4)}, Parallel(BOTH, gather="b")
    if name == "one expert":
        layout = Parallel(hidden=BOTH)

    extras, mesh = {"mask": mask, "key": pm.key(3)}, world.mesh(a=2, b=2)
    expected = on_one_device(lambda p, x: pm.moe(p, x, config, **extras)[0], params, x, dy)
    for capacity in [None] if name == "soft" else [None, pm.Capacity(8.0)]:  # It drops nothing.
        roomy = replace(config, capacity=capacity)
        close(on_ranks(mesh, roomy, layout, params, x, dy, **extras), expected)


@pytest.mark.parametrize("tokens", [(5, 3), (5, 0), (0, 0)], ids=str)
@on("gloo", "nccl", ranks=2)
def test_ranks_with_unequal_tokens_that_all_go_to_rank_0(world, tokens):
    mesh, base = world.mesh(ep=2), replace(CONFIG, num_experts=4, router=pm.TopK(2))
    params, x, dy = problem(world, base, sum(tokens))
    x[:, 0], params["router"]["weight"][:2, 0] = 1, 30
    variants = [(None, 1), (None, 4), (2, 1), (pm.Capacity(1.0), 2)]
    for capacity, chunks in variants:
        config, layout = replace(base, capacity=capacity), Parallel("ep", chunks=chunks)
        specs = pm.moe_specs(config, layout)

        def whole(params, x, capacity=capacity):
            slots = [
                max(n // 2, 1) if isinstance(capacity, pm.Capacity) else capacity for n in tokens
            ]
            pieces = zip(x.split(tokens), slots, strict=True)
            return torch.cat([oracle.layer(params, x, 2, slots=n) for x, n in pieces])

        def local(params, x, config=config, layout=layout):
            y, pull = vjp(lambda p, x: pm.moe(p, x, config, axis=layout)[0], params, x)
            return y, *pull(dy.split(tokens)[world.rank])

        mine = pm.to_local(params, mesh, specs), x.split(tokens)[world.rank]
        actual = mesh.run(lambda: local(*mine), None)  # noqa: B023
        y, grads, dx = on_one_device(whole, params, x, dy)
        y, dx = y.split(tokens)[world.rank], dx.split(tokens)[world.rank]
        close(actual, (y, pm.to_local(grads, mesh, specs), dx))
        assert world.rank == 0 or not any(g.any() for g in tree_leaves(actual[1]["experts"]))


@on("gloo")
def test_random_layouts_on_ranks_with_random_numbers_of_tokens(world):
    mesh, draw = world.mesh(a=2, b=2), random.Random(0)
    for name in (
        "experts",
        "hidden and data",
        "no token moves",
        "two levels",
        "two levels in chunks",
    ):
        tokens = [draw.choice([0, 0, 1, 2, 7]) for _ in range(4)]
        config = replace(CONFIG, capacity=draw.choice([None, None, pm.Capacity(1.0)]))
        layout = replace(LAYOUTS[name], chunks=draw.choice([1, 3]))
        params, x, dy = problem(world, config, 2, sum(tokens))

        def loss(params, x, dy, config=config, axis=None):
            return (pm.moe(params, x, config, axis=axis)[0] * dy).sum()

        each, specs = vmap(grad(loss, (0, 1)), (None, 0, 0), -1), pm.moe_specs(config, layout)
        parts = list(zip(x.split(tokens, 1), dy.split(tokens, 1), strict=True))
        alone = [each(params, *part) for part in parts]
        summed = tree_map(lambda *shares: sum(shares), *[grads for grads, _ in alone])
        expected = pm.to_local(summed, mesh, specs), alone[world.rank][1]
        run = partial(each, pm.to_local(params, mesh, specs), *parts[world.rank], axis=layout)
        torch.testing.assert_close(mesh.run(run, None), expected, msg=f"{name}, {tokens}")


@on("gloo", ranks=2)
def test_a_router_that_sees_all_tokens_allows_unequal_ranks(world):
    config, mesh = replace(CONFIG, router=pm.ExpertChoice(1.5)), world.mesh(ep=2)
    params, x, _ = problem(world, config, 9)
    mine = pm.to_local(params, mesh, pm.moe_specs(config, "ep")), x.split([2, 7])[world.rank]
    y = mesh.run(lambda: pm.moe(*mine, config, axis="ep")[0], None)
    close(y, pm.moe(params, x, config)[0].split([2, 7])[world.rank])


@on("gloo")
def test_a_token_travels_once_to_each_rank_and_buffers_fit_what_arrives(world):
    seen = []

    def watched(params, rows, sizes):
        seen.append(len(rows))
        return own_experts(params, rows, sizes)

    config, mesh = replace(CONFIG, expert_fn=watched), world.mesh(ep=4)
    params, x = {**random_params(CONFIG), "experts": {"w": randn(8, 4, 4)}}, randn(4, 6, 4)
    owners = (x @ params["router"]["weight"].T).topk(3).indices // 2
    mine = pm.to_local(params, mesh, pm.moe_specs(config, "ep")), x[world.rank]
    with mock.patch.object(Channel, "ragged", autospec=True, side_effect=Channel.ragged) as ragged:
        mesh.run(lambda: pm.moe(*mine, config, axis="ep"), None)
    needed = (owners[..., None] == torch.arange(4)).any(2).sum(1)
    assert needed.sum() < owners.numel(), "no token has two experts on one rank"
    heights = [len(call.args[1]) for call in ragged.call_args_list]
    assert heights == [needed[world.rank].sum()] * 2 + [needed[:, world.rank].sum()]
    assert seen == [(owners == world.rank).sum()]


@on("simulated", "gloo", ranks=2)
def test_autocast_keeps_wide_gradients(world):
    params, x = tree_map(torch.Tensor.float, problem(world, CONFIG, 16)[:2])

    def loss(params, x, axis=None):
        with torch.autocast("cpu", torch.bfloat16):
            y = pm.moe(params, x, CONFIG, axis=axis)[0]
        assert y.dtype == torch.bfloat16
        return y.float().square().sum()

    specs = pm.moe_specs(CONFIG, "ep")
    laid_out = {"in_specs": (specs, P("ep")), "out_specs": specs}
    grads = pm.shard_map(lambda p, x: grad(loss)(p, x, "ep"), world.mesh(ep=2), **laid_out)(
        params, x
    )
    for ours, theirs in zip(tree_leaves(grads), tree_leaves(grad(loss)(params, x)), strict=True):
        assert ours.dtype == torch.float32 and (ours - theirs).norm() < 0.02 * theirs.norm()


def test_bad_layouts_are_refused():
    for options, message in [
        ({}, "there is no axis"),
        ({"experts": "a", "data": "a"}, 'axis "a" is used twice'),
        ({"experts": "a", "gather": "b"}, 'gather has "b"'),
        ({"experts": BOTH, "gather": "a"}, "only the last axes"),
        ({"experts": "a", "chunks": 0}, "chunks is 0"),
        ({"experts": "a", "hierarchical": True}, "two axes to cross"),
    ]:
        with pytest.raises(ValueError, match=message):
            Parallel(**options)
    with pytest.raises(ValueError, match="only expert_fn knows its hidden units"):
        pm.moe_specs(replace(CONFIG, expert_fn=own_experts), Parallel(hidden="a"))

    params, x = random_params(CONFIG), randn(6, 4)
    with pytest.raises(RuntimeError, match=r"moe: axis .* is used outside a mesh"):
        pm.moe(params, x, CONFIG, axis="ep")
    for axis, message in [
        ("three", 'has 8 rows, which mesh axis "three" of size 3 does not divide'),
        (Parallel(hidden="three"), "has 4 entries along dimension 2, which"),
        ("two", r'params\["experts"\]\["up"\] has shape \[8, 8, 4\], but must be \[4, 8, 4\]'),
        ("none", 'there is no axis "none"'),
    ]:
        with pytest.raises(ValueError, match=message):
            mesh = pm.simulated_mesh(two=2, three=3)
            mesh.run(lambda: pm.moe(params, x, CONFIG, axis=axis), None)  # noqa: B023
