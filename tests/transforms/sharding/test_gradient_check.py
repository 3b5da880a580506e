import re

import pytest
import torch

import puremoe as pm
from puremoe import P

MESH = pm.simulated_mesh(dp=2, tp=2)
SPECS = {"scale": P(), "up": P(None, "tp"), "down": P("tp"), "step": P()}, P("dp")


def one_device(params, x):
    return (((x * params["scale"]) @ params["up"]).tanh() @ params["down"]).sin().sum()


def check(*, without=None, extra=None, **options):
    """Check a tensor- and data-parallel MLP that lacks one of its collectives, or has one more."""

    def step(name, collective, x, axis):
        x = x if name == without else collective(x, axis)
        return collective(x, axis) if name == extra else x

    def loss(params, x):
        p = {name: step(name, pm.pvary, leaf, "dp") for name, leaf in params.items()}
        hidden = (step("copy", pm.pvary, x * p["scale"], "tp") @ p["up"]).tanh()
        y = step("reduce", pm.psum, hidden @ p["down"], "tp")
        return step("total", pm.psum, y.sin().sum(), "dp")

    params = {"scale": torch.randn(3), "up": torch.randn(3, 4), "down": torch.randn(4, 3)}
    params["step"] = torch.tensor(7)
    pm.check_gradients(loss, MESH, params, torch.randn(6, 3), in_specs=SPECS, **options)


def blamed(**options):
    try:
        check(**options)
    except AssertionError as error:
        return set(re.findall(r"\S+(?=: off by)|psum is missing", str(error)))
    return set()


EVERY_PARAMETER = {'params["scale"]', 'params["up"]', 'params["down"]'}


@pytest.mark.parametrize("reference", [None, one_device])
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ({}, set()),
        ({"without": "up"}, set()),
        ({"extra": "down"}, set()),
        ({"without": "copy"}, set()),
        ({"without": "reduce"}, {"psum is missing", "x", *EVERY_PARAMETER}),
    ],
)
def test_the_leaves_that_differ_are_named(mistake, expected, reference):
    assert blamed(**mistake, argnums=(0, 1), reference=reference) == expected


def test_a_loss_that_is_not_summed_is_reported():
    assert blamed(without="total", reference=one_device) == {"psum is missing"}


def test_only_the_chosen_arguments_are_checked():
    assert blamed(without="reduce") == {"psum is missing", *EVERY_PARAMETER}
    with pytest.raises(ValueError, match="argnums is 2, but there are 2 arguments"):
        check(argnums=2)


def test_a_gradient_that_cancels_to_zero_is_no_mistake():
    def nll(params, x):
        return -(x @ params["w"] + params["shift"]).log_softmax(-1)[:, 0].sum()

    def loss(params, x):
        return pm.psum(nll(pm.pvary(params, "dp"), x), "dp")

    params, residues = {"w": torch.randn(3, 5), "shift": torch.randn(())}, []
    for x in torch.randn(8, 16, 3):  # Which of them leave a rounding error depends on the CPU.
        residues.append(torch.func.grad(nll)(params, x)["shift"].abs())
        pm.check_gradients(loss, MESH, params, x, in_specs=(P(), P("dp")), reference=nll)
    assert 0 < max(residues) < 1e-5


def test_a_complex_leaf_is_checked():
    def loss(params, x):
        return pm.psum((params["real"] * params["complex"] * x).real.sum(), "dp")

    def reference(params, x):
        return (params["real"] * params["complex"].detach() * x).real.sum()

    params = {"real": torch.ones(()), "complex": torch.tensor(1 + 2j)}
    with pytest.raises(AssertionError, match=r"complex.*off by"):
        pm.check_gradients(
            loss, MESH, params, torch.ones(8), in_specs=(P(), P("dp")), reference=reference
        )
