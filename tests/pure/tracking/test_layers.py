"""The layer and its routing know their mesh axes."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from tests.pure.tracking.losses import draw, mapped, sum_sin
from tests.ranks import on


@on("simulated", "gloo")
def test_a_routing_knows_its_axis(world):
    config = pm.MoEConfig(4, 4, 4, pm.TopK(2))
    params, x = pm.init_moe(pm.key(0), config, dtype=torch.float64), draw(world, 16, 4)
    layout = pm.Parallel("tp", data="dp")
    specs = pm.moe_specs(config, layout), P(layout.axes)

    def measures(params, x, axis=None, over=None):
        if axis:  # One pvary too many.
            params = {**params, "router": pm.pvary(params["router"], axis.axes)}
        routing = pm.remat(lambda *xs: pm.moe(*xs, config, axis=axis)[1])(params, x)
        loss = pm.balance_loss(routing, axis=over) + pm.z_loss(routing)
        return loss, (pm.routing_stats(routing), pm.update_bias(torch.zeros(4), routing))

    def run(**options):
        f = grad(partial(measures, axis=layout, **options), has_aux=True)
        return mapped(world, f, specs, (specs[0], P()))(params, x)

    for over in None, layout:
        assert_close(run(over=over), grad(measures, has_aux=True)(params, x))
    with pytest.raises(ValueError, match='the routing is spread along "dp" too'):
        run(over="tp")

    def elsewhere(params, x):
        return pm.balance_loss(pm.route(params, x, config, axis="tp"), axis=("tp", "dp"))

    with pytest.raises(ValueError, match='the same on all ranks of "dp"'):
        mapped(world, elsewhere, (specs[0], P("tp")), P())(params, x)


def own_experts(gain):
    def f(params, rows, sizes):
        return pm.grouped_matmul(rows * gain, params["up"][:, :4], sizes)

    return {"expert_fn": f}


LAYERS = {
    "plain": lambda gain: {},
    "activation": lambda gain: {"activation": pm.Gated(lambda a, b: (a * gain).sin() * b)},
    "experts": own_experts,
    "scale": lambda gain: {"router": pm.TopK(2, scale=gain)},
    "all tokens": lambda gain: {"router": lambda logits, **_: pm.TopK(2)(logits * gain)},
}


@pytest.mark.parametrize("name", LAYERS)
@on("simulated", "gloo")
def test_a_layer_that_closes_over_a_parameter_and_leaves_an_axis_out(world, name):
    base = pm.MoEConfig(4, 4, 4, pm.TopK(2))
    params, x = pm.init_moe(pm.key(0), base, dtype=torch.float64), draw(world, 8, 4)

    def loss(params, gain, x, axis=None):
        y = pm.moe(params, x, replace(base, **LAYERS[name](gain)), axis=axis)[0]
        return pm.psum(sum_sin(y * gain), ("dp", "tp")) if axis else sum_sin(y * gain)

    specs, gain = (pm.moe_specs(base, "tp"), P(), P(("dp", "tp"))), draw(world).abs()
    f = mapped(world, grad(partial(loss, axis="tp"), (0, 1, 2)), specs, specs)
    with warnings.catch_warnings():  # Real ranks do not see pytest's marks.
        warnings.filterwarnings("ignore", "puremoe: the activation runs unfused")
        assert_close(f(params, gain, x), grad(loss, (0, 1, 2))(params, gain, x))
