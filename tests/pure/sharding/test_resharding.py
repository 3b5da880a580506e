import itertools
import random
from unittest import mock

import pytest
import torch
from torch.func import vjp

import puremoe as pm
from puremoe import P
from puremoe.kernels.runtime.communication import Channel
from tests.matrix import check, each_transform
from tests.ranks import on


def layouts(axes, ndim, *, ordered=False):
    """Every spec; if `ordered`, only those with a dimension's axes in the mesh's order."""
    found = {}
    for order in [axes] if ordered else itertools.permutations(axes):
        for dims in itertools.product(range(-1, ndim), repeat=len(axes)):
            where = dict(zip(order, dims, strict=True))
            found[P(*(tuple(a for a in order if where[a] == d) for d in range(ndim)))] = None
    return list(found)


def blocks(x, mesh, spec):
    """Each rank's shard, cut by hand."""
    for place in itertools.product(*map(range, mesh.shape.values())):
        block, index = x, dict(zip(mesh.shape, place, strict=True))
        for dim, axes in enumerate(spec.dims):
            for axis in axes:
                block = block.chunk(mesh.shape[axis], dim)[index[axis]]
        yield block


def check_pairs(mesh, x, pairs):
    """Each rank ends with the right block, and so does the gradient on its way back."""
    g, ranks = x.flip(0) + 1, P(tuple(mesh.shape))
    for source, target in pairs:

        def both_ways(x, g, source=source, target=target):
            y, pullback = vjp(lambda x: pm.reshard(x, source, target), x)
            return y[None], pullback(g)[0][None]

        xs, gs = ([torch.stack(list(blocks(t, mesh, s))) for s in (source, target)] for t in (x, g))
        actual = pm.shard_map(both_ways, mesh, in_specs=(source, target), out_specs=ranks)(x, g)
        assert torch.equal(actual[0], xs[1]), (source, target)
        assert torch.equal(actual[1], gs[0]), (source, target)


@on()
def test_all_81_pairs_of_layouts_of_a_matrix(world):
    pairs = list(itertools.product(layouts("ab", 2, ordered=True), repeat=2))
    assert len(pairs) == 81
    pairs += [(P(("b", "a")), P(("a", "b"))), (P("a", "b"), P(None, ("b", "a")))]
    check_pairs(world.mesh(a=2, b=2), torch.randn(4, 8).to(world.device), pairs)


@on("simulated", "gloo")
def test_a_sample_of_layouts_on_three_axes(world):
    specs, chooser = layouts("abc", 3), random.Random(0)
    pairs = [chooser.sample(specs, 2) for _ in range(8 if world.real else 24)]
    mesh = world.mesh(a=2, b=1, c=2) if world.real else world.mesh(a=2, b=3, c=2)
    check_pairs(mesh, torch.randn(12, 12, 12), pairs)


def test_a_plan_never_cuts_a_dimension_that_does_not_divide():
    pairs = itertools.product([P("a"), P("b"), P(None, "a"), P("b", "a"), P("a", "b")], repeat=2)
    check_pairs(pm.simulated_mesh(a=2, b=2), torch.randn(2, 2, 3), pairs)


def test_axes_that_no_spec_names_may_vary():
    x = torch.randn(2, 4, 4)
    moved = pm.shard_map(
        lambda x: pm.reshard(
            {"x": x[0], "n": 3}, {"x": P("a"), "n": None}, {"x": P(None, "a"), "n": None}
        )["x"][None],
        pm.simulated_mesh(dp=2, a=2),
        in_specs=P("dp", "a"),
        out_specs=P("dp", None, "a"),
    )
    assert torch.equal(moved(x), x)


@each_transform
@pytest.mark.covers("Mesh: `reshard`")
def test_under_transforms(transform):
    source, target = P("a"), P("b", "a")
    f = pm.shard_map(
        lambda x, y: pm.reshard(x, source, target) * y,
        pm.simulated_mesh(a=2, b=2),
        in_specs=(source, target),
        out_specs=target,
    )
    check(transform, f, torch.mul, torch.randn(4, 4).double(), torch.randn(4, 4).double())


def test_plans_against_the_bytes_that_ranks_lack():
    mesh, entries = pm.simulated_mesh(a=2, b=2), torch.arange(64).view(8, 8)

    def lacking(source, target):
        pairs = zip(blocks(entries, mesh, source), blocks(entries, mesh, target), strict=True)
        return (
            sum(
                4 * (~torch.isin(needs.flatten(), has.flatten())).sum().item()
                for has, needs in pairs
            )
            / 4
        )

    def cost(source, target):
        return pm.reshard_plan((8, 8), mesh, source, target).bytes

    specs = layouts("ab", 2)
    for source, target in itertools.product(specs, repeat=2):
        assert cost(source, target) >= lacking(source, target)
        assert all(cost(source, target) <= cost(source, s) + cost(s, target) for s in specs)
    # Gathering and cutting afresh would move two to six times as much in these.
    for pair in [(P("a"), P(None, "a")), (P("a", "b"), P("b", "a")), (P("a"), P("b", "a"))]:
        assert cost(*pair) == lacking(*pair)


@on("gloo")
def test_a_plan_states_the_bytes_that_really_move(world):
    mesh, x = world.mesh(a=2, b=2), torch.randn(8, 8)

    def received(call):
        channel, _, out, _, *splits = call.args
        own = splits[0][channel.group.rank()] if splits else out.nbytes // channel.size
        return out.nbytes - own

    for source, target in [(P("a"), P("b")), (P("a", "b"), P()), (P(("a", "b")), P("b", "a"))]:
        with mock.patch.object(Channel, "_call", autospec=True, side_effect=Channel._call) as spy:
            mesh.run(lambda s=source, t=target: pm.reshard(pm.to_local(x, mesh, s), s, t), None)
        total = torch.tensor(sum(map(received, spy.call_args_list)))
        torch.distributed.all_reduce(total)
        assert total / 4 == pm.reshard_plan(x.shape, mesh, source, target).bytes


def test_a_plan_prints():
    assert str(pm.reshard_plan((64, 64), pm.simulated_mesh(a=2, b=2), P("a"), P("b", "a"))) == (
        'from P("a"), 2,048 bytes a rank\n'
        '  shard over b to P("a", "b"): 0 bytes\n'
        '  ppermute over a x b to P("b", "a"): 2,048 bytes'
    )


def test_errors():
    mesh, x = pm.simulated_mesh(a=2, b=2), {"w": torch.zeros(4, 3)}
    for target, message in [
        (P(None, "b"), r'x\["w"\] has 3 entries along dimension 1, which mesh axis "b" of size 2'),
        (P("c"), r'x\["w"\] has spec P\("c"\), but there is no axis "c"'),
        (P("a", "a"), 'uses mesh axis "a" twice'),
    ]:
        with pytest.raises(ValueError, match=message):
            mesh.run(lambda target=target: pm.reshard(x, P(), target), None)
    with pytest.raises(RuntimeError, match="outside a mesh"):
        pm.reshard(x, P(), P("a"))
