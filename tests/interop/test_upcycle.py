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


@pytest.mark.parametrize("source", [gpt2, qwen3])
def test_slices_of_the_mlp_add_up_to_it(source):
    mlp, dense, config = source()
    config = replace(config, hidden=8, num_experts=12, router=pm.TopK(6))
    x = torch.randn(30, DIM, dtype=torch.float64)
    y, routing = pm.moe(pm.upcycle(pm.key(0), dense, config, split=3), x, config)
    torch.testing.assert_close(y, mlp(x), rtol=1e-12, atol=1e-12)
    assert routing.experts.unique().numel() == 12


def test_redrawing_replaces_whole_units_with_weights_like_theirs():
    config = pm.MoEConfig(64, 200, 3, pm.TopK(2))
    gate, up, down = (mean + std * torch.randn(200, 64) for mean, std in [(1, 2), (-3, 1), (0, 5)])
    dense = {"up": torch.cat([gate, up]), "down": down.T}
    experts = pm.upcycle(pm.key(0), dense, config, redraw=0.25)["experts"]
    parts = *experts["up"].chunk(2, 1), experts["down"].mT
    units = (parts[0] != gate).any(-1)
    assert units.sum(1).tolist() == [50] * 3 and len(units.unique(dim=0)) == 3
    for new, old in zip(parts, (gate, up, down), strict=True):
        assert (new != old).equal(units[..., None].expand_as(new))
        old = old.expand_as(new)
        assert abs(new[units].mean() - old[units].mean()) < 0.05 * old.std()
        assert abs(new[units].std() / old[units].std() - 1) < 0.05
    assert abs(torch.stack([x[units].flatten() for x in parts]).corrcoef().triu(1)).max() < 0.05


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
    mapped = vmap(lambda key: pm.upcycle(key, dense, config, redraw=0.5))(keys)
    torch.testing.assert_close(
        mapped["experts"]["up"][1], pm.upcycle(keys[1], dense, config, redraw=0.5)["experts"]["up"]
    )
    routers = mapped["router"]["weight"]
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
    _, dense, config = qwen3()
    with pytest.raises(ValueError, match="split needs a LinearGate"):
        pm.upcycle(pm.key(0), dense, replace(config, hidden=12, gate=pm.CosineGate()), split=2)
