"""Bad input gets an error that names the argument, the value and the remedy."""

import re
from dataclasses import replace

import pytest
import torch

import puremoe as pm

CONFIG = pm.MoEConfig(8, 4, 4, pm.TopK(2))
PARAMS, X = pm.init_moe(pm.key(0), CONFIG), torch.ones(3, 8)
ROUTING = pm.TopK(2)(torch.zeros(3, 4))
PLAN, ROWS, WEIGHT = pm.plan(ROUTING), torch.ones(6, 8), torch.ones(2, 5, 8)


def moe(params=PARAMS, x=X, config=CONFIG, **options):
    return pm.moe(params, x, config, **options)


def experts(**changes):
    changed = {name: p for name, p in (PARAMS["experts"] | changes).items() if p is not None}
    return PARAMS | {"experts": changed}


def config(**changes):
    return replace(CONFIG, **changes)


VALUE_ERRORS = {
    "moe: x has width 48, but config.dim is 8": lambda: moe(x=torch.ones(3, 48)),
    "x is torch.int64; cast it to": lambda: moe(x=X.long()),
    '["up"] is torch.float32, but x is torch.float64; cast one': lambda: moe(x=X.double()),
    '["up"] is on cpu, but x is on meta; move one': lambda: moe(x=X.to("meta")),
    'params["experts"]["down"] is missing': lambda: moe(experts(down=None)),
    'params["router"] is missing': lambda: moe({"experts": PARAMS["experts"]}),
    '["up_bias"] would be ignored': lambda: moe(experts(up_bias=torch.ones(4, 8))),
    '["up"] has shape [4, 8, 8], but must be [4, 4, 8]': lambda: moe(
        config=config(activation="relu")
    ),
    "has shape [4, 8, 8], but must be [5, 8, 8]": lambda: moe(config=config(num_experts=5)),
    "gate's output has shape [3, 8], but must be [3, 4]": lambda: moe(
        config=config(gate=lambda _, x: x)
    ),
    "mask is torch.float32, but must be torch.bool": lambda: moe(mask=torch.ones(3)),
    "mask has shape [4], but must be [3]": lambda: moe(mask=torch.ones(4, dtype=torch.bool)),
    "bias has shape [3], but must be [4]": lambda: moe(bias=torch.ones(3)),
    "k is 5, but there are 4 experts; lower k": lambda: config(router=pm.TopK(5)),
    "k is 3, but there are 2 experts": lambda: pm.Sinkhorn(3)(torch.ones(1, 2)),
    "k is 0, but must be an integer of at least 1": lambda: pm.TopK(0),
    "activation is 'swish'; use one of 'swiglu'": lambda: config(activation="swish"),
    "score is 'tanh'; use one of": lambda: pm.TopK(1, score="tanh"),
    "router is 2; pass a router": lambda: config(router=2),
    "shared_gate is set, but shared_hidden is 0": lambda: config(shared_gate=True),
    "Soft takes neither a capacity": lambda: config(router=pm.Soft(), capacity=2),
    "neither a capacity nor a weighting": lambda: moe(config=config(capacity=2), router=pm.Soft()),
    "output has shape [3, 4], but must be [3, 8]": lambda: moe(router=pm.Soft(2)),
    "groups is 3, which does not divide 4": lambda: config(
        router=pm.TopK(1, groups=3, keep_groups=1)
    ),
    "leaves 2 experts, fewer than k=3": lambda: config(router=pm.TopK(3, groups=2, keep_groups=1)),
    "groups is 2 and keep_groups None; set both": lambda: pm.TopK(1, groups=2),
    "keep_groups is 3, but groups is 2": lambda: pm.TopK(1, groups=2, keep_groups=3),
    "noise=0.1 and jitter=0.0 need a key": lambda: moe(router=pm.TopK(1, noise=0.1)),
    "capacity is -1; use None": lambda: config(capacity=-1),
    "capacity is 1.25; use None, a number of slots": lambda: config(capacity=1.25),
    "factor is -1.0, but must be": lambda: pm.Capacity(-1.0),
    "give exactly one": lambda: pm.Capacity(1.0, slots=2),
    '"lottery" needs a key': lambda: moe(
        config=config(capacity=pm.Capacity(1, priority="lottery"))
    ),
    "group_size is 2, which does not divide 3": lambda: pm.plan(
        ROUTING, capacity=pm.Capacity(1, group_size=2)
    ),
    "ids covers 2 tokens, but there are 3": lambda: moe(router=pm.Hash(torch.arange(2))),
    "experts holds 4, but there are 4 experts": lambda: moe(
        router=pm.Replay(torch.full((3, 1), 4))
    ),
    "weights has shape [3], but must be [3, 2]": lambda: pm.plan(ROUTING._replace(weights=X[:, 0])),
    "dispatch: x has shape [6, 8], but must be [3, D]": lambda: pm.dispatch(ROWS, PLAN),
    "combine: rows has shape [3, 8], but must be [6, D]": lambda: pm.combine(X, PLAN, None),
    "sizes [4, 3] sum to 7, but there are 6 rows": lambda: pm.grouped_matmul(ROWS, WEIGHT, [4, 3]),
    "no size may be negative": lambda: pm.grouped_matmul(ROWS, WEIGHT, torch.tensor([-1, 3])),
    "sizes has shape [1], but must be [2]": lambda: pm.grouped_matmul(ROWS, WEIGHT, [6]),
    "weight has shape [2, 8, 5], but must be [E, out, 8]": lambda: pm.grouped_matmul(
        ROWS, WEIGHT.mT, [3, 3]
    ),
    "noise is 0, but must be the router's": lambda: pm.load_importance_loss(ROUTING, 0),
    "dtype is torch.int32; use float64": lambda: pm.init_moe(pm.key(0), CONFIG, dtype=torch.int32),
}
TYPE_ERRORS = {
    "x is a ndarray; pass a torch tensor": lambda: moe(x=X.numpy()),
    "call moe(params, x, config)": lambda: pm.moe(PARAMS, CONFIG, X),
    "routing is a tuple, but must be a Routing": lambda: pm.z_loss(moe()),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_message(message):
    with pytest.raises(
        TypeError if message in TYPE_ERRORS else ValueError, match=re.escape(message)
    ):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
