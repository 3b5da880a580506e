import pytest
import torch
from torch.func import grad, vmap
from torch.nn.functional import softplus

import puremoe as pm

CALLS = [
    "MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(k=2))",
    "MoEConfig(dim=8, hidden=16, num_experts=4, router=Sinkhorn(k=1, score='sigmoid'), "
    "activation=softplus, capacity=Capacity(factor=1.25, priority='score'), "
    "gate=CosineGate(width=4), shared_hidden=8)",
    "Gated(f=softplus, parts=1)",
    "Capacity(slots=3)",
    "Parallel(experts='ep', data=('a', 'b'), chunks=2)",
    'P(None, ("dp", "ep"), parts={1: 2})',
    "simulated_mesh(dp=2, ep=4)",
]


@pytest.mark.parametrize("call", CALLS)
def test_settings_print_as_the_call_that_makes_them(call):
    assert repr(eval(call, {**vars(pm), "softplus": softplus})) == call


def test_routers_that_hold_data_print_its_shape():
    ids = torch.zeros(40, 2, dtype=torch.int64)
    assert repr(pm.Hash(ids, 2)) == "Hash(ids=<int64 [40, 2]>, k=2)"
    assert repr(pm.Replay(ids, scale=2.0)) == "Replay(recorded=<int64 [40, 2]>, scale=2.0)"


def test_a_routing_prints_its_load_and_what_it_lost(device):
    logits, mask = torch.eye(3, device=device)[[2, 0, 2, 2]], torch.arange(4, device=device) < 3
    routing = pm.TopK(1)(logits, mask=mask)
    assert repr(routing._replace(kept=pm.plan(routing, capacity=1).kept)) == (
        "<Routing: [4] tokens, 1 of 3 experts each, load [1, 0, 1], "
        "choices dropped: 1, tokens masked: 1>"
    )
    assert repr(pm.TopK(1)(torch.eye(64, device=device)[:5])).endswith("load 0 to 1>")


def test_a_routing_prints_under_transforms():
    printed = []

    def f(logits):
        routing = pm.TopK(2)(logits)
        printed.append(repr(routing))
        return routing.weights.sum()

    vmap(grad(f))(torch.randn(2, 5, 3))
    assert printed == ["<Routing: [5] tokens, 2 of 3 experts each>"]


def test_a_routing_of_anything_else_prints_its_fields():
    assert repr(pm.Routing(*[pm.P("dp")] * 4)).startswith('Routing(experts=P("dp"), weights=P(')
