"""Running an optimizer on whole values, while its state rests in shards."""

from typing import Any

from torch import Tensor

from puremoe.pure import tree
from puremoe.pure.optim.optimizers import Optimizer
from puremoe.pure.sharding.collectives import shard, unshard
from puremoe.pure.sharding.mesh import group_of
from puremoe.pure.sharding.specs import P, leaf_specs, regroup
from puremoe.pure.tree import Tree

_WHO = "shard_optimizer"


def on_whole_values(optimizer: Optimizer, specs: Tree, state_specs: Tree) -> Optimizer:
    """An optimizer of shards, for a rule that may look across a leaf. Every rank does all of it."""

    def init(params: Tree) -> Any:
        return _each(_cut, optimizer.init(_each(_join, params, specs)), state_specs)

    def step(params: Tree, grads: Tree, state: Any, **options: Any) -> Any:
        options = {name: x for name, x in options.items() if name not in ("specs", "donate")}
        given = _each(_join, (params, grads, state), (specs, specs, state_specs))
        return _each(_cut, tuple(optimizer.step(*given, **options)), (specs, state_specs))

    return Optimizer(init, step)


def _each(f: Any, values: Tree, specs: Tree) -> Tree:
    leaves, structure = tree.flatten(values)
    return tree.unflatten(structure, map(f, leaves, leaf_specs(_WHO, specs, values, "state")))


def _join(x: Tensor, spec: P) -> Tensor:
    for dim, axes in enumerate(spec.dims):
        if axes:
            ranks = group_of(_WHO, axes).size
            x = regroup(unshard(x, axes, dim=dim), dim, ranks, spec.parts.get(dim, 1))
    return x


def _cut(x: Tensor, spec: P) -> Tensor:
    for dim, axes in enumerate(spec.dims):
        if axes:
            ranks = group_of(_WHO, axes).size
            x = shard(regroup(x, dim, spec.parts.get(dim, 1), ranks), axes, dim=dim)
    return x
