"""What varies is tracked through `torch.compile`, around a mesh and inside one."""

from functools import partial

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from tests.matrix import autograd, compiled, through_backward
from tests.pure.tracking.losses import (
    MLP,
    SPECS,
    clipped_step,
    draw,
    mapped,
    mlp_inputs,
    one_device,
    parallel,
    sum_sin,
    two_mlps,
)
from tests.ranks import on


@pytest.mark.slow
@pytest.mark.transforms
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on("simulated", "gloo", "nccl", ranks=2)
def test_a_compiled_step(world, backend):
    args, step = mlp_inputs(world), clipped_step(parallel)
    f = compiled(mapped(world, step, SPECS, MLP), backend)
    for _ in range(2):
        assert_close(f(*args), clipped_step(one_device)(*args))


@pytest.mark.slow
@pytest.mark.transforms
@on("gloo")
def test_compiled_code_inside_a_mesh(world):
    args = mlp_inputs(world)
    step = mapped(world, compiled(clipped_step(parallel)), SPECS, MLP)
    assert_close(step(*args), clipped_step(one_device)(*args))

    # One compiled function serves operands that vary in other ways, and losses of both kinds.
    product = compiled(lambda x, w: (x @ w).tanh())
    loss = two_mlps(pm.psum, lambda _: lambda p, x: pm.psum(product(x, p["up"]) @ p["down"], "tp"))
    actual = mapped(world, partial(through_backward, loss), SPECS, SPECS)(*args)
    assert_close(actual, autograd(one_device, *args))

    def habit(w, x):
        return pm.pmean(through_backward(lambda w, x: product(x, w).mean(), w, x)[0], "dp")

    w, x = args[0]["up"], args[1]
    expected = autograd(lambda w: (x @ w).tanh().mean(), w)[0]
    assert_close(mapped(world, habit, (P(), P("dp")), P())(w, x), expected)


@pytest.mark.slow
@pytest.mark.transforms
@on("gloo", ranks=2)
def test_compiled_remat_and_graph_breaks(world):
    args = mlp_inputs(world)
    loss = compiled(mapped(world, two_mlps(pm.psum, pm.remat), SPECS, P()))
    assert_close(through_backward(loss, *args), autograd(one_device, *args))

    def total(x, axis):
        torch._dynamo.graph_break()
        return pm.psum(x, axis)

    torch.compiler.reset()
    loss = torch.compile(mapped(world, two_mlps(total), SPECS, P()), backend="aot_eager")
    for _ in range(2):
        assert_close(through_backward(loss, *args), autograd(one_device, *args))


@pytest.mark.transforms
@on("simulated")
def test_compiled_code_inside_a_simulated_mesh(world):
    def norm(w, x):
        return pm.global_norm(grad(lambda w: pm.psum(sum_sin(x @ w), "dp"))(w))

    w, x = draw(world, 3), draw(world, 4, 3)
    f = mapped(world, compiled(norm, "eager"), (P(), P("dp")), P())
    for _ in range(2):
        assert_close(f(w, x), grad(lambda w: sum_sin(x @ w))(w).norm())
