"""With no `pvary` to remember, a mesh gives one device's gradients, or raises."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.func import grad, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe import P
from puremoe.kernels.runtime.communication import Channel
from tests import matrix
from tests.matrix import autograd, autograd_hvp, compiled, like, through_backward
from tests.pure.tracking.losses import (
    BOTH,
    SPECS,
    draw,
    local_loss,
    mapped,
    mlp_inputs,
    one_device,
    parallel,
    sum_sin,
    two_mlps,
)
from tests.ranks import on


def dot(a, b):
    """Of two trees that are laid out as `SPECS`."""
    (p, x), (q, y) = a, b
    cut = sum((p[name] * q[name]).sum() for name in ("up", "down"))
    return pm.psum(cut, "tp") + p["gain"] @ q["gain"] + pm.psum((x * y).sum(), "dp")


FIRST = {
    "grad": grad(parallel, BOTH),
    "value_and_grad": lambda *xs: pm.value_and_grad(parallel, argnums=BOTH)(*xs)[1],
    "remat": grad(two_mlps(pm.psum, pm.remat), BOTH),
    "remat of remat": grad(pm.remat(two_mlps(pm.psum, pm.remat)), BOTH),
    "vmap": lambda p, x: tree_map(
        lambda g: g[1], vmap(grad(parallel, BOTH), (None, 0))(p, torch.stack([2 * x, x]))
    ),
    "accumulate": grad(
        lambda p, x: 2 * pm.accumulate(parallel, microbatches=2, in_dims=(None, 0))(p, x), BOTH
    ),
    "vjp": lambda *xs: vjp(parallel, *xs)[1](one(xs)),
}
SECOND = {
    "jvp of grad": lambda xs, u: jvp(grad(parallel, BOTH), xs, u)[1],
    "grad of jvp": lambda xs, u: grad(lambda *xs: jvp(parallel, xs, u)[1], BOTH)(*xs),
    "grad of grad": lambda xs, u: grad(lambda *xs: dot(FIRST["grad"](*xs), u), BOTH)(*xs),
    "jvp through remat": lambda xs, u: jvp(FIRST["remat"], xs, u)[1],
    "through remat": lambda xs, u: grad(lambda *xs: dot(FIRST["remat"](*xs), u), BOTH)(*xs),
}


def one(xs):
    return torch.ones((), dtype=xs[1].dtype, device=xs[1].device)


@pytest.mark.transforms
@on()
def test_two_tensor_parallel_mlps_need_no_pvary(world):
    args = mlp_inputs(world)
    for name, f in FIRST.items():
        actual = mapped(world, f, SPECS, SPECS)(*args)
        assert_close(actual, autograd(one_device, *args), msg=lambda m, name=name: f"{name}: {m}")
    u = like(args, 1)
    for name, f in SECOND.items():
        actual = mapped(world, f, (SPECS, SPECS), (*SPECS,))(args, u)
        expected = autograd_hvp(one_device, args, u)
        assert_close(actual, expected, msg=lambda m, name=name: f"{name}: {m}")


@matrix.each_transform
@pytest.mark.covers("Mesh: tensor and data parallelism with no `pvary`, simulated and real")
@on("simulated", "gloo")
def test_under_a_transform_from_outside(world, transform):
    matrix.check(transform, mapped(world, parallel, SPECS, P()), one_device, *mlp_inputs(world))


@pytest.mark.transforms
@on("gloo", "nccl")
def test_backward_inside(world):
    args = mlp_inputs(world)
    recomputed = two_mlps(pm.psum, lambda f: partial(checkpoint, f, use_reentrant=False))
    for loss in parallel, two_mlps(pm.psum, pm.remat), *[recomputed] * (world.kind == "gloo"):

        def clipped(*args, loss=loss):
            return pm.clip_by_global_norm(through_backward(loss, *args), 0.1)[0]

        expected = pm.clip_by_global_norm(autograd(one_device, *args), 0.1)[0]
        assert_close(mapped(world, clipped, SPECS, SPECS)(*args), expected)


@pytest.mark.parametrize("wrap", ["plain", "remat", "compiled"])
@on()
def test_the_gradient_of_a_local_loss_stays_each_ranks_own(world, wrap):
    w, x = draw(world, 3), draw(world, 4, 3)
    gradient = grad(pm.remat(local_loss) if wrap == "remat" else local_loss)

    def habit(w, x):
        g = gradient(w, x)
        return pm.pmean(g, "dp"), g[None], pm.global_norm(g)[None]

    f = mapped(world, habit, (P(), P("dp")), (P(), P("dp"), P("dp")))
    shares = torch.stack([grad(local_loss)(w, part) for part in x.chunk(2)])
    expected = grad(local_loss)(w, x), shares, shares.norm(dim=1)
    assert_close((compiled(f) if wrap == "compiled" else f)(w, x), expected)


@on("simulated", "gloo")
def test_what_could_count_once_or_on_every_rank_raises(world):
    def mean_loss(w, x):
        return pm.pmean(local_loss(w, x), "dp")

    def through_shares(w, x):
        return mean_loss(w - pm.pmean(grad(local_loss)(w, x), "dp"), x)

    for f, message in [
        (lambda w, x: pm.psum(2 * grad(mean_loss)(w, x), "dp"), "a gradient that already covers"),
        (lambda w, x: pm.pmean(grad(mean_loss)(w, x), "dp"), "Leave the pmean out"),
        (lambda w, x: pm.psum(pm.global_norm(x) ** 2, "dp"), "a norm, a loss or a count that"),
        (grad(lambda w, x: mean_loss(w, x) + local_loss(w, x)), 'varies along mesh axis "dp", but'),
        (grad(through_shares), "no pvary could be inserted"),
        (grad(local_loss), "declared replicated"),
    ]:
        with pytest.raises(ValueError, match=message):
            mapped(world, f, (P(), P("dp")), P())(draw(world, 3), draw(world, 4, 3))


@on("gloo", ranks=2)
def test_replicas_do_not_drift_in_16_bits(world):
    w, x = torch.ones(1).bfloat16(), torch.tensor([[0.3], [1.25]]).bfloat16()

    def step(total, **options):
        def sgd(w, x):
            return w - 0.1 * grad(lambda w: total((x @ w).sum()))(w)

        layout = {"in_specs": (P(), P("dp")), "out_specs": P()}
        return pm.shard_map(sgd, world.mesh(dp=2), **layout, **options)(w, x)

    assert step(partial(pm.psum, axis="dp")).item() == 0.84375
    for check in True, False:
        with pytest.raises(ValueError, match="declared replicated"):
            step(lambda x: x, check_replicated=check)


ODD = {
    "a second pvary": lambda w, x, vary: vary(vary(w)) * x,
    "an index": lambda w, x, vary: w[x.argmax(-1)] * x[:, 0],
    "a list": lambda w, x, vary: torch.cat([w.expand(len(x), 3), x]).square(),
    "a keyword": lambda w, x, vary: torch.add(x, other=w).square(),
    "out=None": lambda w, x, vary: torch.tensordot(torch.nn.functional.normalize(x), w, 1),
    "in place": lambda w, x, vary: w.exp().repeat(len(x), 1).mul_(x),
    "a view in place": lambda w, x, vary: (y := w.repeat(len(x), 1), y[:, :2].add_(x[:, :2]))[0],
    "setitem": lambda w, x, vary: (y := x.new_zeros(x.shape), y.__setitem__(..., w), y * x)[2],
    "foreach": lambda w, x, vary: sum(torch._foreach_mul([w, x], [w, w])),
    "only a dtype": lambda w, x, vary: w.type_as(x).expand_as(x) * x,
    "broadcast": lambda w, x, vary: torch.mul(*torch.broadcast_tensors(w, x)),
    "a tangent": lambda w, x, vary: jvp(torch.sin, (x,), (w.expand(x.shape),))[1],
    "a primal": lambda w, x, vary: jvp(torch.sin, (w.repeat(len(x), 1),), (x,))[1],
    "a dual's tangent": lambda w, x, vary: matrix.dual_tangent(x.mul, w.detach(), w),
}


@pytest.mark.parametrize("name", ODD)
@on("simulated", "gloo")
def test_however_a_replicated_value_meets_a_varying_one(world, name):
    if not world.real and ("in place" in name or name == "foreach"):
        pytest.skip("vmap cannot do this")
    w, x, f = draw(world, 3), draw(world, 4, 3), ODD[name]

    def loss(w, x):
        return pm.psum(f(w, x, partial(pm.pvary, axis="dp")).sin().sum(), "dp")

    expected = autograd(lambda w, x: f(w, x, lambda w: w).sin().sum(), w, x)
    specs = P(), P("dp")
    assert_close(mapped(world, grad(loss, BOTH), specs, specs)(w, x), expected)


COLLECTIVES = {
    "psum": lambda x: pm.psum(x, "dp"),
    "pmean": lambda x: pm.pmean(x, "dp"),
    "all_gather": lambda x: pm.all_gather(x, "dp", dim=0),
    "unshard": lambda x: pm.unshard(x, "dp", dim=0),
    "psum_scatter": lambda x: pm.psum_scatter(x, "dp", dim=0),
    "all_to_all": lambda x: pm.all_to_all(x, "dp", split_dim=0, concat_dim=0),
    "ppermute": lambda x: pm.ppermute(x, "dp", [(0, 1), (1, 0)]),
}


@on("simulated", "gloo")
def test_a_complex_value_has_the_derivatives_of_its_two_parts(world):
    x, u = (torch.view_as_complex(draw(world, 4, 2)) for _ in range(2))

    def derivatives(collective, x, u):
        def f(x):
            return collective(x.conj()).square().sum() * x

        def loss(x):
            return pm.psum((f(x) * u).real.sum(), "dp")

        return jvp(f, (x,), (u,))[1], grad(loss)(x)

    def in_parts(collective, x):
        return collective(x.real) + 1j * collective((-1j * x).real)

    for collective in COLLECTIVES.values():
        ways = [partial(derivatives, f) for f in (collective, partial(in_parts, collective))]
        assert_close(*(mapped(world, f, P("dp"), P("dp"))(x, u) for f in ways))


@on("simulated", "gloo")
def test_collectives_take_either_kind_of_value(world):
    w = draw(world, 4)
    for f, truth in [
        (lambda w: pm.psum(w, "dp").sin().sum(), lambda w: (2 * w).sin().sum()),
        (lambda w: pm.unshard(w, "dp", dim=0).sin().sum(), lambda w: 2 * w.sin().sum()),
        (lambda w: pm.psum(pm.shard(pm.pvary(w, "dp"), "dp", dim=0).sin().sum(), "dp"), sum_sin),
        (lambda w: pm.psum(w.view(2, 2)[pm.axis_index("dp")].sin().sum(), "dp"), sum_sin),
    ][: 3 + world.real]:  # vmap cannot index by a scalar that varies.
        assert_close(mapped(world, grad(f), P(), P())(w), grad(truth)(w))
    for local in False, True:
        copies = mapped(world, lambda w: w, P(), P("dp"), local=local)
        assert_close(grad(lambda w, f=copies: sum_sin(f(w)))(w), 2 * w.cos())


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x @ w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g


@on("simulated", "gloo")
def test_a_function_of_the_users_is_right_or_raises(world):
    w, x, specs = draw(world, 3, 2), draw(world, 4, 3), (P(), P("dp"))
    expected = autograd(lambda w, x: sum_sin(x @ w), w, x)

    def loss(w, x, f=Product.apply):
        return pm.psum(sum_sin(f(x, w)), "dp")

    assert_close(mapped(world, grad(loss, BOTH), specs, specs)(w, x), expected)
    if not world.real:
        return

    def reentrant(x, w):
        return checkpoint(lambda x: x @ (1 * w), x, use_reentrant=True)

    for f in Product.apply, reentrant:
        with pytest.raises(ValueError, match="pass that tensor through pvary first"):
            mapped(world, partial(through_backward, partial(loss, f=f)), specs, specs)(w, x)
    with pytest.raises(ValueError, match="pass that tensor through pvary first"):
        through_backward(mapped(world, loss, specs, P()), w, x)

    def lifted(w, x):
        return through_backward(lambda w, x: loss(pm.pvary(w, "dp"), x), w, x)

    def habit(w, x):
        dw, dx = through_backward(lambda w, x: sum_sin(Product.apply(x, w)), w, x)
        return pm.psum(dw, "dp"), dx

    for f in lifted, habit:
        assert_close(mapped(world, f, specs, specs)(w, x), expected)


@pytest.mark.parametrize("wrap", ["plain", "compiled"])
@on("simulated", "gloo")
def test_packing_invents_no_cotangent(world, wrap):
    def summed(x):
        return pm.psum({"loss": x.square().sum(), "rms": (0 * x).sum().sqrt()}, "dp")["loss"]

    def copied(x):
        w = pm.pmean(x, "dp")
        return pm.psum(pm.pvary({"w": w.square(), "rms": (0 * w).sqrt()}, "dp")["w"].sum(), "dp")

    for loss in summed, copied:
        f = mapped(world, grad(loss), P("dp"), P("dp"))
        assert (compiled(f) if wrap == "compiled" else f)(torch.ones(2)).tolist() == [2, 2]


@on("gloo")
def test_a_packed_leaf_that_only_some_ranks_use_gets_its_gradient(world):
    def loss(ws):
        return pm.psum(pm.pvary(ws, "dp")[world.rank // 2].sum(), "dp")

    grads = mapped(world, grad(loss), P(), P())([torch.ones(1) for _ in range(3)])
    assert torch.cat(grads).tolist() == [1, 1, 0]


@on("gloo")
def test_a_value_that_is_used_twice_has_its_gradient_summed_once(world):
    def loss(w, x):
        return pm.psum((x @ w).sum() + (x.sin() * w).sum(), "dp")

    f = mapped(world, grad(loss, BOTH), (P(), P("dp")), (P(), P("dp")))
    with mock.patch.object(Channel, "sum", autospec=True, side_effect=Channel.sum) as total:
        f(draw(world, 3), draw(world, 4, 3))
    assert [call.args[1].shape for call in total.call_args_list] == [(), (3,)]


@on("gloo")
def test_small_parameters_gradients_travel_together(world):
    def loss(ws, x):
        return pm.psum((x * ws[0] + ws[1]).square().sum(), "dp") + ws[0].square().sum()

    ws, x = [draw(world, 3), draw(world, 3), draw(world, 2)], draw(world, 4, 3)
    f = mapped(world, grad(loss), (P(), P("dp")), P())
    with mock.patch.object(Channel, "sum", autospec=True, side_effect=Channel.sum) as total:
        actual = f(ws, x)
    assert [call.args[1].shape for call in total.call_args_list] == [(), (6,)]
    truth = grad(lambda ws: (x * ws[0] + ws[1]).square().sum() + ws[0].square().sum())
    assert_close(actual, truth(ws))


@pytest.mark.parametrize("wrap", ["plain", "compiled"])
@on("simulated", "gloo", ranks=2)
def test_gradients_that_autograd_makes_as_one_tensor(world, wrap):
    def norm(w, x):
        return pm.global_norm(grad(lambda w, x: pm.psum(sum_sin(w + x), "tp"), BOTH)(w, x))

    w, x, f = draw(world, 2), draw(world, 4), mapped(world, norm, (P(), P("tp")), P())
    expected = torch.cat(grad(lambda w, x: sum_sin(w.repeat(2) + x), BOTH)(w, x)).norm()
    assert_close((compiled(f) if wrap == "compiled" else f)(w, x), expected)


@on("simulated", "gloo")
def test_remat_tracks_a_function_that_it_simply_calls(world):
    """None of its arguments is differentiated."""

    def loss(w, x):
        return pm.psum(sum_sin(pm.remat(torch.cos)(x) @ w), "dp")

    w, x = draw(world, 3), draw(world, 4, 3)
    expected = grad(lambda w: sum_sin(x.cos() @ w))(w)
    assert_close(mapped(world, grad(loss), (P(), P("dp")), P())(w, x), expected)
