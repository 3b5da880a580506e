from typing import NamedTuple

import pytest
import torch
from torch.func import grad, jvp

import puremoe as pm
from puremoe import P
from tests.matrix import autograd, autograd_hvp, dual_tangent, like
from tests.ranks import on

SPECS = {"scale": P(), "up": P(None, "tp"), "down": P("tp")}


def mlp_inputs(device):
    shapes = {"scale": (3,), "up": (3, 8), "down": (8, 3)}
    params = {name: torch.randn(shape).double().to(device) for name, shape in shapes.items()}
    return params, torch.randn(8, 3).double().to(device)


def one_device(p, x):
    return (((x * p["scale"]) @ p["up"]).tanh() @ p["down"]).sin().sum()


def tensor_parallel(p, x):
    p = pm.pvary(p, "dp")
    hidden = (pm.pvary(x * p["scale"], "tp") @ p["up"]).tanh()
    return pm.psum(pm.psum(hidden @ p["down"], "tp").sin().sum(), "dp")


def sequence_parallel(p, x):
    p = pm.pvary(p, "dp")
    hidden = (pm.all_gather(x * pm.pvary(p["scale"], "tp"), "tp", dim=0) @ p["up"]).tanh()
    return pm.psum(pm.psum_scatter(hidden @ p["down"], "tp", dim=0).sin().sum(), ("dp", "tp"))


@pytest.mark.transforms
@pytest.mark.parametrize("split", ["tensor", "sequence"])
@on()
def test_a_parallel_mlp_has_the_derivatives_of_one_device(world, split):
    mesh, args = world.mesh(dp=2, tp=2), mlp_inputs(world.device)
    loss = tensor_parallel if split == "tensor" else sequence_parallel
    specs, direction = (SPECS, P("dp") if split == "tensor" else P(("dp", "tp"))), like(args, 1)

    def derivatives(loss, args, direction):
        return jvp(grad(loss, (0, 1)), args, direction)

    inside = pm.shard_map(
        lambda *xs: derivatives(loss, *xs), mesh, in_specs=(specs, specs), out_specs=(specs, specs)
    )
    mapped = pm.shard_map(loss, mesh, in_specs=specs, out_specs=P())
    expected = autograd(one_device, *args), autograd_hvp(one_device, args, direction)
    for actual in (inside(args, direction), derivatives(mapped, args, direction)):
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@on()
def test_training_on_local_shards_equals_one_device(world):
    mesh, (params, x) = world.mesh(dp=2, tp=2), mlp_inputs(world.device)

    def sgd(loss):
        return lambda p, x: {k: p[k] - 0.1 * g for k, g in grad(loss)(p, x).items()}

    specs = SPECS, P("dp")
    step = pm.shard_map(sgd(tensor_parallel), mesh, in_specs=specs, out_specs=SPECS, local=True)
    shards, tokens = pm.to_local((params, x), mesh, specs)
    for _ in range(3):
        shards, params = step(shards, tokens), sgd(one_device)(params, x)
    assert shards["up"].shape == ((3, 4) if world.real else (3, 8))
    torch.testing.assert_close(pm.to_whole(shards, mesh, SPECS), params)


class Batch(NamedTuple):
    tokens: torch.Tensor
    extras: dict


@on("simulated", "gloo")
def test_specs_are_prefixes_and_other_leaves_pass_through(world):
    batch = Batch(torch.randn(4, 2), {"u": torch.randn(2, 6), "v": [torch.randn(1, 2)]})

    def f(batch, options):
        shapes = batch.tokens.shape, batch.extras["u"].shape, batch.extras["v"][0].shape
        assert shapes == ((1, 2), (2, 3), (1, 1))
        return batch, options

    specs = Batch(P(("tp", "dp")), P(None, "tp")), None
    options = {"name": "relu", "count": 3, "bias": None}
    out = pm.shard_map(f, world.mesh(dp=2, tp=2), in_specs=specs, out_specs=specs)(batch, options)
    torch.testing.assert_close(out[0], batch, rtol=0, atol=0)
    assert out[1] == options


@on("simulated", "gloo")
def test_a_simulated_mesh_runs_inside_another_mesh(world):
    def outer(x):
        total = lambda x: pm.psum(pm.psum(x.square().sum(), "inner"), "dp")  # noqa: E731
        return pm.shard_map(total, pm.simulated_mesh(inner=3), in_specs=P("inner"), out_specs=P())(
            x
        )

    x, mesh = torch.randn(12), world.mesh(dp=2, tp=2)
    actual = pm.shard_map(grad(outer), mesh, in_specs=P("dp"), out_specs=P("dp"))(x)
    torch.testing.assert_close(actual, 2 * x)


@on()
def test_a_replicated_result_that_is_not_raises(world):
    mesh, x = world.mesh(dp=2, tp=2), torch.eye(2, device=world.device)
    message = r'result\["mine"\] is declared replicated, but .* ranks of mesh axis "dp"'

    def f(x):
        return {"all": pm.psum(x, "dp"), "mine": x}

    # The ranks' rows have the same entries, in another order.
    for rows in (x, x.long(), x.bfloat16(), x.bool().byte(), x.double() * 1e-30):
        with pytest.raises(ValueError, match=message):
            pm.shard_map(f, mesh, in_specs=P("dp"), out_specs=P())(rows)


@on("gloo", "nccl")
def test_real_ranks_may_differ_by_rounding_or_skip_the_comparison(world):
    def f(step, **options):
        x = torch.tensor([1 + world.rank * step, torch.nan], device=world.device)
        mesh = world.mesh(dp=2, tp=2)
        return pm.shard_map(lambda: x, mesh, in_specs=(), out_specs=P(), **options)()[0].item()

    assert f(2**-23) == 1 + world.rank * 2**-23
    assert f(1.0, check_replicated=False) == 1 + world.rank
    with pytest.raises(ValueError, match=r"one has 1\.0 where another has 1\.0009"):
        f(2**-10)


@on("gloo", "nccl")
def test_a_gradient_that_differs_between_real_ranks_raises_when_taken_from_outside(world):
    def loss(w):
        return (w - w.detach()).sum() * world.rank  # Its value is the same on all.

    mapped = pm.shard_map(loss, world.mesh(dp=2, tp=2), in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="the gradient of w is declared replicated"):
        grad(mapped)(torch.randn(3).to(world.device))


@on("gloo")
def test_the_gradient_of_a_replicated_tangent_is_checked(world):
    def loss(w):
        return (w - w.detach()).sum() * world.rank

    mapped = pm.shard_map(loss, world.mesh(dp=2, tp=2), in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="the gradient of w is declared replicated"):
        dual_tangent(mapped, torch.ones(3), torch.zeros(3, requires_grad=True)).backward()


@on("simulated", "gloo")
def test_errors_name_the_leaf_and_the_numbers(world):
    mesh, params = world.mesh(dp=2, tp=2), {"experts": {"up": torch.zeros(6, 4)}}
    leaf = r'shard_map: params\["experts"\]\["up"\] has '
    for in_specs, out_specs, message in [
        (P(("dp", "tp")), P(), leaf + '6 rows, which mesh axis "dp" x "tp" of size 4 does not'),
        (P("ep"), P(), leaf + r'spec P\("ep"\), but there is no axis "ep" in a mesh of'),
        (P("tp", "tp"), P(), leaf + r'spec P\("tp", "tp"\), which uses mesh axis "tp" twice'),
        (P(None, None, "tp"), P(), leaf + r"shape \[6, 4\], but its spec .* 3 dimensions"),
        ((P(), P()), P(), "in_specs has 2 entries, but there are 1 arguments"),
        (({"router": P()},), P(), "the specs for params do not fit its structure"),
        (("tp",), P(), "the specs for params hold 'tp', where a P"),
        (P(), P("ep"), r'result\["experts"\]\["up"\] has spec P\("ep"\)'),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pm.shard_map(lambda params: params, mesh, in_specs=in_specs, out_specs=out_specs)(
                params
            )
    with pytest.raises(TypeError, match="mesh is a dict"):
        pm.shard_map(torch.sin, {"dp": 2}, in_specs=P(), out_specs=P())


@on("gloo")
def test_dtensors_convert_both_ways(world):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, x = world.mesh(dp=2, tp=2), torch.randn(4, 8)
    for spec in (P(), P("tp", "dp"), P(None, ("dp", "tp")), P(("tp", "dp"))):
        distributed = pm.to_dtensor({"x": pm.to_local(x, mesh, spec)}, mesh, spec)
        assert torch.equal(distributed["x"].full_tensor(), x)
        shards, specs = pm.from_dtensor(distributed, mesh)
        assert torch.equal(pm.to_whole(shards, mesh, specs)["x"], x)

    theirs = mesh.device_mesh
    partial = DTensor.from_local(x, theirs, [Partial(), Replicate()])
    on_a_slice = distribute_tensor(x, theirs["tp"], [Shard(1)])
    shards, specs = pm.from_dtensor([partial, on_a_slice, x], mesh)
    assert specs == [P(), P(None, "tp"), P()]
    torch.testing.assert_close(shards, [2 * x, x.chunk(2, 1)[world.rank % 2], x])

    piece = pm.to_local(x, mesh, P("dp")).requires_grad_()
    pm.to_dtensor(piece, mesh, P("dp")).square().sum().full_tensor().backward()
    torch.testing.assert_close(piece.grad, 2 * piece)

    with pytest.raises(ValueError, match='x has 3 rows, which mesh axis "tp" of size 2'):
        pm.from_dtensor(distribute_tensor(x[:3], theirs["tp"], [Shard(0)]), mesh)
    with pytest.raises(ValueError, match="x is on DeviceMesh"):
        pm.from_dtensor(on_a_slice, world.mesh(dp=1, tp=4))
    with pytest.raises(TypeError, match="lives on a process_mesh"):
        pm.to_dtensor(x, pm.simulated_mesh(dp=2), P())


@on("simulated", "gloo")
def test_a_shard_has_a_piece_of_each_part(world):
    mesh, spec = world.mesh(a=2, b=2), pm.P("a", parts={0: 2})

    def mapped(f, out_specs=spec):
        return pm.shard_map(f, mesh, in_specs=spec, out_specs=out_specs)

    assert mapped(lambda x: x, pm.P("a"))(torch.arange(8)).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert mapped(lambda x: x)(torch.arange(8)).tolist() == list(range(8))
    with pytest.raises(ValueError, match="each of the 2 parts of x has 3 rows, which mesh axis"):
        mapped(lambda x: x)(torch.arange(6))
    with pytest.raises(ValueError, match=r'P\("a", parts=\{0: 2\}\), and reshard cannot follow'):
        mapped(lambda x: pm.reshard(x, spec, pm.P("a")))(torch.arange(8))
    with pytest.raises(ValueError, match="give a positive count for a dimension here"):
        pm.P("a", parts={1: 2})
