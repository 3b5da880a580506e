"""Hooks, wrappers and parametrisations on the module's children, and what its config holds."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.func import functional_call
from torch.nn.utils import parametrize, prune

import puremoe as pm
from puremoe.interop.nn import MoE
from puremoe.pure.routers.steered import Steered
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.interop.nets import CONFIG, assert_close, reloaded

SHARED = replace(CONFIG, shared_hidden=4, shared_gate=True)
CONFIGS = {
    "shared": SHARED,
    "lottery": replace(CONFIG, capacity=pm.Capacity(0.5, priority="lottery", per_sequence=True)),
    "expert choice": replace(CONFIG, router=pm.ExpertChoice(), gate=pm.CosineGate(4)),
    "null experts": replace(CONFIG, router=pm.TopP(0.7), null_experts=2, budget=1.5),
    "soft": replace(SHARED, router=pm.Soft(2)),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_hooks_run_and_change_nothing_by_themselves(name):
    config, x = CONFIGS[name], randn(3, 6, 8).requires_grad_()
    layer, calls = MoE(random_params(config), config), []

    def results():
        y, routing = layer(x.where(mask[..., None], torch.nan), mask=mask, key=pm.key(0))
        loss = y.sin().sum() + pm.balance_loss(routing)
        return y, routing, torch.autograd.grad(loss, [x, *layer.parameters()])

    mask = x[..., 0] > -1
    expected = results()
    for name, child in layer.named_children():
        child.register_forward_hook(lambda *_, name=name: calls.append(name))
        child.register_full_backward_hook(lambda *_, name=name: calls.append(name))
    assert_close(results(), expected)
    assert sorted(calls) == sorted([*layer.params] * 2)


def test_a_hook_costs_expert_choice_no_rows():
    def experts(params, rows, sizes):
        seen.append(len(rows))
        return rows

    config, seen = replace(CONFIG, router=pm.ExpertChoice(1.0), expert_fn=experts), []
    layer, x = MoE(random_params(config), config), randn(20, 8)
    layer(x)
    layer.router.register_forward_hook(lambda *_: None)
    layer(x)
    assert seen == [20, 20]


def test_hooks_may_replace_inputs_and_outputs():
    params, x = random_params(CONFIG), randn(6, 8)
    layer = MoE(params, CONFIG, drop_in=True)
    layer.router.register_forward_hook(lambda m, a, out: out._replace(weights=3 * out.weights))
    layer.experts.register_forward_hook(lambda module, args, y: y + 1)
    layer.router.register_forward_pre_hook(lambda module, args: 2 * args[0])
    params = params | {"router": {"weight": 2 * params["router"]["weight"]}}
    assert_close(layer(x), 3 * oracle.layer(params, x, 2) + 1)


def test_parametrisations_pruning_and_wrappers():
    params, x = random_params(CONFIG), randn(6, 8)
    layer, keep = MoE(copy.deepcopy(params), CONFIG, drop_in=True), torch.rand(5, 8, 12) < 0.5
    parametrize.register_parametrization(layer.router, "weight", nn.Tanh())
    prune.custom_from_mask(layer.experts, "down", keep)
    layer.experts = checkpoint_wrapper(layer.experts)

    def loss(params):
        experts = params["experts"] | {"down": params["experts"]["down"] * keep}
        router = {"weight": params["router"]["weight"].tanh()}
        return oracle.layer({"router": router, "experts": experts}, x, 2).sin().sum()

    (expected,) = matrix.autograd(loss, params)
    for _ in range(2):  # Pruning makes its weight anew at each call.
        layer.zero_grad()
        layer(x).sin().sum().backward()
    assert_close(layer.router.parametrizations.weight.original.grad, expected["router"]["weight"])
    assert_close(layer.experts.down_orig.grad, expected["experts"]["down"])
    with pytest.raises(TypeError, match="experts is wrapped in a CheckpointWrapper"):
        _ = layer.params


class Sharpened(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, logits, **options):
        return pm.TopK(2)(logits * self.weight, **options)


def gate_with(f, gate, up):
    return f(gate) * up


TRAINABLE = {
    "activation.weight": lambda: {"activation": nn.PReLU().double()},
    "activation_owner.weight": lambda: {"activation": nn.PReLU().double().forward},
    "activation_f_0.weight": lambda: {
        "activation": pm.Gated(partial(gate_with, nn.PReLU().double()))
    },
    "router_fn.weight": lambda: {"router": Sharpened()},
    "router_scale": lambda: {"router": pm.TopK(2, scale=nn.Parameter(torch.tensor(2.0)))},
}


@pytest.mark.filterwarnings("ignore:puremoe. the activation runs unfused")  # PReLU has a weight.
@pytest.mark.parametrize("name", TRAINABLE)
def test_what_the_config_holds_is_trained_and_saved(name):
    configs, x = [replace(CONFIG, **TRAINABLE[name]()) for _ in range(2)], randn(6, 8)
    layer, other = (MoE(random_params(config), config, drop_in=True) for config in configs)
    before = copy.deepcopy(layer)
    layer(x).sin().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert layer.get_parameter(name) != before.get_parameter(name)
    expected = pm.moe(layer.params, x, configs[0])[0]
    assert_close(functional_call(before, dict(layer.named_parameters()), x), expected, 0)
    other.load_state_dict(reloaded(layer.state_dict()), assign=True)
    assert_close(other(x), expected, 0)
    layer.config = CONFIG
    assert name not in layer.state_dict()


def test_a_module_in_the_config_may_be_replaced():
    config, x = replace(CONFIG, activation=nn.PReLU()), randn(6, 8)
    layer = MoE(params := random_params(config), config, drop_in=True)
    layer.activation = nn.Tanh()
    assert_close(layer(x), oracle.layer(params, x, 2, torch.tanh))


def test_a_router_that_stands_in_gets_the_stored_bias():
    config = replace(CONFIG, router=Steered(pm.TopK(2), torch.tensor([0.0, 0, 0, 9, 0])))
    params, x, router = random_params(config), randn(20, 8), pm.TopK(1)
    for routing in (
        MoE(params, config)(x, router=router)[1],
        pm.moe(params, x, config, router=router)[1],
        pm.route(params, x, config, router=router),
    ):
        assert (routing.experts == 3).all()
