"""The module, beside the pure function."""

import copy

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_leaves

import puremoe as pm
from puremoe.interop.nn import MoE
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.interop.nets import CONFIG, assert_close, reloaded

CONFIGS = {
    "plain": CONFIG,
    "options": pm.MoEConfig(
        *(8, 12, 5, pm.TopK(2), "gelu", pm.Capacity(1.0, per_sequence=True)),
        gate=pm.CosineGate(4),  # Its "keys" could not be a name in a ParameterDict.
        expert_bias=True,
        shared_hidden=4,
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_module_is_the_pure_function(name, device):
    config, x = CONFIGS[name], randn(3, 6, 8, device=device)
    params, mask = random_params(config, device), x[..., 0] > -1
    layer = MoE(params, config)
    assert_close(layer(x, mask=mask), pm.moe(params, x, config, mask=mask), 0)

    layer(x)[0].sin().sum().backward()
    expected = grad(lambda params: pm.moe(params, x, config)[0].sin().sum())(params)
    assert_close([p.grad for p in tree_leaves(layer.params)], tree_leaves(expected))

    def loss(weights, row):
        return functional_call(layer, weights, (row,))[0].sin().sum()

    each = vmap(grad(loss), (None, 0))(dict(layer.named_parameters()), x)
    assert_close([g.sum(0) for g in each.values()], [p.grad for p in layer.parameters()])


@matrix.each_transform_compiled_alone
@pytest.mark.covers("Layer: `interop.nn.MoE`, by `functional_call`")
def test_the_module_under_transforms(transform):
    config = pm.MoEConfig(4, 2, 3, pm.TopK(2))
    layer = MoE(random_params(config), config)
    weights = {name: randn(*p.shape) for name, p in layer.named_parameters()}

    def loop(weights, x):
        experts = {name: weights[f"experts.{name}"] for name in ("up", "down")}
        params = {"router": {"weight": weights["router.weight"]}, "experts": experts}
        return oracle.layer(params, x, 2)

    matrix.check(
        transform, lambda w, x: functional_call(layer, w, (x,))[0], loop, weights, randn(3, 4)
    )


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_and_copies(assign):
    config, x = CONFIGS["options"], randn(6, 8)
    layer, other = (MoE(random_params(config), config) for _ in range(2))
    assert {"router.keys", "experts.up_bias", "shared.down"} < layer.state_dict().keys()
    assert not other(x)[0].equal(layer(x)[0])
    other.load_state_dict(reloaded(layer.state_dict()), assign=assign)
    assert_close(other(x), layer(x), 0)
    assert copy.deepcopy(layer).float()(x.float())[0].dtype == torch.float32
    assert layer.experts.up.dtype == torch.float64


def test_your_own_experts_with_nested_and_tied_parameters():
    def experts(params, rows, sizes):
        for weight in params["stack"]:
            rows = pm.grouped_matmul(rows, weight, sizes).tanh()
        return rows

    config, tied, x = (
        pm.MoEConfig(8, 8, 5, pm.TopK(2), expert_fn=experts),
        randn(5, 8, 8),
        randn(6, 8),
    )
    params = random_params(config) | {"experts": {"stack": [tied, randn(5, 8, 8), tied]}}
    layer = MoE(params, config)
    assert [*dict(layer.experts.named_parameters())] == ["stack.0", "stack.1"]
    assert_close(layer(x), pm.moe(params, x, config), 0)


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["compile"])
def test_the_module_compiles_whole(transform):
    layer, x = MoE(random_params(CONFIGS["options"]), CONFIGS["options"]), randn(3, 6, 8)
    compiled = matrix.compiled(layer)
    for tokens in x, x[:, :5]:
        assert_close(compiled(tokens), layer(tokens))


@pytest.mark.transforms
def test_an_exported_module_can_be_saved_and_loaded(tmp_path):
    layer, x = MoE(random_params(CONFIG), CONFIG), randn(6, 8)
    torch.export.save(torch.export.export(layer, (randn(6, 8),)), tmp_path / "layer.pt2")
    y, routing = torch.export.load(tmp_path / "layer.pt2").module()(x)
    assert type(routing) is pm.Routing
    assert_close((y, routing), layer(x))


def test_torch_loads_our_named_tuples_without_running_code(tmp_path):
    params = random_params(CONFIG)
    routing = pm.moe(params, randn(6, 8), CONFIG)[1]
    values = routing, pm.plan(routing), pm.routing_stats(routing), pm.adam(0.1).init(params)
    torch.save(values, tmp_path / "values.pt")
    loaded = torch.load(tmp_path / "values.pt", weights_only=True)
    assert [*map(type, loaded)] == [*map(type, values)]
    assert_close(loaded, values, tolerance=0)
