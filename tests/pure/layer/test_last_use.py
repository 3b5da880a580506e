"""The backward pass may write over the pre-activations only when nothing can read them again."""

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.kernels import spent
from tests import matrix, oracle
from tests.helpers import randn, random_params

pytestmark = pytest.mark.transforms
CONFIG = pm.MoEConfig(4, 3, 3, pm.TopK(2))
PARAMS = random_params(CONFIG)
ONCE = {"retain_graph": False, "create_graph": False}


@pytest.fixture(autouse=True)
def overwritten(monkeypatch):
    """Lists whether each backward pass could write over them, as the CPU's kernel then does."""
    claim, claims = spent.claim, []

    def noted(pre):
        claims.append(claim(pre))
        return claims[-1]

    monkeypatch.setenv("PUREMOE_BACKEND", "cpu")
    monkeypatch.setattr(spent, "claim", noted)
    return claims


@pytest.fixture(params=["whole", "in halves"])
def layer(request):
    if request.param == "whole":
        return lambda x: pm.moe(PARAMS, x, CONFIG)[0]
    return lambda x: pm.apply_experts(PARAMS, x, pm.route(PARAMS, x, CONFIG), CONFIG)


def loop(x):
    return oracle.layer(PARAMS, x, 2, "swiglu")


def plain(f, x, dy):
    return torch.autograd.grad(f(x), x, dy)


def functional(f, x, dy):
    return pm.value_and_grad(lambda x: (f(x) * dy).sum())(x.detach())


def per_example(f, x, dy):
    return (
        [functional(f, x, dy)[1]]
        if f is loop
        else vmap(functional, (None, 0, 0))(f, x[None], dy[None])[1].unbind()
    )


def checkpointed(f, x, dy):
    return torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x, dy)


def retained(f, x, dy):
    y = f(x)
    return torch.autograd.grad(y, x, dy, retain_graph=True), torch.autograd.grad(y, x, 2 * dy)


def inner_then_outer(f, x, dy):
    y, pull_back = vjp(f, x)
    with torch.no_grad():
        inner = pull_back(dy, **ONCE)
    return inner, torch.autograd.grad(y, x, dy)


def outer_then_inner(f, x, dy):
    y, pull_back = vjp(f, x)
    return torch.autograd.grad(y, x, dy), pull_back(dy)


def a_record_outlives_the_graph(f, x, dy):
    y, dy = f(x), dy.requires_grad_()
    (first,) = torch.autograd.grad(y, x, dy, create_graph=True)
    return torch.autograd.grad(y, x, dy), torch.autograd.grad(first.square().sum(), dy)


def recorded_but_not_retained(f, x, dy):
    dy = dy.requires_grad_()
    (first,) = torch.autograd.grad(f(x), x, dy, create_graph=True, retain_graph=False)
    return torch.autograd.grad(first.square().sum(), dy)


def the_cotangent_is_differentiated(f, x, dy):
    _, pull_back = vjp(f, x.detach())
    return grad(lambda dy: pull_back(dy, retain_graph=False)[0].square().sum())(dy)


@pytest.mark.parametrize("use", [plain, functional, per_example, checkpointed])
def test_a_last_use_overwrites(use, layer, overwritten):
    x, dy = randn(5, 4).requires_grad_(), randn(5, 4)
    torch.testing.assert_close(use(layer, x, dy), use(loop, x, dy))
    assert overwritten == [True]


@pytest.mark.parametrize(
    "use",
    [
        retained,
        inner_then_outer,
        outer_then_inner,
        a_record_outlives_the_graph,
        recorded_but_not_retained,
        the_cotangent_is_differentiated,
    ],
)
def test_an_earlier_use_does_not(use, layer, overwritten):
    x, dy = randn(5, 4).requires_grad_(), randn(5, 4)
    torch.testing.assert_close(use(layer, x, dy), use(loop, x, dy))
    assert overwritten and not any(overwritten)


def test_a_failed_pass_is_not_retried_on_what_it_overwrote(layer):
    x, dy = randn(5, 4).requires_grad_(), randn(5, 4)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        y = layer(x)
    with y.grad_fn.register_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        torch.autograd.grad(y, x, dy)
    with pytest.raises(RuntimeError, match="already used up"):
        torch.autograd.grad(y, x, dy)


def test_a_traced_backward_pass_may_run_twice(layer):
    x, dy = randn(5, 4).requires_grad_(), randn(5, 4)
    y = layer(x)
    graph = make_fx(lambda dy: torch.autograd.grad(y, x, dy))(dy)
    torch.testing.assert_close([graph(dy), graph(dy)], [plain(loop, x, dy)] * 2)


@pytest.mark.parametrize("transform", ["backward", "double_backward", "jacrev", "hessian"])
def test_under_transforms(transform, layer):
    f, reference = (lambda _, x: layer(x)), (lambda _, x: loop(x))
    torch.testing.assert_close(*matrix.TRANSFORMS[transform](f, reference, PARAMS, randn(3, 4)))
