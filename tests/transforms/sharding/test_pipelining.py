import weakref
from functools import partial

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from tests import matrix
from tests.helpers import randn, random_params
from tests.matrix import autograd, autograd_hvp, like, pick, stack
from tests.ranks import on


def stage(params, x):
    return x + (x @ params["w"] + params["b"]).sin()


def stages(count, device="cpu"):
    return {"w": randn(count, 3, 3, device=device) / 2, "b": randn(count, 3, device=device)}


def in_turn(params, x):
    for i in range(len(params["w"])):
        x = stage(pick(params, i), x)
    return x


def spec(each, interleaved):
    return P("pp", parts={0: each if interleaved else 1})


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Mesh: `pipeline`")
@on("simulated")
def test_under_a_transform(world, transform):
    run = pm.pipeline(stage, "pp", microbatches=2)
    mapped = pm.shard_map(run, world.mesh(pp=2), in_specs=(P("pp"), P()), out_specs=P())
    matrix.check(transform, mapped, in_turn, stages(2), randn(4, 3))


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["backward", "second_order", "vmap_of_grad"])
@on("gloo", "nccl", ranks=2)
def test_real_ranks_under_a_transform(world, transform):
    run = pm.pipeline(stage, "pp", microbatches=2, interleaved=True)
    mapped = pm.shard_map(run, world.mesh(pp=2), in_specs=(spec(2, True), P()), out_specs=P())
    x = randn(4, 3, device=world.device)
    matrix.check(transform, mapped, in_turn, stages(4, world.device), x)


@pytest.mark.transforms
@pytest.mark.parametrize(
    ("each", "microbatches", "interleaved"), [(1, 1, False), (2, 3, False), (2, 6, True)]
)
@on()
def test_results_and_gradients_on_each_rank(world, each, microbatches, interleaved):
    """Each stage's result and what all stages share count in the loss too."""
    params, device = stages(4 * each, world.device), world.device
    x, scale = randn(6, 3, device=device), randn(3, device=device)

    def shared(params, carried, scale):
        y = stage(params, carried["x"]) * scale
        return {"x": y, "odd": ~carried["odd"], "steps": carried["steps"] + 1}, y

    def piped(params, x, scale):
        options = {"microbatches": microbatches, "interleaved": interleaved, "has_aux": True}
        carried = {"x": x, "odd": x > 0, "steps": torch.arange(microbatches, device=device)}
        y, trail = pm.pipeline(shared, "pp", **options)(params, carried, scale)
        return y["x"].square().sum() + trail.cos().sum(), (y, trail.flatten(1, 2))

    def looped(params, x, scale):
        trail = [x]
        for i in range(4 * each):
            trail.append(stage(pick(params, i), trail[-1]) * scale)
        steps = torch.arange(microbatches, device=device) + 4 * each
        y, trail = {"x": trail[-1], "odd": x > 0, "steps": steps}, torch.stack(trail[1:])
        return y["x"].square().sum() + trail.cos().sum(), (y, trail)

    specs = spec(each, interleaved), P(), P()
    step = pm.value_and_grad(piped, argnums=(0, 1, 2), has_aux=True)
    mapped = pm.shard_map(step, world.mesh(pp=4), in_specs=specs, out_specs=(P(), specs))
    grads = autograd(lambda *args: looped(*args)[0], params, x, scale)
    assert_close(mapped(params, x, scale), (looped(params, x, scale), grads))


@pytest.mark.transforms
@on("simulated", "gloo", ranks=2)
def test_what_an_idle_rank_computes_reaches_no_derivative(world):
    """The second stage has no real root for the pipeline's input."""

    def root(params, x):
        return (x + params).sqrt() + 50

    def loss(params, x):
        y, aux = pm.pipeline(lambda *a: (root(*a),) * 2, "pp", microbatches=2, has_aux=True)(
            params, x
        )
        return y.square().sum() + aux[1].sum()

    def whole(params, x):
        y = root(params[1], root(params[0], x))
        return y.square().sum() + y.sum()

    def derivatives(args, direction):
        both = grad(loss, (0, 1))
        again = grad(lambda args: pm.psum((both(*args)[0] * direction[0]).sum(), "pp"))(args)
        return both(*args), jvp(both, args, direction)[1], again

    args, specs = (torch.tensor([9.0, -30.0]).double(), randn(4)), (P("pp"), P())
    direction = like(args, 1)[0], torch.zeros(4).double()
    mapped = pm.shard_map(
        derivatives, world.mesh(pp=2), in_specs=(specs,) * 2, out_specs=(specs,) * 3
    )
    curvature = autograd_hvp(whole, args, direction)
    assert_close(mapped(args, direction), (autograd(whole, *args), curvature, curvature))


@pytest.mark.transforms
def test_a_compiled_gradient_and_a_mapped_one():
    params, xs = stages(2), randn(2, 2, 3)

    def mapped(f):
        layout = {"in_specs": (P("pp"), P()), "out_specs": P("pp")}
        return pm.shard_map(f, pm.simulated_mesh(pp=2), **layout)

    gradient = grad(matrix.scalar(pm.pipeline(stage, "pp", microbatches=1)))
    expected = [autograd(matrix.scalar(in_turn), params, x)[0] for x in xs]
    assert_close(mapped(vmap(gradient, (None, 0), 1))(params, xs), stack(expected, 1))
    assert_close(matrix.compiled(mapped(gradient))(params, xs[0]), expected[0])


@on("simulated", "gloo")
def test_routings_come_out_and_know_their_ranks(world):
    config, x = pm.MoEConfig(4, 3, 4, pm.TopK(2)), randn(2, 6, 4)
    layers = matrix.variants(random_params(config), 2)

    def block(layer, x, axis=None):
        y, routing = pm.moe(layer, x, config, axis=axis)
        return x + y, routing

    def piped(params, x):
        _, routings = pm.pipeline(block, "pp", microbatches=2, has_aux=True)(params, x, "ep")
        return pm.balance_loss(pick(routings, 1)), routings.experts.flatten(1, 2)

    def looped(layers):
        y, first = block(layers[0], x)
        second = block(layers[1], y)[1]
        return pm.balance_loss(second), torch.stack([first.experts, second.experts])

    specs = {"router": P("pp"), "experts": P("pp", "ep")}
    layout = {"in_specs": (specs, P(None, "ep")), "out_specs": ((P(), P(None, None, "ep")), specs)}
    mapped = pm.shard_map(pm.value_and_grad(piped, has_aux=True), world.mesh(pp=2, ep=2), **layout)
    grads = autograd(lambda layers: looped(layers)[0], layers)[0]
    assert_close(mapped(stack(layers), x), (looped(layers), stack(grads)))


@on("gloo", ranks=2)
def test_a_stage_holds_the_inner_activations_of_one_microbatch(world):
    inner, held = [], []

    def watched(params, x):
        hidden = (x @ params["w"]).exp()
        inner.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        held.append(sum(ref() is not None for ref in inner))
        return hidden.sin()

    step = pm.value_and_grad(matrix.scalar(pm.pipeline(watched, "pp", microbatches=8)))
    layout = {"in_specs": (P("pp"), P()), "out_specs": (P(), P("pp"))}
    pm.shard_map(step, world.mesh(pp=2), **layout)(stages(2), randn(8, 3))
    assert held == [1] * 2 * (8 + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"microbatches": 3}, r"x has shape \[4, 3\], which does not divide into 3"),
        ({"interleaved": True}, r"another order. That takes a spec with parts=\{0: 2\}"),
        ({"specs": (spec(2, True), P())}, "with interleaved=False the stages would run in another"),
        ({"specs": (P(), P())}, r'params\["b"\] is the same on all ranks of mesh axis "pp"'),
        ({"specs": (P("pp"), P("pp"))}, 'x must be the same on all ranks of mesh axis "pp"'),
        ({"stage": lambda p, x: x[:1]}, r"took .*\[2, 3\].* and returned .*\[1, 3\]"),
        ({"has_aux": True}, r"must return \(x, aux\)"),
    ],
)
def test_what_would_give_another_result_is_refused(change, message):
    options = {"stage": stage, "axis": "pp", "microbatches": 2, **change}
    specs = options.pop("specs", (P("pp"), P()))
    loss = matrix.scalar(pm.pipeline(**options))
    step = pm.shard_map(grad(loss), pm.simulated_mesh(pp=2), in_specs=specs, out_specs=specs[0])
    with pytest.raises((ValueError, TypeError), match=f"pipeline: .*{message}"):
        step(stages(4), randn(4, 3))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="eager")])
def test_computed_parameters_are_held_to_the_arguments_specs(interleaved, wrap):
    run = pm.pipeline(lambda d, x: 10 * x + d, "pp", microbatches=1, interleaved=interleaved)

    def digits(given, other=P()):  # noqa: B008
        specs = {"in_specs": (given, other, P()), "out_specs": P()}
        f = pm.shard_map(lambda ds, _, x: run(ds + 1, x), pm.simulated_mesh(pp=2), **specs)
        return wrap(f)(torch.arange(4), torch.arange(4), torch.tensor([0]))

    right, wrong = spec(2, interleaved), spec(2, not interleaved)
    assert digits(right) == 1234
    for specs in (wrong,), (right, wrong):
        with pytest.raises(Exception, match=r"params is computed.* in another order"):
            digits(*specs)
