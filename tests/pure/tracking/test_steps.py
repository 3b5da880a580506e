"""Norms, clipping and optimizers know which leaves are shards, with no `specs`."""

import math
from functools import partial

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe import P
from tests.pure.tracking.losses import (
    MLP,
    SPECS,
    clipped_step,
    draw,
    local_loss,
    mapped,
    mlp_inputs,
    one_device,
    parallel,
)
from tests.ranks import on


@on()
def test_norms_clipping_and_skipping_need_no_specs(world):
    g = torch.tensor([3.0, 4.0], device=world.device)
    sgd = pm.sgd(1.0, max_grad_norm=1.0, skip_nonfinite=True)
    clipped = mapped(world, lambda g: pm.clip_by_global_norm(g, 1.0), P("tp"), (P("tp"), P()))(g)
    assert_close(clipped, (g / 5, g.norm()))
    for donate in False, True:

        def step(p, g, donate=donate):
            return sgd.step(p.clone(), g, sgd.init(p), donate=donate)[0]

        f = mapped(world, step, P("tp"), P("tp"))
        assert_close(f(0 * g, g), -g / 5)
        assert_close(f(g, g.where(g < 4, math.inf)), g)

    # Every rank has all of it, so there is nothing to add up.
    gathered = mapped(
        world, lambda g: pm.global_norm(pm.all_gather(g, "tp", dim=0))[None], P("tp"), P("tp")
    )
    assert gathered(g).tolist() == [5, 5]


@on("simulated", "gloo")
def test_specs_that_contradict_what_is_known_raise(world):
    g, sgd = {"w": torch.tensor([3.0, 4.0])}, pm.sgd(1.0)
    for f in pm.global_norm, lambda g, specs: sgd.step(g, g, sgd.init(g), specs=specs):
        for actual, given, fact in (P("tp"), P(), "cut"), (P(), P("tp"), "replicated"):
            with pytest.raises(ValueError, match=f'"w"\\] the spec .* {fact} along mesh axis "tp"'):
                mapped(world, partial(f, specs=given), actual, P())(g)


@on("simulated", "gloo")
def test_per_example_clipping_sees_whole_examples(world):
    w, x = torch.ones(2), torch.tensor([[3.0, 4.0], [0.0, 0.5]])
    for loss in torch.dot, lambda w, x: pm.psum(w @ x, "tp"):

        def clip(w, x, loss=loss):
            summed, norms = pm.clipped_grad_sum(loss, w, x, max_norm=1.0)
            return pm.psum(summed, "dp"), norms

        actual = mapped(world, clip, (P("tp"), P("dp", "tp")), (P("tp"), P("dp")))(w, x)
        assert_close(actual, (torch.tensor([0.6, 1.3]), torch.tensor([5.0, 0.5])))

    def mixed(w, x):
        return pm.per_example_grad_norms(lambda w, x: pm.all_gather(w, "dp", dim=0) @ x, w, x)

    with pytest.raises(ValueError, match="would mix their examples' gradients"):
        mapped(world, mixed, P("dp"), P("dp"))(w, x)


@on("simulated", "gloo")
def test_a_sharded_optimizer_knows_shares_from_complete_gradients(world):
    mesh, w, x, sgd = world.mesh(dp=2, tp=2), draw(world, 4), draw(world, 4, 4), pm.sgd(0.1)

    def step(is_share, **options):
        sharded = pm.shard_optimizer(sgd, w, mesh, P(), axis="dp", **options)

        def f(w, x):
            given = pm.pvary(w, "dp") if is_share else w
            g = grad(lambda w: pm.pmean(local_loss(w, x), "dp"))(given)
            return sharded.step(w, g, sharded.init(w))[0]

        return mapped(world, f, (P(), P("dp")), P())(w, x)

    for is_share, right, wrong in (True, "dp", ()), (False, (), "dp"):
        for options in {}, {"sum_over": right}:
            assert_close(step(is_share, **options), w - 0.1 * grad(local_loss)(w, x))
        with pytest.raises(ValueError, match="which sum_over contradicts"):
            step(is_share, sum_over=wrong)


@pytest.mark.parametrize("update", ["step", "by hand", "torch", "foreach"])
@on("simulated", "gloo")
def test_several_steps_in_one_call(world, update):
    if update in ("torch", "foreach") and not world.real:
        pytest.skip("there is no .backward() on a simulated mesh")

    def train(loss, p, x):
        if update in ("torch", "foreach"):
            p = tree_map(lambda w: torch.nn.Parameter(w.clone()), p)
            optimizer = torch.optim.Adam(p.values(), 0.1, foreach=update == "foreach")
        for _ in range(3):
            if update == "step":
                p = clipped_step(loss)(p, x)
            elif update == "by hand":
                p = {name: p[name] - 0.1 * g for name, g in grad(loss)(p, x).items()}
            else:
                optimizer.zero_grad()
                loss(p, x).backward()
                optimizer.step()
        return tree_map(torch.detach, p)

    def over_all_axes(p, x):
        return pm.pmean(parallel(p, x), ("dp", "tp"))

    args = mlp_inputs(world)
    actual = mapped(world, partial(train, over_all_axes), SPECS, MLP)(*args)
    assert_close(actual, train(one_device, *args))


@on("simulated", "gloo")
def test_a_donated_step_clips_a_share_by_its_own_norm(world):
    def step(w, x):
        sgd, own = pm.sgd(1.0, max_grad_norm=0.01), pm.pvary(w, "dp")
        return sgd.step(own, grad(local_loss)(own, x), sgd.init(own), donate=True)[0][None]

    w, x = draw(world, 3), draw(world, 4, 3)
    shares = torch.stack([grad(local_loss)(w, part) for part in x.chunk(2)])
    expected = w - 0.01 * shares / shares.norm(dim=1, keepdim=True)
    assert_close(mapped(world, step, (P(), P("dp")), P("dp"))(w, x), expected)
