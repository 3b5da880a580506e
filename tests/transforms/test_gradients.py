import weakref
from dataclasses import dataclass

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.nn import functional as F

import puremoe as pm
from tests import matrix
from tests.helpers import randn

close = torch.testing.assert_close


def loss(params, x, scale=1.0):
    return scale * F.silu(x @ params["w"] + params["b"]).square().mean()


@pytest.fixture
def params():
    return {"w": randn(3, 3), "b": randn(3)}


def test_argnums_and_keywords(params):
    x = randn(4, 3)
    d_params, dx = matrix.autograd(lambda p, x: loss(p, x, 2.0), params, x)
    value, grads = pm.value_and_grad(loss)(params, x, scale=2.0)
    close((value, grads), (loss(params, x, 2.0), d_params))
    assert list(grads) == ["w", "b"]
    assert not any(t.requires_grad for t in (value, *grads.values(), *params.values()))
    close(pm.value_and_grad(loss, argnums=-2)(params, x, 2.0)[1], dx)
    close(pm.value_and_grad(loss, argnums=(1, 0))(params, x, 2.0)[1], (dx, d_params))
    close(pm.value_and_grad(loss, argnums=(1,))(params, x, 2.0)[1], (dx,))


def test_aux_is_any_tree():
    def f(x):
        return x.sum(), {"best": x.argmax(), "twice": 2 * x, "name": "a", "none": None}

    (_, aux), _ = pm.value_and_grad(f, has_aux=True)(torch.tensor([1.0, 3.0]))
    assert (aux["best"], aux["name"], aux["none"]) == (1, "a", None)
    assert aux["twice"].numpy().tolist() == [2, 6]  # A plain tensor, with no history.


def test_leaves_without_a_gradient():
    params = {"w": torch.tensor([1.0, 2.0]), "at": torch.tensor([1]), "n": 3, "idle": randn(2)}
    _, grads = pm.value_and_grad(lambda p: (p["w"][p["at"]] ** p["n"]).sum())(params)
    expected = {"w": torch.tensor([0.0, 12.0]), "at": torch.tensor([0]), "idle": 0 * randn(2)}
    close(grads, {**expected, "n": None})
    close(pm.value_and_grad(lambda x: torch.ones(()))(torch.ones(2))[1], torch.zeros(2))


def test_the_same_tensor_twice_is_two_variables():
    x = torch.tensor(3.0)
    assert pm.value_and_grad(lambda p: p[0] * p[1] ** 2 * x)([x, x])[1] == [27, 54]


@pytest.mark.parametrize("frozen", [{"a": True, "b": False}, lambda p: {k: k == "a" for k in p}])
def test_frozen_subtrees_get_no_backward_pass(frozen):
    def f(p):
        assert not p["a"][0].requires_grad
        return (p["a"][0] * p["a"][1] * p["b"]).sum()

    params = {"a": [randn(4), randn(4)], "b": randn(4)}
    _, grads = pm.value_and_grad(f, frozen=frozen)(params)
    close(grads, {"a": [0 * params["b"]] * 2, "b": params["a"][0] * params["a"][1]})
    sgd = pm.sgd(0.1)
    close(sgd.step(params, grads, sgd.init(params))[0]["a"], params["a"], rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_switched_off(params, mode):
    x = randn(4, 3)
    expected = matrix.autograd(loss, params, x)[0]
    with mode():
        _, grads = pm.value_and_grad(loss)(matrix.tracked(params), x + 0)
    close(grads, expected)
    assert not grads["w"].requires_grad


@pytest.mark.transforms
def test_is_differentiable_through_a_closure(params):
    x, direction = randn(4, 3), randn(4, 3)

    def f(x):
        return pm.value_and_grad(lambda p: loss(p, x))(params)[1]["w"].square().sum()

    (expected,) = matrix.autograd(
        lambda x: matrix.autograd(loss, params, x)[0]["w"].square().sum(), x
    )
    close(grad(f)(x), expected)
    close(matrix.autograd(f, x)[0], expected)
    close(grad(lambda xs: vmap(f)(xs).sum())(x[None])[0], expected)
    close(jvp(f, (x,), (direction,))[1], (expected * direction).sum())


@pytest.mark.transforms
@pytest.mark.parametrize("outer", [lambda f: f, vmap])
def test_frees_activations_during_the_backward_pass(outer):
    alive = []

    def f(x):
        first = x.exp()
        last = first.exp().exp()
        storage = weakref.ref(torch.func.debug_unwrap(last).untyped_storage())
        first.register_hook(lambda _: alive.append(storage() is not None))
        return last.sin().sum()

    outer(pm.value_and_grad(f))(randn(2, 3))
    outer(grad(f))(randn(2, 3))
    assert alive == [False, True]


@pytest.mark.transforms
def test_compiles_a_step(params):
    def f(params, x, *, name):
        return loss(params, x), {"top": x.argmax(), "name": name}

    step = pm.value_and_grad(f, argnums=(0, 1), has_aux=True, frozen=(False, True))
    x = randn(4, 3)
    (value, aux), grads = matrix.compiled(step)(params, x, name="a")
    assert aux == {"top": x.argmax(), "name": "a"}
    expected = matrix.autograd(loss, params, x)[0], 0 * x
    close((value, grads), (loss(params, x), expected))


@dataclass
class Unregistered:
    w: torch.Tensor


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("f", "options", "argument", "message"),
    [
        (torch.sin, {}, ONES, r"shape \[2\], not a floating-point scalar"),
        (torch.argmax, {}, ONES, "torch.int64 tensor"),
        (lambda x: (x.sum(), x), {}, ONES, "pass has_aux=True"),
        (torch.sum, {"has_aux": True}, ONES, r"must return \(value, aux\)"),
        (torch.sum, {"argnums": 1}, ONES, "argnums has 1, but there are 1 positional"),
        (torch.sum, {"argnums": (0, -1)}, ONES, "names an argument twice"),
        (torch.sum, {"argnums": "x"}, ONES, "argnums is 'x'"),
        (torch.sum, {}, 2.0, r"args\[0\] holds no floating-point tensor"),
        (torch.sum, {}, Unregistered(ONES), "only Unregistered"),
        (torch.sum, {"frozen": {"b": True}}, {"a": ONES}, "frozen must have the structure"),
        (torch.sum, {"frozen": "a"}, {"a": ONES}, "frozen holds 'a'"),
        (ONES, {}, ONES, "pass the function"),
    ],
)
def test_bad_input(f, options, argument, message):
    with pytest.raises((ValueError, TypeError), match=f"value_and_grad: .*{message}"):
        pm.value_and_grad(f, **options)(argument)
    ONES.clone().requires_grad_().sum().backward()  # This raises if a transform was left running.
