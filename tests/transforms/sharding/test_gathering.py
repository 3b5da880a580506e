import weakref
from unittest import mock

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from puremoe.kernels.runtime.communication import Channel
from puremoe.pure.sharding import ahead
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.matrix import autograd, autograd_hvp, like, stack
from tests.ranks import on


def block(params, x):
    return x + (x @ params["up"] + params["bias"]).sin() @ params["down"]


def blocks(count, device="cpu", dim=4, hidden=3):
    """Four ranks divide no dimension of the bias."""
    shapes = {"up": (dim, hidden), "bias": (hidden,), "down": (hidden, dim)}
    return [
        {name: randn(*shape, device=device) / shape[0] for name, shape in shapes.items()}
        for _ in range(count)
    ]


def in_turn(f, params, x):
    for layer in params:
        x = f(layer, x)
    return x


def one_device(params, x):
    return in_turn(block, params, x).square().mean()


def test_specs_cut_the_first_dimension_that_fits_and_is_still_whole():
    mesh = pm.simulated_mesh(dp=2, ep=3, one=1)
    cases = [
        ((4, 6), None, P("dp")),
        ((3, 6), None, P(None, "dp")),
        ((3, 5), None, P()),
        ((), None, P()),
        ((6, 4), P("ep"), P("ep", "dp")),
        ((6, 5), P("ep"), P(("ep", "dp"))),
        ((6, 4), P("one"), P(("one", "dp"))),
        ((6, 4), P(None, "dp"), P(None, "dp")),
        ((6, 5), P("ep", parts={0: 2}), P("ep", parts={0: 2})),
    ]
    shapes, given, expected = map(list, zip(*cases, strict=True))
    leaves = [torch.empty(shape, device="meta") for shape in shapes]
    assert pm.shard_specs(leaves, mesh, "dp", specs=given) == expected
    with pytest.raises(ValueError, match='shard_specs: there is no axis "tp"'):
        pm.shard_specs(leaves, mesh, "tp")


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Mesh: `gathered`")
@on("simulated")
def test_under_a_transform(world, transform):
    from_outside(world, transform)


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["backward", "second_order", "vmap_of_grad"])
@on("gloo", "nccl", ranks=2)
def test_real_ranks_under_a_transform(world, transform):
    from_outside(world, transform)


def from_outside(world, transform):
    mesh, (params,) = world.mesh(dp=2), blocks(1, world.device)
    specs = pm.shard_specs(params, mesh, "dp")
    layout = {"in_specs": (specs, P("dp")), "out_specs": P("dp")}
    mapped = pm.shard_map(pm.gathered(block, specs, "dp"), mesh, **layout)
    matrix.check(transform, mapped, block, params, randn(4, 4, device=world.device))


@pytest.mark.transforms
@pytest.mark.parametrize("rows", [P(("dp", "fs")), P("dp"), P()], ids=str)
@on()
def test_derivatives_on_each_rank_are_one_devices_wherever_the_data_varies(world, rows):
    mesh, params = world.mesh(dp=2, fs=2), blocks(2, world.device)
    x, specs = randn(8, 4, device=world.device), pm.shard_specs(params, mesh, ("dp", "fs"))
    direction = like(params, 1)

    def loss(params, x):
        run = pm.gathered(block, specs[0], ("dp", "fs"), order=params)
        mine = in_turn(run, params, x).square().mean()
        return pm.pmean(mine, rows.axes) if rows.axes else mine

    def derivatives(params, x, direction):
        curvature = jvp(lambda p: grad(loss)(p, x), (params,), (direction,))[1]
        both = vmap(grad(loss), (None, 0), -1)(params, torch.stack([x, 2 * x]))
        return pm.value_and_grad(loss)(params, x), curvature, both

    layout = {"in_specs": (specs, rows, specs), "out_specs": ((P(), specs), specs, specs)}
    expected = (
        (one_device(params, x), autograd(one_device, params, x)[0]),
        autograd_hvp(lambda p: one_device(p, x), (params,), (direction,))[0],
        stack([autograd(one_device, params, y)[0] for y in (x, 2 * x)], -1),
    )
    assert_close(pm.shard_map(derivatives, mesh, **layout)(params, x, direction), expected)


@pytest.mark.transforms
def test_a_compiled_gradient():
    mesh, params, x = pm.simulated_mesh(dp=2), blocks(1), randn(4, 4)
    specs = pm.shard_specs(params, mesh, "dp")

    def loss(params, x):
        run = pm.gathered(block, specs[0], "dp", order=params)
        return pm.pmean(in_turn(run, params, x).square().mean(), "dp")

    mapped = pm.shard_map(grad(loss), mesh, in_specs=(specs, P("dp")), out_specs=specs)
    assert_close(matrix.compiled(mapped)(params, x), autograd(one_device, params, x)[0])


def test_cuts_along_other_axes_stay():
    config, layout = pm.MoEConfig(3, 4, 3, pm.TopK(2)), pm.Parallel(hidden="tp", data="dp")
    mesh, params, x = pm.simulated_mesh(dp=2, tp=2), random_params(config), randn(8, 3)
    specs = pm.shard_specs(params, mesh, "dp", specs=pm.moe_specs(config, layout))
    assert specs["experts"]["up"] == P(None, ("tp", "dp"), parts={1: 2})
    layer = pm.gathered(lambda p, x: pm.moe(p, x, config, axis=layout)[0], specs, "dp")
    mapped = pm.shard_map(layer, mesh, in_specs=(specs, P(layout.axes)), out_specs=P(layout.axes))
    matrix.check("grad", mapped, lambda p, x: oracle.layer(p, x, 2), params, x)


@on("gloo", "nccl", ranks=2)
def test_the_next_gather_sets_off_before_a_block_runs_and_none_is_kept(world):
    mesh, params = world.mesh(dp=2), blocks(3, world.device, 256, 258)
    x, specs = randn(4, 256, device=world.device), pm.shard_specs(params, mesh, "dp")
    events, wholes, gather = [], [], Channel.gather

    def noted(ranks, x, label, waits=None):
        rows = gather(ranks, x, label, waits)
        if x.ndim == 2:
            events.append("waits" if waits is None else "ahead")
            wholes.append(weakref.ref(rows.untyped_storage()))
        return rows

    def counted(params, x):
        events.append(sum(held() is not None for held in wholes))
        return block(params, x)

    def loss(params, x):
        run = pm.gathered(counted, specs[0], "dp", order=params)
        return pm.pmean(in_turn(run, params, x).square().mean(), "dp")

    layout = {"in_specs": (specs, P("dp")), "out_specs": (P(), specs), "local": True}
    step = pm.shard_map(pm.value_and_grad(loss), mesh, **layout)
    with mock.patch.object(Channel, "gather", noted):
        _, grads = step(*pm.to_local((params, x), mesh, layout["in_specs"]))
    # Two matrices a block. Each pass waits for its first block only, and holds two at most.
    assert events == 2 * ["waits", "waits", "ahead", "ahead", 4, "ahead", "ahead", 4, 2]
    assert not ahead._under_way
    assert_close(pm.to_whole(grads, mesh, specs), autograd(one_device, params, x)[0])


@on("gloo", ranks=2)
def test_a_shard_that_changes_after_it_has_set_off_is_gathered_anew(world):
    mesh, weights, x = world.mesh(dp=2), list(randn(2, 512, 256)), randn(3, 512)

    def f(weights, x):
        run = pm.gathered(lambda w, x: x @ w, P("dp"), "dp", order=weights)
        first = run(weights[0], x)
        weights[1].mul_(2)
        return first + run(weights[1], x)

    found = pm.shard_map(f, mesh, in_specs=(P("dp"), P()), out_specs=P())(weights, x)
    assert_close(found, x @ (weights[0] + 2 * weights[1]))
    assert not ahead._under_way


@pytest.mark.parametrize(
    ("given", "told", "message"),
    [
        (P(), P("a"), "is whole already"),
        (P(("a", "b")), P(("a", "b")), "only the last axes that cut a dimension"),
        (P("a"), P("c"), 'there is no axis "c"'),
    ],
)
def test_specs_that_cannot_be_followed_are_refused(given, told, message):
    f, mesh = pm.gathered(torch.sum, told, "a"), pm.simulated_mesh(a=2, b=2)
    with pytest.raises(ValueError, match=f"gathered: params has spec .*{message}"):
        pm.shard_map(f, mesh, in_specs=given, out_specs=P())(torch.ones(4))


def test_a_loss_that_varies_gives_the_gradient_of_the_sum_or_raises():
    mesh, (params,), x = pm.simulated_mesh(dp=2), blocks(1), randn(4, 4)
    specs = pm.shard_specs(params, mesh, "dp")

    def gradient(f, rows):
        step = grad(matrix.scalar(pm.gathered(f, specs, "dp")))
        return pm.shard_map(step, mesh, in_specs=(specs, rows), out_specs=specs)(params, x)

    assert_close(gradient(block, P("dp")), autograd(matrix.scalar(block), params, x)[0])
    with pytest.raises(ValueError, match="Take the pmean or the psum of the whole loss"):
        gradient(lambda params, x: block(params, x + pm.axis_index("dp")), P())
