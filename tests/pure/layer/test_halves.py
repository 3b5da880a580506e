"""`route` and `apply_experts`."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import puremoe as pm
from tests import oracle
from tests.helpers import randn, random_params
from tests.matrix import check, each_transform_compiled_alone

CONFIG = pm.MoEConfig(5, 3, 4, pm.TopK(2))
OPTIONS = {
    "plain": {},
    "biases": {"expert_bias": True, "weighting": "before"},
    "lottery": {"capacity": pm.Capacity(0.7, priority="lottery")},
    "sequences": {"capacity": pm.Capacity(0.8, per_sequence=True, priority="score")},
    "budget": {"router": pm.ReLU(), "budget": 1.0, "null_experts": 1, "capacity": 3},
    "expert choice": {"router": pm.ExpertChoice(1.5)},
}


def halves(params, x, config, **options):
    routing = pm.route({"router": params["router"]}, x, config, **options)
    axis = options.get("axis")
    return pm.apply_experts({"experts": params["experts"]}, x, routing, config, axis=axis), routing


@pytest.mark.parametrize("name", OPTIONS)
def test_moe_is_the_two_in_a_row(name, device):
    config = replace(CONFIG, **OPTIONS[name])
    params, x = random_params(config, device), randn(2, 6, 5, device=device)
    mask = torch.arange(12, device=device).view(2, 6) % 5 > 0
    x[~mask] = torch.nan
    options = {"mask": mask, "key": pm.key(0, device=device)}
    assert_close(halves(params, x, config, **options), pm.moe(params, x, config, **options))


@each_transform_compiled_alone
@pytest.mark.covers("Layer: `route`, then `apply_experts`")
def test_under_transforms(transform, device):
    args = random_params(CONFIG, device), randn(4, 5, device=device)
    check(transform, lambda *a: halves(*a, CONFIG)[0], lambda *a: oracle.layer(*a, 2), *args)


@pytest.mark.parametrize("options", [{}, {"capacity": 8}, {"null_experts": 2}], ids=str)
def test_on_a_mesh(options):
    config = replace(CONFIG, **options)
    params, x, specs = random_params(config), randn(8, 5), pm.moe_specs(config, "ep")

    def loss(params, x):
        return pm.psum(halves(params, x, config, axis="ep")[0].sin().sum(), "ep")

    mesh, in_specs = pm.simulated_mesh(ep=2), (specs, pm.P("ep"))
    actual = pm.shard_map(torch.func.grad(loss), mesh, in_specs=in_specs, out_specs=specs)
    expected = torch.func.grad(lambda *args: pm.moe(*args, config)[0].sin().sum())
    assert_close(actual(params, x), expected(params, x))


def test_any_routing_will_do_and_other_tokens_than_were_routed(device):
    params, x = random_params(CONFIG, device), randn(3, 5, device=device)
    experts = torch.tensor([[3, 3], [0, 3], [3, 1]], device=device)
    routing = pm.Routing(experts.int(), randn(3, 2, device=device))
    each = [[oracle.expert(params["experts"], e, x[t]) for e in experts[t]] for t in range(3)]
    terms = torch.stack([torch.stack(row) for row in each]) * routing.weights[..., None]
    assert_close(pm.apply_experts(params, x, routing, CONFIG), terms.sum(1))
    terms[:2, 1] = 0  # Expert 3 is full after its two first choices.
    assert_close(pm.apply_experts(params, x, routing, replace(CONFIG, capacity=2)), terms.sum(1))
    assert_close(pm.moe(params, x, CONFIG, router=lambda *_, **__: routing)[1].logits.shape, (3, 4))


@each_transform_compiled_alone
@pytest.mark.covers("Layer: `dispatch` of a row for each choice")
def test_dispatch_takes_a_row_for_each_choice(transform, device):
    experts = torch.tensor([[[2, 0], [0, 1]], [[1, 2], [2, 0]]], device=device)
    x, weights = randn(2, 2, 2, 3, device=device), randn(2, 2, 2, device=device)
    plan = pm.plan(pm.Routing(experts, weights), num_experts=3, capacity=2)
    order = [2, 1, 4, 3, 0, 6]  # By expert, then by choice, then by token; two of each.

    def by_hand(x, weights):
        return (x * weights[..., None]).reshape(8, 3)[order]

    check(transform, lambda x, weights: pm.dispatch(x, plan, weights), by_hand, x, weights)


def test_errors():
    params, x = random_params(CONFIG), randn(3, 5)
    bare = pm.Routing(torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
    for call, message in [
        (lambda: pm.route({}, x, CONFIG), r'route: params\["router"\] is missing'),
        (lambda: pm.route(params, x, replace(CONFIG, router=pm.Soft())), "Soft mixes tokens"),
        (
            lambda: pm.apply_experts(params, x[:2], bare, CONFIG),
            r"routing.experts has shape \[3, 1\]",
        ),
        (
            lambda: pm.apply_experts(params, x, bare._replace(experts=bare.experts + 4), CONFIG),
            "holds 4",
        ),
        (lambda: pm.plan(bare), "pass num_experts"),
        (lambda: pm.balance_loss(bare), "routing.logits is None"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_router_that_borrows_traits_is_still_called():
    inner, x, params = pm.TopK(2), randn(6, 5), random_params(CONFIG)

    def worst(logits, **options):
        return inner(-logits, **options)

    class Proxy:
        __call__ = staticmethod(worst)

        def __getattr__(self, name):
            return getattr(inner, name)

    class Subclass(pm.TopK):
        traits, __call__ = pm.TopK.traits, staticmethod(worst)

    worst.traits = inner.traits
    expected = (x @ params["router"]["weight"].T).topk(2, largest=False).indices
    for router in worst, Proxy(), Subclass(2):
        assert torch.equal(pm.moe(params, x, CONFIG, router=router)[1].experts, expected)
        assert torch.equal(pm.route(params, x, CONFIG, router=router).experts, expected)
