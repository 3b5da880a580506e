"""Outside `shard_map`, one rank's shards are not taken for whole values."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe import P
from puremoe.kernels.runtime import graphs
from puremoe.pure.sharding.mesh import call_within, frames
from tests.matrix import compiled
from tests.ranks import on, pool

SPECS = {"cut": P("a"), "twice": P("b", "a"), "copied": P()}


def draw():
    return {name: torch.randn(4, 2, dtype=torch.float64) for name in SPECS}


@pytest.mark.parametrize("donate", [False, True])
@on("simulated", "gloo")
def test_steps_on_local_shards_clip_and_skip_as_one(world, donate):
    mesh, adam = (
        world.mesh(a=2, b=2),
        pm.adamw(0.1, eps=1.0, max_grad_norm=1.0, skip_nonfinite=True),
    )
    whole, history = draw(), [draw() for _ in range(3)]
    history[1]["twice"][0, 0] = math.inf  # Only one rank sees it.
    shards = pm.to_local(tree_map(torch.clone, whole), mesh, SPECS)
    state, own_state = adam.init(whole), adam.init(shards)
    for grads in history:
        own = tree_map(torch.clone, pm.to_local(grads, mesh, SPECS))  # Only the parameters tell.
        whole, state = adam.step(whole, grads, state)
        specs = SPECS if world.real and grads is history[2] else None  # They may still be given.
        shards, own_state = adam.step(shards, own, own_state, donate=donate, specs=specs)
        assert_close(pm.to_whole(shards, mesh, SPECS), whole)
        assert_close((own_state.count, own_state.grad_norm), (state.count, state.grad_norm))


@on("simulated", "gloo")
def test_norms_of_what_a_mapped_function_returns(world):
    mesh, whole = world.mesh(a=2, b=2), draw()
    layout = {"in_specs": (SPECS,), "out_specs": SPECS, "local": True}
    double = pm.shard_map(lambda x: tree_map(lambda x: 2 * x, x), mesh, **layout)
    clipped, norm = pm.clip_by_global_norm(double(pm.to_local(whole, mesh, SPECS)), 0.5)
    truth = torch.cat([*whole.values()]).norm()
    assert_close(norm, 2 * truth)
    assert_close(pm.to_whole(clipped, mesh, SPECS), tree_map(lambda x: x / (2 * truth), whole))
    assert_close(pm.global_norm(clipped), truth.new_tensor(0.5))


@on("gloo")
def test_a_whole_value_that_shares_memory_with_a_shard_stays_whole(world):
    mesh, flat = world.mesh(a=2, b=2), torch.ones(8)
    cut, copied = flat.split(4)
    layout = {"in_specs": (P("a"), P()), "out_specs": P("a"), "local": True}
    pm.shard_map(lambda cut, copied: copied, mesh, **layout)(cut, copied)
    assert_close(torch.stack([*map(pm.global_norm, (cut, copied))]), torch.tensor([8, 4]).sqrt())


def save_shards(world, folder):
    mesh, whole, sgd = world.mesh(a=2, b=2), draw(), pm.sgd(0.1, momentum=0.5)
    shards = pm.to_local(whole, mesh, SPECS)
    pm.save(folder, shards, mesh=mesh, specs=SPECS)
    stepped, state = sgd.step(shards, shards, sgd.init(shards))
    loaded = pm.load(folder, like=shards, mesh=mesh, specs=SPECS)
    donated = sgd.step(pm.to_local(draw(), mesh, SPECS), shards, sgd.init(shards), donate=True)[1]
    parameters = tree_map(torch.nn.Parameter, shards)
    for held in stepped, state.mu, donated.mu, loaded, parameters, shards:
        for specs in None, P(), {**SPECS, "cut": P(None, "a")}:
            options = {"mesh": mesh, "specs": specs, "check_replicated": False} if specs else {}
            with pytest.raises(ValueError, match=r'tree\["cut"\] is one rank\'s shard'):
                pm.save(folder, held, **options)
        pm.save(folder, held, mesh=mesh)
        assert_close(pm.load(folder, like=whole), pm.to_whole(held, mesh, SPECS))
        assert_close(pm.load(folder, like=held, mesh=mesh), held)


def test_shards_are_saved_as_the_whole_value_or_refused(tmp_path):
    pool("gloo", 4).run(save_shards, tmp_path)


@pytest.mark.parametrize("how", ["grad", "backward", "compiled"])
@on("gloo")
def test_gradients_taken_outside_are_shards_too(world, how):
    mesh, whole = world.mesh(a=2, b=2), draw()

    def loss(x):
        squares = {name: leaf.square().sum() for name, leaf in x.items()}
        return (
            pm.psum(squares["cut"], "a") + pm.psum(squares["twice"], ("a", "b")) + squares["copied"]
        )

    f = pm.shard_map(loss, mesh, in_specs=(SPECS,), out_specs=P(), local=True)
    shards = pm.to_local(whole, mesh, SPECS)
    if how == "grad":
        grads = torch.func.grad(f)(shards)
    else:
        f = compiled(f) if how == "compiled" else f
        f(tree_map(torch.Tensor.requires_grad_, shards)).backward()
        grads = tree_map(lambda x: x.grad, shards)
    assert_close(pm.global_norm(grads), 2 * torch.cat([*whole.values()]).detach().norm())


@pytest.mark.slow
@on("gloo")
def test_compiled_code_tells_shards_from_whole_values(world):
    mesh, whole, norm = world.mesh(a=2, b=2), draw()["cut"], compiled(pm.global_norm)
    shard = pm.to_local(whole, mesh, P("a"))
    assert_close(norm(shard), whole.norm())
    assert_close(norm(whole[:2].clone()), whole[:2].norm())
    double = pm.shard_map(lambda x: 2 * x, mesh, in_specs=P("a"), out_specs=P("a"), local=True)
    assert_close(pm.global_norm(compiled(double)(shard)), 2 * whole.norm())


@on("gloo")
def test_the_rest_of_a_shards_buffer_is_not_taken_for_one(world):
    cut, other = torch.ones(8).split(4)
    pm.shard_map(torch.sin, world.mesh(a=2, b=2), in_specs=P("a"), out_specs=P("a"), local=True)(
        cut
    )
    assert_close(torch.stack([*map(pm.global_norm, (cut, other))]), torch.tensor([8, 4]).sqrt())


@on("gloo", "nccl", ranks=2)
def test_a_graph_keeps_what_is_known_of_its_arguments_and_results(world):
    mesh, whole = world.mesh(a=2), torch.tensor([3.0, 4.0], device=world.device)
    clip = pm.cuda_graph(lambda x: pm.clip_by_global_norm(x, 1.0)[0])

    def inside(x, copy):
        return pm.global_norm(clip(x)), clip(x), clip(copy)

    def imitate(device, f, inputs):
        def run():
            for output, value in zip(outputs, call_within(frames(), f, inputs), strict=True):
                output.copy_(value)

        outputs = [torch.empty(y.shape) for y in f(inputs)]
        return run, outputs

    on_cpu = mock.patch.multiple(
        graphs, capture=imitate, can_capture=lambda _: True, warm_up=lambda _, f: f()
    )
    f = pm.shard_map(inside, mesh, in_specs=(P("a"), P()), out_specs=(P(), P("a"), P()))
    with on_cpu if whole.is_cpu else nullcontext():
        for _ in range(2):
            assert_close(f(whole, whole[:1]), (whole.new_ones(()), whole / 5, whole.new_ones(1)))
        double = pm.shard_map(lambda x: 2 * x, mesh, in_specs=P("a"), out_specs=P("a"), local=True)
        double, shard = pm.cuda_graph(double), pm.to_local(whole, mesh, P("a"))
        assert [pm.global_norm(double(shard)).item() for _ in range(2)] == [10, 10]
