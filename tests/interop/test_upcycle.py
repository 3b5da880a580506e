"""Upcycled layers, beside the dense MLPs of transformers that they came from."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad, vmap

import puremoe as pm
from tests.interop.models import DIM, tiny_model, transformers


def gpt2():
    """Biases, tanh GELU, and weights kept as `[in, out]`."""
    sizes = {"n_embd": DIM, "n_inner": 24, "n_head": 2, "n_layer": 1, "vocab_size": 8}
    mlp = transformers.GPT2Model(transformers.GPT2Config(**sizes)).h[0].mlp.double().eval()
    for value in mlp.state_dict().values():
        value.normal_()
    dense = {"up": mlp.c_fc.weight.T, "down": mlp.c_proj.weight.T}
    dense |= {"up_bias": mlp.c_fc.bias, "down_bias": mlp.c_proj.bias}
    return mlp, dense, pm.MoEConfig(DIM, 24, 4, pm.TopK(2), mlp.act, expert_bias=True)


def qwen3():
    mlp = tiny_model("qwen3_moe").model.layers[0].mlp.double()
    up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    return mlp, {"up": up, "down": mlp.down_proj.weight}, pm.MoEConfig(DIM, 24, 4, pm.TopK(2))


@pytest.mark.parametrize("source", [gpt2, qwen3])
@pytest.mark.parametrize(
    "changes",
    [{}, {"router": pm.TopK(1, normalize=True)}, {"shared_hidden": 8, "shared_gate": True}],
)
def test_the_layer_computes_what_the_mlp_did(source, changes):
    mlp, dense, config = source()
    config, x = replace(config, **changes), torch.randn(3, 5, DIM, dtype=torch.float64)
    y, routing = pm.moe(pm.upcycle(pm.key(0), dense, config), x, config)
    torch.testing.assert_close(y, mlp(x), rtol=1e-12, atol=1e-12)
    assert routing.experts.unique().numel() == config.num_experts


def test_training_parts_the_experts_and_leaves_the_mlp_alone():
    mlp, dense, config = gpt2()
    x, optimizer = torch.randn(32, DIM, dtype=torch.float64), pm.adam(0.01)
    before = mlp(x)
    params = pm.upcycle(pm.key(0), {name: p.detach() for name, p in dense.items()}, config)
    grads = grad(lambda params: pm.moe(params, x, config)[0].square().mean())(params)
    params, _ = optimizer.step(params, grads, optimizer.init(params), donate=True)
    assert not any(p[0].equal(p[1]) for p in params["experts"].values())
    assert mlp(x).equal(before)


def test_the_router_is_that_of_init_moe_for_each_mapped_key():
    _, dense, config = qwen3()
    keys = pm.split(pm.key(0), 2)
    routers = vmap(lambda key: pm.upcycle(key, dense, config)["router"]["weight"])(keys)
    assert routers[1].equal(pm.init_moe(keys[1], config, dtype=torch.float64)["router"]["weight"])


def test_mistakes_are_named():
    mlp, dense, config = gpt2()
    cases = [
        (mlp, config, "dense is a GPT2MLP"),
        (dense, replace(config, expert_bias=False), "biases go with expert_bias=True"),
        (dense | {"up": mlp.c_fc.weight}, config, r'dense\["up"\] is \[in, out\]'),
        (dense, replace(config, activation="swiglu"), r"\[24, 16\], but must be \[48, 16\]"),
        (dense | {"down": dense["down"].float()}, config, r'dense\["down"\] is torch.float32'),
    ]
    for given, config, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            pm.upcycle(pm.key(0), given, config)
