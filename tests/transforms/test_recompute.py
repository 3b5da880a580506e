import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from functools import partial

import pytest
import torch
from torch.func import functionalize, grad, jacrev, vmap
from torch.nn import functional as F

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.ranks import on

close = torch.testing.assert_close

GRADIENTS = {
    "backward": lambda f: lambda x: matrix.through_backward(lambda x, _: f(x), x, ())[0],
    "grad": grad,
    "value_and_grad": lambda f: lambda x: pm.value_and_grad(f)(x)[1],
    "jacrev": jacrev,
    "vmap of grad": lambda f: lambda x: vmap(grad(f))(x[None])[0],
    "grad of vmap": lambda f: grad(lambda x: vmap(f)(x[None])[0]),
}
each_gradient = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)


@pytest.mark.transforms
@each_gradient
def test_keeps_no_activation_and_runs_once_more(gradient):
    hidden = []

    def block(x):
        h = x.exp()
        hidden.append(weakref.ref(torch.func.debug_unwrap(h).untyped_storage()))
        return h.sin()

    def f(x):
        y = pm.remat(block)(x)
        assert hidden[0]() is None
        return y.sum()

    x = randn(3)
    close(gradient(f)(x), x.exp().cos() * x.exp())
    assert len(hidden) == 2


@pytest.mark.transforms
@each_gradient
def test_trees_in_and_out(gradient):
    def block(tree, power, *, index):
        y = tree["x"].sin() ** power
        return {"y": y, "again": y, "input": tree["x"], "idle": y.exp(), "at": index + 1, "n": 2}

    def loss(wrap, x):
        out = wrap(block)({"x": x, "idle": 2 * x, "none": None}, 3, index=torch.tensor(0))
        return (out["y"] * out["again"].cos() * out["input"])[out["at"][None]].sum() * out["n"]

    x = randn(3)
    close(gradient(lambda x: loss(pm.remat, x))(x), grad(lambda x: loss(lambda f: f, x))(x))


@pytest.mark.transforms
@each_gradient
def test_closures(gradient):
    x, constant = randn(3), randn(3)
    close(gradient(lambda x: pm.remat(lambda y: y * constant)(x).sum())(x), constant)
    close(gradient(lambda x: pm.remat(lambda y: y * x)(constant).sum())(x), constant)
    for block in (lambda x: lambda y: y * x, lambda x: lambda y: (y, x)[1]):
        with pytest.raises(ValueError, match="remat: the function closes over a tensor"):
            gradient(lambda x, block=block: pm.remat(block(x))(2 * x).sum())(x)


@pytest.mark.transforms
def test_closures_of_an_outer_transform():
    def inner(outer, x):
        return grad(lambda x: pm.remat(lambda x: (x * outer).sin())(x).sum())(x).sum()

    for f, outer in (
        (grad(inner), randn(3)),
        (vmap(inner, (0, None)), randn(2, 3)),
        (inner, randn(3).requires_grad_()),
    ):
        with pytest.raises(ValueError, match="closes over"):
            f(outer, randn(3))


WRAPPED = {
    "itself": pm.remat,
    "closure": lambda f: pm.remat(lambda x: f(x)),
    "default": lambda f: pm.remat(lambda x, f=f: f(x)),
    "argument": lambda f: partial(pm.remat(lambda f, x: f(x)), f),
    "partial": lambda f: pm.remat(partial(f)),
    "vmap": lambda f: pm.remat(vmap(f)),
    "remat": lambda f: pm.remat(pm.remat(f)),
    "shard_map": lambda f: pm.remat(
        pm.shard_map(f, pm.simulated_mesh(dp=2), in_specs=pm.P("dp"), out_specs=pm.P("dp"))
    ),
}


@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
def test_a_loop_may_rebind_what_the_function_closes_over(wrap):
    def f(x):
        for scale in (2.0, 3.0):
            x = wrap(lambda x: scale * x)(x)  # noqa: B023
        return x.sum()

    assert grad(f)(torch.ones(2)).tolist() == [6, 6]


def test_the_function_may_rebind_what_it_closes_over():
    key = pm.key(0)

    def draw():
        nonlocal key
        key, drawn = pm.split(key, 2)
        return drawn

    x = torch.ones(8, requires_grad=True)
    y = pm.remat(lambda x: x * pm.uniform(draw(), x.shape))(x)
    for _ in range(2):
        close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)
    close(key, pm.split(pm.key(0), 2)[0])


def test_a_second_run_sees_recursion_and_the_same_global_functions():
    activation = F.silu

    def power(x, n=3):
        return x * power(x, n - 1) if n else float(activation is F.silu)

    assert grad(pm.remat(power))(torch.tensor(2.0)) == 12


@pytest.mark.transforms
def test_dual_numbers_inside():
    x = randn(3).requires_grad_()
    close(pm.remat(matrix.dual_tangent)(torch.sin, x, x), x * x.cos())


WITH_A_DUAL = {
    "closure": lambda x, dual: pm.remat(lambda x: (x * dual).sin())(x),
    "argument": lambda x, dual: pm.remat(lambda x, y: (x * y).sin())(x, dual),
    "scan": lambda x, dual: pm.scan(lambda x, _: ((x * dual).sin(), ()), x, (), length=1)[0],
}


@pytest.mark.transforms
@pytest.mark.parametrize("name", [*GRADIENTS][:-1])  # torch has no duals directly under vmap.
@pytest.mark.parametrize("way", WITH_A_DUAL)
def test_a_dual_level_between_a_gradient_and_remat(name, way):
    gradient, x, y, direction = GRADIENTS[name], randn(3), randn(3), randn(3)

    def slope(f):
        return lambda x: matrix.dual_tangent(lambda y: (f(x, y) + x * y).sum(), y, direction)

    close(gradient(slope(WITH_A_DUAL[way]))(x), grad(slope(lambda x, y: (x * y).sin()))(x))


@pytest.mark.transforms
@each_gradient
def test_keys(gradient):
    def dropout(x, key):
        return x * pm.bernoulli(pm.fold_in(key, 1), 0.5, x.shape)

    ones = torch.ones(64)
    kept = gradient(lambda x: pm.remat(dropout)(x, pm.key(0)).sum())(ones)
    assert torch.equal(kept, dropout(ones, pm.key(0)))


def test_impure_functions_raise(device):
    x = randn(8, device=device)
    with pytest.raises(ValueError, match="global generator"):
        grad(lambda x: pm.remat(F.dropout)(x).sum())(x)
    with pytest.raises(ValueError, match="writes to an argument"):
        pm.remat(torch.Tensor.exp_)(2 * x.requires_grad_())


class Balanced(torch.nn.Module):
    def forward(self, x):
        self.loss = x.square()
        self.load = x.detach().abs()
        return x.sin()


def side_doors():
    """Pairs of a block that stores a loss, and a function that fetches it."""
    total, losses, layer, hooked = 0, [], Balanced(), torch.nn.Tanh()

    def add(x):
        nonlocal total
        total = total + x.square()
        return x.sin()

    hooked.register_forward_hook(lambda module, args, y: losses.append(args[0]))
    yield add, lambda: total
    yield lambda x: losses.append(x.square()) or x.sin(), losses.pop
    yield hooked, losses.pop
    yield layer, lambda: layer.loss
    yield pm.remat(layer), lambda: layer.loss


@pytest.mark.transforms
@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("uses_result", [False, True])
def test_a_loss_may_not_leave_by_a_side_door(name, uses_result):
    # Torch refuses a mapped tensor as soon as it is used, before there is any gradient.
    mapped = RuntimeError, "batched == nullptr"
    error, message = mapped if "vmap" in name else (ValueError, "remat: a gradient has reached")
    for block, fetch in side_doors():

        def loss(x, block=block, fetch=fetch):
            y = pm.remat(block)(x)
            return (fetch() + y if uses_result else fetch()).sum()

        with pytest.raises(error, match=message):
            GRADIENTS[name](loss)(randn(3))


@pytest.mark.transforms
def test_a_side_door_is_shut_at_every_level():
    layer = Balanced()

    def loss(x):
        return (pm.remat(layer)(x) + layer.loss).sum()

    def passed_on(x):
        return grad(lambda x: (pm.remat(layer)(x).sum(), layer.loss), has_aux=True)(x)[1].sum()

    for f in (torch.no_grad()(grad(loss)), grad(passed_on), GRADIENTS["backward"](passed_on)):
        with pytest.raises(ValueError, match="remat: a gradient has reached"):
            f(randn(3))


@pytest.mark.transforms
def test_a_stored_tensor_that_needs_no_argument_keeps_its_gradient():
    def loss(x):
        stored = []
        y = pm.remat(lambda y: stored.append(x.square()) or y.sin())(x)
        return (y + stored[0]).sum()

    x = randn(3)
    close(grad(loss)(x), x.cos() + 2 * x)


@pytest.mark.transforms
@each_gradient
def test_what_needs_no_gradient_may_be_stored(gradient):
    layer, cache = Balanced(), {}

    def block(x):
        if not cache:
            cache["scale"] = torch.full((3,), 2.0)
        return cache["scale"] * layer(x)

    x = randn(3)
    close(gradient(lambda x: pm.remat(block)(x).sum())(x), 2 * x.cos())


def test_a_detached_tensor_may_be_stored_and_used():
    layer, x = Balanced(), randn(3)
    close(grad(lambda x: (pm.remat(layer)(x) * layer.load).sum())(x), x.cos() * x.abs())


def test_a_result_may_not_hide_a_tensor():
    x = randn(3).requires_grad_()
    for box in (
        make_dataclass("Output", ["y"]),
        make_dataclass("Output", ["y"], slots=True),
        lambda y: torch.distributions.Normal(y, 1.0),
        lambda y: lambda: y,
    ):
        with pytest.raises(TypeError, match=r"remat: result\[1\] is a \w+, which holds a tensor"):
            pm.remat(lambda x, box: (x, box(x.sin())))(x, box)
    given, config = torch.nn.Linear(1, 1), pm.MoEConfig(4, 3, 4, pm.TopK(2), F.silu)
    assert pm.remat(lambda x, given: (x, given, config))(x, given)[1:] == (given, config)


@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_is_as_in_the_forward_pass(device, enabled):
    dtypes = []

    def block(w, x):
        y = x @ w
        dtypes.append(y.dtype)
        return y.sin()

    w, x = (randn(8, 8, device=device, dtype=torch.float32).requires_grad_() for _ in range(2))
    with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
        losses = [f(w, x).sum() for f in (pm.remat(block), block)]
    with torch.autocast(device.type, torch.bfloat16, enabled=not enabled):
        actual, expected = (torch.autograd.grad(loss, (w, x)) for loss in losses)
    assert dtypes == [torch.bfloat16 if enabled else torch.float32] * 3
    close(actual, expected, rtol=0, atol=0)


def test_a_mapped_call_makes_one_gradient_of_a_shared_weight():
    shapes = []

    def block(w, x):
        w = w + 0
        if w.requires_grad:
            w.register_hook(lambda g: shapes.append(torch.func.debug_unwrap(g).shape))
        return (x @ w).sin()

    def f(w):
        return vmap(pm.remat(lambda w, x: block(w, x)), (None, 0))(w, randn(5, 3)).sum()

    grad(f)(randn(3, 3))
    assert shapes == [(3, 3)]


@pytest.mark.transforms
def test_functionalize():
    x = randn(3)
    close(grad(functionalize(pm.remat(lambda x: x.sin().sum())))(x), x.cos())


@pytest.mark.transforms
def test_the_compiler_recomputes():
    def saved(f):
        sizes = []
        g, x = matrix.compiled(f), randn(8, 8).requires_grad_()
        g(x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()), lambda t: t
        ):
            g(x)
        return sum(sizes)

    def f(x):
        return ((x @ x).sin() @ x).sin()

    assert saved(pm.remat(f)) == 64 < saved(f)


def sharded_block(w, x):
    whole = pm.all_gather(x, "dp", dim=0)
    noise = pm.uniform(pm.fold_in(pm.key(0, device=x.device), 7), x.shape, dtype=x.dtype)
    mixed = (x @ pm.pvary(w, "dp")).sin() * whole.mean(0) * noise * (1 + pm.axis_index("dp"))
    return pm.psum(mixed.sum(), "dp")


def whole_block(w, x):
    noise = pm.uniform(pm.fold_in(pm.key(0, device=x.device), 7), (2, 3), dtype=x.dtype)
    parts = [(rows @ w).sin() * x.mean(0) * noise * (1 + i) for i, rows in enumerate(x.split(2))]
    return sum(parts).sum()


@pytest.mark.transforms
@on("simulated", "gloo", "simulated-gpu", ranks=2)
def test_collectives(world):
    mesh, specs = world.mesh(dp=2), (pm.P(), pm.P("dp"))
    w, x = randn(3, 3, device=world.device), randn(4, 3, device=world.device)
    expected = matrix.autograd(whole_block, w, x)
    block = pm.remat(sharded_block)
    for gradient in (
        grad(block, (0, 1)),
        lambda *xs: pm.value_and_grad(block, argnums=(0, 1))(*xs)[1],
    ):
        close(pm.shard_map(gradient, mesh, in_specs=specs, out_specs=specs)(w, x), expected)
    # From outside, the mesh has returned before the backward pass, which may be on another thread.
    mapped = pm.shard_map(block, mesh, in_specs=specs, out_specs=pm.P())
    close(grad(mapped, (0, 1))(w, x), expected)
    inputs = matrix.tracked((w, x))
    with ThreadPoolExecutor(1) as thread:
        close(thread.submit(torch.autograd.grad, mapped(*inputs), inputs).result(), expected)


@pytest.mark.transforms
def test_compiles_with_collectives():
    mesh, specs = pm.simulated_mesh(dp=2), (pm.P(), pm.P("dp"))
    w, x = randn(3, 3), randn(4, 3)
    f = matrix.compiled(
        pm.shard_map(pm.remat(sharded_block), mesh, in_specs=specs, out_specs=pm.P())
    )
    close(matrix.through_backward(f, w, x), matrix.autograd(whole_block, w, x))


def test_a_noisy_layer_gives_the_same_bits(device):
    config = pm.MoEConfig(16, 16, 4, pm.TopK(2, noise=1.0))
    params, x = random_params(config, device), randn(24, 16, device=device)

    def block(params, x, key):
        y, routing = pm.moe(params, x, config, key=key)
        return y.square().mean() + pm.balance_loss(routing)

    key = pm.key(0, device=device)
    actual, expected = (pm.value_and_grad(f)(params, x, key) for f in (pm.remat(block), block))
    close(actual, expected, rtol=0, atol=0)


@pytest.mark.transforms
def test_the_backward_pass_may_start_in_compiled_code():
    x = randn(3).requires_grad_()
    loss = 3 * pm.remat(lambda x: x.sin().sum())(x)
    torch.compiler.reset()
    torch.compile(lambda: loss.backward(), backend="eager")()
    close(x.grad, 3 * x.cos())


@pytest.mark.transforms
def test_an_expert_parallel_layer():
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2))
    params, x = random_params(config), randn(6, 4)
    block = pm.remat(lambda params, x: pm.moe(params, x, config, axis="ep")[0])
    gradient = pm.value_and_grad(lambda params, x: pm.psum(block(params, x).sin().sum(), "ep"))
    specs = pm.moe_specs(config, "ep")
    step = pm.shard_map(
        gradient, pm.simulated_mesh(ep=2), in_specs=(specs, pm.P("ep")), out_specs=(pm.P(), specs)
    )
    (expected,) = matrix.autograd(lambda params: oracle.layer(params, x, 2).sin().sum(), params)
    close(step(params, x)[1], expected)


@pytest.mark.transforms
@pytest.mark.parametrize("gradient", [grad, lambda f: lambda x: pm.value_and_grad(f)(x)[1]])
def test_forward_over_reverse_keeps_no_inner_value(gradient):
    inner, alive = [], []

    def block(x, scale):
        hidden = (scale * x).sin()
        alive.append(sum(memory() is not None for memory in inner))
        inner.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return hidden.square()

    def curvature(wrap):
        def slope(x, scale):  # The block closes over what only forward mode follows.
            step = wrap(lambda x: block(x, scale))
            return gradient(lambda x: step(step(step(step(x)))).sum())(x)

        return torch.func.jvp(slope, (x, x.cos()), (x.sin(), x))

    x = torch.randn(5, dtype=torch.float64)
    actual = curvature(pm.remat)
    assert alive == [0] * 8
    torch.testing.assert_close(actual, curvature(lambda f: f))
