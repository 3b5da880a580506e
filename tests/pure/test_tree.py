from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import register_dataclass

from puremoe.pure import tree


def registered_with_torch():
    @dataclass
    class Pair:
        left: torch.Tensor
        right: dict

    register_dataclass(Pair)
    return Pair(torch.ones(1), {"b": torch.ones(2), "a": torch.ones(3)})


def test_opens_nodes_registered_with_torch_after_import():
    pair = registered_with_torch()
    doubled = tree.map(lambda x: 2 * x, pair)
    assert type(doubled) is type(pair)
    assert [x.sum() for x in tree.leaves(doubled)] == [2, 6, 4]


@pytest.mark.transforms
@pytest.mark.parametrize("make", [registered_with_torch, lambda: {"b": torch.ones(2), "a": None}])
def test_compiles(make):
    value = make()
    total = torch.compile(
        lambda t: sum(x.sum() for x in tree.leaves(tree.map(torch.add, t, t))),
        fullgraph=True,
        backend="eager",
    )(value)
    assert total == 2 * sum(x.numel() for x in tree.leaves(value))


@pytest.mark.transforms
def test_compiles_on_a_dict_with_no_tensor():
    def scaled(x):
        return x * sum(tree.leaves(tree.map(lambda n: 2 * n, {"b": 1, "a": {"c": 2}})))

    assert torch.compile(scaled, fullgraph=True, backend="eager")(torch.ones(())) == 6


def test_dicts_match_by_key_and_keep_their_order():
    result = tree.map(lambda x, y: x - y, {"b": 5, "a": 3}, {"a": 1, "b": 2})
    assert list(result.items()) == [("b", 3), ("a", 2)]


def test_broadcast():
    assert tree.broadcast({"a": None, "b": 7}, {"a": [1, 2], "b": 3}) == [None, None, 7]
    with pytest.raises(ValueError, match="key"):
        tree.broadcast({"c": 0}, {"a": 1})
