"""Trees match by key. An `OrderedDict`, such as a `state_dict`, keeps its keys in another order."""

from collections import OrderedDict
from enum import Enum

import pytest
import torch
from torch.testing import assert_close

import puremoe as pm

Unsortable = Enum("Unsortable", "A B")


@pytest.fixture(params=["OrderedDict", "unsortable keys"])
def trees(request):
    """Two makers of `{a: first, b: second}`, whose leaves come in opposite orders."""
    if request.param == "OrderedDict":
        return lambda a, b: {"a": a, "b": b}, lambda a, b: OrderedDict(b=b, a=a)
    first, second = Unsortable
    return lambda a, b: {first: a, second: b}, lambda a, b: {second: b, first: a}


@pytest.mark.parametrize("donate", [False, True])
def test_rates_and_decay(trees, donate):
    forwards, backwards = trees
    optimizer = pm.sgd(forwards(1.0, 2.0), weight_decay=0.25, decay_mask=backwards(True, False))
    for make in forwards, backwards, forwards:
        params = make(torch.ones(1), [torch.ones(1), torch.ones(1)])
        grads = backwards(torch.full([1], 3.0), [torch.full([1], 5.0), torch.full([1], 7.0)])
        params, _ = optimizer.step(params, grads, optimizer.init(params), donate=donate)
        assert_close(params, make(torch.tensor([-2.25]), [*torch.tensor([[-9.0], [-13.0]])]))


def test_a_repeated_step(trees):
    optimizer, (a, b) = pm.sgd(1.0), torch.zeros(2, 1)
    for make in *trees, *trees:
        grads = trees[0](torch.ones(1), 2 * torch.ones(1))
        optimizer.step(make(a, b), grads, optimizer.init(make(a, b)), donate=True)
    assert (a, b) == (-4, -8)


def test_frozen_leaves(trees):
    forwards, backwards = trees
    squares = pm.value_and_grad(
        lambda p: sum(x * x for x in p.values()), frozen=forwards(True, False)
    )
    _, grads = squares(backwards(*torch.tensor([3.0, 5.0])))
    assert_close(grads, backwards(*torch.tensor([0.0, 10.0])))


def test_in_dims(trees):
    forwards, backwards = trees
    lengths = pm.accumulate(
        lambda t: {key: torch.tensor(len(x)) for key, x in t.items()},
        microbatches=2,
        in_dims=(forwards(0, None),),
    )
    assert lengths(backwards(*torch.ones(2, 4))) == forwards(2, 4)


def test_specs(trees):
    forwards, backwards = trees
    specs, lengths = forwards(pm.P("ep"), pm.P()), {}

    def note(t):
        lengths.update({key: len(x) for key, x in t.items()})
        return t

    values = backwards(*torch.randn(2, 4))
    mapped = pm.shard_map(note, pm.simulated_mesh(ep=2), in_specs=(specs,), out_specs=specs)
    assert_close(mapped(values), values)
    assert lengths == forwards(2, 4)


def test_a_sharded_optimizer(trees):
    forwards, backwards = trees
    mesh, params = pm.simulated_mesh(dp=2), backwards(*torch.zeros(2, 4))
    optimizer = pm.shard_optimizer(
        pm.sgd(forwards(1.0, 2.0)), params, mesh, pm.P(), axis="dp", sum_over=()
    )
    step = pm.shard_map(
        lambda p, g: optimizer.step(p, g, optimizer.init(p))[0],
        mesh,
        in_specs=pm.P(),
        out_specs=pm.P(),
    )
    moved = step(params, forwards(torch.ones(4), 3 * torch.ones(4)))
    assert_close(moved, backwards(-torch.ones(4), -6 * torch.ones(4)))


def test_moving_experts(trees):
    forwards, backwards = trees
    config, order = pm.MoEConfig(4, 4, 3, pm.TopK(1)), torch.tensor([2, 0, 1])
    layer, bias = pm.init_moe(pm.key(0), config), torch.arange(3.0)
    moved = pm.move_experts(backwards(layer, bias), forwards(order, None), config)
    assert_close(moved, backwards(pm.move_experts(layer, order, config), bias))


def test_a_checkpoint(tmp_path):
    pm.save(tmp_path / "saved", OrderedDict(b=torch.ones(1), a=torch.zeros(1)))
    assert pm.load(tmp_path / "saved", like=dict.fromkeys("ab", torch.empty(1))) == {"a": 0, "b": 1}
