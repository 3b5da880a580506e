"""Clipping and stepping on shards, against torch's own optimizer on whole values."""

import pytest
import torch
from torch.func import grad
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe import P
from tests.helpers import randn
from tests.matrix import TRANSFORMS, autograd, check, dot, like
from tests.ranks import on

SHAPES = {
    "copied": (3, 4),
    "experts": (4, 3),
    "halves": (2, 4, 2),
    "odd": (3,),
    "scalar": (),
    "both": (4,),
}
SPECS = {
    **dict.fromkeys(SHAPES, P()),
    "experts": P("ep"),
    "halves": P(None, "ep", parts={1: 2}),
    "both": P(("ep", "dp")),
}
ADAM = {"weight_decay": 0.1, "max_grad_norm": 2.0, "skip_nonfinite": True}


def draw(world):
    return {name: randn(*shape, device=world.device) for name, shape in SHAPES.items()}


def clipped(grads, most):
    norm = torch.cat([g.flatten() for g in tree_leaves(grads)]).norm()
    return tree_map(lambda g: g * (most / norm).clamp(max=1), grads), norm


def by_torch(params, steps):
    params = tree_map(lambda p: p.clone().requires_grad_(), params)
    adam = torch.optim.AdamW(params.values(), 0.1, weight_decay=0.1)
    for grads in steps:
        for name, g in clipped(grads, 2.0)[0].items():
            params[name].grad = g
        adam.step()
    return params, {name: adam.state[p]["exp_avg_sq"] for name, p in params.items()}


@on()
def test_the_norm_counts_each_entry_once_and_is_differentiable_on_a_rank(world):
    grads, direction = draw(world), draw(world)

    def clip(grads, direction):
        def along(grads):
            cut = pm.clip_by_global_norm(grads, 2.0, specs=SPECS)[0]
            sums = [((cut[k] * direction[k]).sum(), spec.axes) for k, spec in SPECS.items()]
            return sum(pm.psum(x, axes) if axes else x for x, axes in sums)

        norm = pm.global_norm(grads, specs=SPECS)
        return pm.clip_by_global_norm(grads, 2.0, specs=SPECS), norm, grad(along)(grads)

    laid_out = {"in_specs": (SPECS, SPECS), "out_specs": ((SPECS, P()), P(), SPECS)}
    actual = pm.shard_map(clip, world.mesh(dp=2, ep=2), **laid_out)(grads, direction)
    expected = clipped(grads, 2.0)
    slope = autograd(lambda g: dot(clipped(g, 2.0)[0], direction), grads)[0]
    torch.testing.assert_close(actual, (expected, expected[1], slope), rtol=1e-10, atol=1e-10)


@on()
def test_a_state_made_on_the_ranks_leaves_replicated_values_replicated(world):
    params, adam = draw(world), pm.adamw(0.1)  # The first leaf is cut.
    expected = adam.step(params, params, adam.init(params))
    step = pm.shard_map(
        lambda params: adam.step(params, params, adam.init(params), specs=SPECS),
        world.mesh(dp=2, ep=2),
        in_specs=(SPECS,),
        out_specs=(SPECS, pm.state_specs(expected[1], SPECS)),
    )
    torch.testing.assert_close(step(params), expected)


@pytest.mark.parametrize("way", ["specs", "complete", "shares", "both axes"])
@on()
def test_steps_are_those_of_one_device_and_all_ranks_skip_together(world, way):
    mesh, params, adam = world.mesh(dp=2, ep=2), draw(world), pm.adamw(0.1, **ADAM)
    steps, poisoned = [draw(world) for _ in range(3)], draw(world)
    poisoned["experts"][-1, -1] = torch.nan  # Only some ranks hold this entry.
    held = pm.to_local(params, mesh, SPECS)
    if way == "specs":
        state = adam.init(held)
        laid_out, step = (
            pm.state_specs(state, SPECS),
            lambda *a, **k: adam.step(*a, specs=SPECS, **k),
        )
    else:
        axis, summed = (
            ("dp", "ep") if way == "both axes" else "dp",
            () if way == "complete" else "dp",
        )
        init, step, laid_out = pm.shard_optimizer(
            adam, held, mesh, SPECS, axis=axis, sum_over=summed
        )
        state = pm.shard_map(init, mesh, in_specs=(SPECS,), out_specs=laid_out, local=True)(held)
        pieces = 4 if way == "both axes" else 2
        assert not world.real or state.mu["copied"].shape == (3, 4 // pieces)
        assert not world.real or state.mu["experts"].shape == (1, 3)

    def local(params, grads, state, donate):
        if way in ("shares", "both axes"):
            share = 0.25 + 0.5 * pm.axis_index("dp")
            grads = {name: g if name == "both" else g * share for name, g in grads.items()}
        return step(params, grads, state, donate=donate)

    specs = {"in_specs": (SPECS, SPECS, laid_out, None), "out_specs": (SPECS, laid_out)}
    mapped = pm.shard_map(local, mesh, **specs, local=True)
    for i, grads in enumerate([steps[0], poisoned, *steps[1:]]):
        before, donate = held, i >= 2
        held, state = mapped(held, pm.to_local(grads, mesh, SPECS), state, donate)
        assert all((held[k] is before[k]) == (donate and world.real) for k in held)
    state = pm.to_whole(state, mesh, laid_out)
    actual = pm.to_whole(held, mesh, SPECS), state.nu
    torch.testing.assert_close(actual, by_torch(params, steps), rtol=1e-10, atol=1e-10)
    assert state.count == 3 and state.grad_norm == clipped(steps[-1], 2.0)[1].float()


@pytest.mark.transforms
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if "compile" not in name])
@pytest.mark.covers("Optimizer: `shard_optimizer`")
@on("gloo")
def test_a_sharded_step_is_differentiable_in_its_rate_and_gradients(world, transform):
    check_derivatives(world, transform, SHAPES)


@pytest.mark.transforms
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if "compile" in name])
@pytest.mark.covers("Optimizer: `shard_optimizer`")
@on("gloo", ranks=2)
def test_so_it_is_when_compiled(world, transform):
    check_derivatives(world, transform, ["experts", "odd"])  # Each leaf is slow to trace.


def check_derivatives(world, transform, names):
    mesh, specs = world.mesh(dp=2, ep=world.size // 2), {name: SPECS[name] for name in names}
    params = {name: x for name, x in draw(world).items() if name in names}
    held = pm.to_local(params, mesh, specs)

    def local(rate, grads, params):
        sgd = pm.sgd(rate, momentum=0.5, max_grad_norm=2.0)
        init, step, _ = pm.shard_optimizer(sgd, held, mesh, specs, axis="dp")
        return step(params, grads, init(params))[0]

    def flat(params):
        return torch.cat([params[name].flatten() for name in names])

    def whole(rate, grads):
        return flat(params) - rate * flat(clipped(grads, 2.0)[0])

    mapped = pm.shard_map(local, mesh, in_specs=(P(), specs, specs), out_specs=specs)
    check(transform, lambda *a: flat(mapped(*a, params)), whole, randn().abs(), like(params, 1))


@on("gloo")
def test_tied_parameters_cannot_be_donated(world):
    mesh, w = world.mesh(dp=2, ep=2), torch.ones(4)
    params, grads = {"a": w, "b": w.detach()}, {"a": randn(4).float(), "b": randn(4).float()}
    init, step, _ = pm.shard_optimizer(pm.sgd(0.1), params, mesh, P(), axis="dp", sum_over=())
    with pytest.raises(ValueError, match=r'params\["a"\] and params\["b"\] share memory'):
        mesh.run(lambda: step(params, grads, init(params), donate=True), None)
    with pytest.raises(ValueError, match=r'params\["a"\] and grads\["a"\] share memory'):
        mesh.run(lambda: step(grads | {"b": w}, grads, init(params), donate=True), None)
    assert w.tolist() == [1] * 4


def test_bad_arguments_are_refused():
    mesh, params = pm.simulated_mesh(dp=2, ep=2), {"w": torch.ones(4)}

    def make(params=params, axis="dp", sum_over=()):
        return pm.shard_optimizer(pm.sgd(0.1), params, mesh, P(), axis=axis, sum_over=sum_over)

    with pytest.raises(ValueError, match='there is no axis "tp"'):
        make(axis="tp")
    with pytest.raises(ValueError, match=r"sum_over is .* must be among"):
        make(sum_over="ep")
    with pytest.raises(TypeError, match=r'params\["n"\] is 3, but must be a tensor'):
        make({"n": 3})
    with pytest.raises(ValueError, match=r'grads has nothing for params\["w"\]'):
        make().step(params, {"v": torch.ones(4)}, None)


def own_optimizer(direction, elementwise=False):
    """Momentum in a dict, beside a count and a statistic that has no parameter's shape."""

    def init(params):
        sums = tree_map(lambda p: torch.zeros((), dtype=p.dtype), params)
        return {"mean": tree_map(torch.zeros_like, params), "sums": sums, "count": 0}

    def step(params, grads, state, **options):
        mean = tree_map(lambda m, g: 0.5 * m + g, state["mean"], grads)
        params = tree_map(lambda p, m: p - direction(m), params, mean)
        sums = state["sums"] if elementwise else tree_map(torch.sum, mean)
        return params, {"mean": mean, "sums": sums, "count": state["count"] + 1}

    if elementwise:
        step.elementwise = True
    return pm.Optimizer(init, step)


def orthogonalised(m):
    if m.ndim < 2:
        return m / m.norm()
    u, _, v = torch.linalg.svd(m, full_matrices=False)
    return u @ v


@pytest.mark.parametrize("rule", ["sign", "orthogonal"])
@on("simulated", "gloo")
def test_your_own_optimizer_gives_its_unsharded_update(world, rule):
    own = own_optimizer(torch.sign, True) if rule == "sign" else own_optimizer(orthogonalised)
    mesh, params, steps = world.mesh(dp=2, ep=2), draw(world), [draw(world), draw(world)]
    shards = pm.to_local(params, mesh, SPECS)
    sharded = pm.shard_optimizer(own, shards, mesh, SPECS, axis="dp", sum_over=())
    assert sharded.state_specs["mean"]["copied"] == P(None, "dp")

    def run(optimizer, params, steps):
        state = optimizer.init(params)
        for grads in steps:
            params, state = optimizer.step(params, grads, state)
        return params, state

    specs = {"in_specs": (SPECS, [SPECS, SPECS]), "out_specs": (SPECS, sharded.state_specs)}
    actual = pm.shard_map(lambda *args: run(sharded, *args), mesh, **specs)(params, steps)
    torch.testing.assert_close(actual, run(own, params, steps))


def test_any_state_has_specs_and_moves_with_its_experts():
    config, order = pm.MoEConfig(4, 3, 4, pm.TopK(2)), torch.tensor([2, 0, 3, 1])
    layer, specs = pm.init_moe(pm.key(0), config), pm.moe_specs(config, "ep")
    state = {"means": [layer, like(layer, 1)], "count": torch.tensor(3)}
    each = {"router": {"weight": P()}, "experts": specs["experts"]}
    laid_out = pm.state_specs(state, specs)
    assert laid_out == {"means": [each, each], "count": P()}

    def move(state):
        return pm.move_experts(state, order, config, specs=laid_out)

    moved = pm.shard_map(move, pm.simulated_mesh(ep=2), in_specs=(laid_out,), out_specs=laid_out)
    torch.testing.assert_close(moved(state), tree_map(lambda x: x[order] if x.ndim else x, state))

    model = {"layer": layer, "embedding": randn(4, 4)}
    found = pm.move_experts(
        {"mean": model, "count": 3}, {"layer": order, "embedding": None}, config
    )
    expected = {**model, "layer": tree_map(lambda x: x[order], layer)}
    torch.testing.assert_close(found, {"mean": expected, "count": 3})
