"""A rule of the user's own gets all that Adam has."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix
from tests.helpers import randn
from tests.ranks import on


def rmsprop_update(grad, state, param, count):
    square = 0.99 * state["square"] + 0.01 * grad * grad
    return grad / (square.sqrt() + 1e-8), {"square": square, "seen": state["seen"] + 1}


def rmsprop_init(param):
    return {
        "square": torch.zeros_like(param),
        "seen": torch.zeros((), dtype=torch.int64, device=param.device),
    }


def whiten(grad, mean, param, count):
    mean = 0.5 * mean + grad
    return mean / mean.norm(), mean


RMSPROP = pm.UpdateRule(rmsprop_init, rmsprop_update, elementwise=True)
WHITEN = pm.UpdateRule(torch.zeros_like, whiten)
PLAIN = pm.UpdateRule(lambda p: (), lambda g, state, p, count: (g, state), elementwise=True)


def draw(device="cpu"):
    return {"w": randn(4, 6, device=device), "b": randn(6, device=device)}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, matrix.compiled], ids=["eager", "compiled"])
def test_every_option_agrees_with_torchs_rmsprop(wrap, donate, device):
    options = {"weight_decay": 0.2, "decay_mask": {"w": True, "b": False}, "max_grad_norm": 1.5}
    ours = pm.optimizer(
        RMSPROP, {"w": lambda count: 0.1 / (1 + count.double()), "b": 0.3}, **options
    )
    step = wrap(lambda *args: ours.step(*args, donate=donate, loss_scale=8.0))
    params = draw(device)
    state, theirs = ours.init(params), tree_map(torch.clone, params)
    peer, taken = torch.optim.RMSprop([{"params": [p]} for p in theirs.values()]), 0
    for overflows in False, True, False, False:
        grads = draw(device)
        scaled = {"w": 8 * grads["w"], "b": grads["b"] * (math.inf if overflows else 8)}
        given = params
        params, state = step(params, scaled, state)
        assert (params["w"] is given["w"]) == donate
        if not overflows:
            taken += 1
            theirs["w"].grad, theirs["b"].grad = grads["w"], grads["b"]
            norm = torch.cat([g.flatten() for g in grads.values()]).norm()
            for g in grads.values():
                g *= min(1, 1.5 / norm)
            peer.param_groups[0]["lr"], peer.param_groups[1]["lr"] = 0.1 / taken, 0.3
            theirs["w"] *= 1 - 0.2 * 0.1 / taken
            peer.step()
        assert_close(params, theirs)
        assert state.count == state.mu["b"]["seen"] == taken


def test_small_steps_add_up_in_16_bits(device):
    descent, w = pm.optimizer(PLAIN, 1e-3), torch.ones(3, dtype=torch.bfloat16, device=device)
    state = descent.init(w)
    for _ in range(125):
        w, state = descent.step(w, torch.ones_like(w), state, donate=True)
    assert (w == 0.875).all() and state.mu == ()


def test_frozen_leaves_and_checkpoints(tmp_path):
    ours, params = pm.optimizer(RMSPROP, 0.1, weight_decay=0.5), draw()
    loss = pm.value_and_grad(lambda p: (p["w"] @ p["b"]).sum(), frozen={"w": False, "b": True})
    new, state = ours.step(params, loss(params)[1], ours.init(params))
    assert torch.equal(new["b"], params["b"]) and not torch.equal(new["w"], params["w"])
    pm.save(tmp_path, state)
    assert_close(pm.load(tmp_path, like=ours.init(params)), state, rtol=0, atol=0)
    assert [state.mu[name]["seen"] for name in "wb"] == [1, 0]


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Optimizer: `optimizer`, around your own rule")
def test_under_transforms(transform):
    def ours(w, g):
        optimizer = pm.optimizer(WHITEN, 0.3, weight_decay=0.2, max_grad_norm=0.1)
        w, state = optimizer.step(w, g, optimizer.init(w))
        return optimizer.step(w, g * w, state)[0]

    def by_hand(w, g):
        first = 0.1 * g / g.norm()
        w = w - 0.3 * (first / first.norm() + 0.2 * w)
        mean = 0.5 * first + 0.1 * g * w / (g * w).norm()
        return w - 0.3 * (mean / mean.norm() + 0.2 * w)

    matrix.check(transform, ours, by_hand, randn(5) + 3, randn(5) + 3)


@pytest.mark.parametrize("is_elementwise", [True, False])
@on("simulated", "gloo")
def test_shards_give_the_unsharded_update(world, is_elementwise):
    ours = pm.optimizer(RMSPROP if is_elementwise else WHITEN, 0.1, max_grad_norm=0.5)
    mesh, specs = world.mesh(dp=2, ep=2), {"w": pm.P("ep"), "b": pm.P()}
    params, grads = draw(), draw()
    shards = pm.to_local(params, mesh, specs)
    sharded = pm.shard_optimizer(ours, shards, mesh, specs, axis="dp", sum_over=())

    def run(optimizer, params, grads):
        params, state = optimizer.step(params, grads, optimizer.init(params))
        return optimizer.step(params, params, state)

    layout = {"in_specs": (specs, specs), "out_specs": (specs, sharded.state_specs)}
    actual = pm.shard_map(lambda *args: run(sharded, *args), mesh, **layout)(params, grads)
    assert_close(actual, run(ours, params, grads))
    assert tree_leaves(sharded.state_specs.mu["b"])[0] == pm.P("dp")


def test_the_state_moves_with_its_experts():
    config, order = pm.MoEConfig(4, 3, 4, pm.TopK(2)), torch.tensor([2, 0, 3, 1])
    ours, params = pm.optimizer(RMSPROP, 0.1), pm.init_moe(pm.key(0), config)
    state = ours.step(params, params, ours.init(params))[1]
    expected = tree_map(lambda x: x[order] if x.ndim else x, state)
    assert_close(pm.move_experts(state, order, config), expected)
    assert pm.state_specs(state, pm.moe_specs(config, "ep")).mu["experts"]["up"] == {
        "square": pm.P("ep"),
        "seen": pm.P(),
    }


def test_what_would_be_wrong_is_refused():
    w, whole = torch.ones(4), pm.optimizer(WHITEN, 0.1)
    on_shards = pm.shard_map(
        lambda w: whole.step(w, w, whole.init(w), specs=pm.P("dp"))[0],
        pm.simulated_mesh(dp=2),
        in_specs=pm.P("dp"),
        out_specs=pm.P("dp"),
    )
    with pytest.raises(ValueError, match="not elementwise, so it cannot run on shards"):
        on_shards(w)
    for update in lambda g, s, p, n: (g.sum(), s), lambda g, s, p, n: (g, [s]):
        slipped = pm.optimizer(pm.UpdateRule(torch.zeros_like, update), 0.1)
        with pytest.raises(ValueError, match="the rule gave a direction and a state"):
            slipped.step(w, w, slipped.init(w))
    with pytest.raises(TypeError, match="use only tensors"):
        pm.optimizer(PLAIN._replace(init=lambda p: 0), 0.1).init(w)
    with pytest.raises(TypeError, match="pass an UpdateRule"):
        pm.optimizer(whiten, 0.1)


@pytest.mark.gpu
def test_a_step_is_captured():
    ours = pm.optimizer(WHITEN, pm.cosine_schedule(0.1, total_steps=9), max_grad_norm=1.0)
    params, grads = draw("cuda"), draw("cuda")
    expected = ours.step(params, grads, ours.init(params))
    step = pm.cuda_graph(lambda *args: ours.step(*args, donate=True), donate=(0, 2))
    assert_close(step(params, grads, ours.init(params)), expected)
