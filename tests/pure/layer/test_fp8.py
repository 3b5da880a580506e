"""The layer with `precision="fp8"`."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad, vmap
from torch.nn import functional as F

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import output_and_gradients, randn, random_params, relative_errors
from tests.ranks import on

CONFIG = pm.MoEConfig(32, 16, 3, pm.TopK(2), expert_bias=True, precision="fp8")


def e4m3(x, largest):
    scale = (largest.clamp(min=1e-30) / 448).log2().ceil().exp2()
    return (x / scale).float().to(torch.float8_e4m3fn).to(x) * scale


def by_row(x):
    return e4m3(x, x.abs().amax(-1, keepdim=True))


def outer(a, b):
    bits = [(x.abs().amax(-1, keepdim=True) / 448).log2().ceil() for x in (a, b)]
    half = (sum(bits).max() - sum(bits)) / 2
    raised = (440 * (x + y).exp2() for x, y in zip(bits, (half.floor(), half.ceil()), strict=True))
    left, right = map(e4m3, (by_row(a), by_row(b)), raised)
    return left.T @ right


def by_hand(params, x, routing, dy):
    """The output, and the gradients of the tokens and of both weights, an expert at a time."""
    y, dx, d_up, d_down = map(torch.zeros_like, (x, x, params["up"], params["down"]))
    for e, (up, down) in enumerate(zip(params["up"], params["down"], strict=True)):
        token, choice = (routing.experts == e).nonzero(as_tuple=True)
        weight, rows, d_out = routing.weights[token, choice, None], x[token], dy[token]
        pre = by_row(rows) @ by_row(up).T + params["up_bias"][e]
        hidden, pull = torch.func.vjp(lambda x: F.silu(x[:, :16]) * x[:, 16:], pre)
        y[token] += weight * (by_row(hidden) @ by_row(down).T + params["down_bias"][e])
        (d_pre,) = pull(weight * (by_row(d_out) @ e4m3(down, down.abs().max())))
        dx[token] += by_row(d_pre) @ e4m3(up, up.abs().max())
        d_up[e], d_down[e] = outer(d_pre, rows), outer(d_out, weight * hidden)
    return y, dx, d_up, d_down


def test_it_is_the_stated_arithmetic(device):
    params, (x, dy) = random_params(CONFIG, device), randn(2, 40, 32, device=device)
    x, dy = (z * torch.logspace(-3, 1, 40).to(z)[:, None] for z in (x, dy))  # Some rows underflow.
    routing, experts = pm.route(params, x, CONFIG), params["experts"]

    def layer(x, up, down):
        return pm.apply_experts({"experts": experts | {"up": up, "down": down}}, x, routing, CONFIG)

    actual = output_and_gradients(layer, x, experts["up"], experts["down"], of=dy)
    torch.testing.assert_close(actual, [*by_hand(experts, x, routing, dy)], rtol=1e-9, atol=1e-9)


@matrix.each_transform_compiled_alone
@pytest.mark.covers('Layer: `precision="fp8"`, to within its rounding')
def test_derivatives_pass_through_the_rounding(transform):
    actual, expected = matrix.TRANSFORMS[transform](
        lambda params, x: pm.moe(params, x, CONFIG)[0] / 8,
        lambda params, x: oracle.layer(params, x, 2) / 8,
        random_params(CONFIG),
        randn(6, 32),
    )
    actual, expected = (
        torch.cat([x.flatten() for x in matrix.tree_leaves(y)]) for y in (actual, expected)
    )
    assert 0 < relative_errors([actual], [expected])[0] < 0.15


def dtype_for(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.mark.parametrize("maps_weights", [False, True])
def test_a_member_does_not_depend_on_the_others(maps_weights, device):
    params = random_params(CONFIG, device, dtype_for(device))
    x = randn(3, 150, 32, device=device, dtype=dtype_for(device))
    each = matrix.stack([params] * 3) if maps_weights else params
    loss = pm.value_and_grad(
        lambda p, x: pm.moe(p, x, CONFIG)[0].float().sin().sum(), argnums=(0, 1)
    )
    run = vmap(loss, (0 if maps_weights else None, 0))
    before = matrix.pick(run(each, x), 1)
    x[0] *= 1e9
    x[2] = torch.nan
    if maps_weights:
        each["experts"]["down"][0] *= 1e9
    torch.testing.assert_close(matrix.pick(run(each, x), 1), before, rtol=0, atol=0)


def test_an_outlier_a_zero_row_and_an_empty_expert(device):
    params = random_params(CONFIG, device, dtype_for(device))
    x, dy = randn(2, 20, 32, device=device, dtype=dtype_for(device))
    x[3, 5], x[4], dy[6], params["experts"]["up"][1, 2] = 1e6, 0, 0, 0
    fixed = pm.Replay(torch.tensor([[0, 1]] * 20, device=device))
    found = output_and_gradients(lambda *a: pm.moe(*a, CONFIG, router=fixed)[0], params, x, of=dy)
    assert all(y.isfinite().all() for y in found)
    grads = grad(lambda p: pm.moe(p, x, CONFIG, router=fixed)[0].sum())(params)["experts"]
    assert all(g[0].any() and not g[2].any() for g in grads.values())


def test_an_infinity_is_not_clipped_away(device):
    params = random_params(CONFIG, device, dtype_for(device))
    x, dy = randn(2, 20, 32, device=device, dtype=dtype_for(device))
    dy[3, 5] = torch.inf
    _, pull = torch.func.vjp(lambda p, x: pm.moe(p, x, CONFIG)[0], params, x)
    grads, dx = pull(dy)
    assert not any(grads["experts"][name].isfinite().all() for name in ("up", "down"))
    assert dx.isfinite().all(-1).tolist() == [token != 3 for token in range(20)]


@on("simulated", "gloo")
def test_on_a_mesh(world):
    config = replace(CONFIG, num_experts=4)
    params, x = random_params(config), matrix.like(randn(8, 32), 0)
    specs = {"in_specs": (pm.moe_specs(config, "ep"), pm.P("ep")), "out_specs": pm.P("ep")}
    layer = pm.shard_map(lambda *a: pm.moe(*a, config, axis="ep")[0], world.mesh(ep=4), **specs)
    expected = output_and_gradients(lambda *a: pm.moe(*a, config)[0], params, x)
    assert max(relative_errors(output_and_gradients(layer, params, x), expected)) < 1e-4


def test_what_it_cannot_round_is_refused():
    params, x = random_params(CONFIG), randn(4, 32)
    for options in {"weighting": "before"}, {"expert_fn": print}, {"router": pm.Soft()}:
        with pytest.raises(ValueError, match="fp8 takes neither"):
            replace(CONFIG, **options)
    with pytest.raises(ValueError, match="precision is 'fp4'"):
        replace(CONFIG, precision="fp4")
    with pytest.raises(ValueError, match=r"this activation, because .* not elementwise"):
        pm.moe(params, x, replace(CONFIG, activation=pm.Gated(lambda a, b: a.softmax(-1) * b)))
    params["experts"]["up"] = pm.quantize(params["experts"]["up"], "fp8")
    with pytest.raises(ValueError, match="packed or adapted"):
        pm.moe(params, x, CONFIG)
