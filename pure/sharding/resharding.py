"""From one layout on a mesh to another."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure import internals, tracking, tree
from puremoe.pure.sharding import planner
from puremoe.pure.sharding.collectives import all_to_all, ppermute, shard, unshard
from puremoe.pure.sharding.mesh import Mesh, frames
from puremoe.pure.sharding.specs import (
    Cuts,
    P,
    check_spec,
    indivisible,
    leaf_names,
    leaf_specs,
    refuse_parts,
)
from puremoe.pure.tree import Tree


def reshard(x: Tree, source: Tree, target: Tree) -> Tree:
    """Turn this rank's shards under the specs ``source`` into its shards under ``target``.

    It runs inside ``shard_map``, and takes the plan that ``reshard_plan`` shows. Axes that neither
    spec names are left alone, so ``x`` may vary along them.
    """
    if not frames():
        raise RuntimeError(
            "reshard: it is used outside a mesh, and belongs in a function that is run by shard_map"
        )
    sizes = {axis: n for frame in frames() for axis, n in frame.mesh.shape.items()}
    leaves, structure = tree.flatten(x)
    sources, targets = [leaf_specs("reshard", specs, x, "x") for specs in (source, target)]
    names = leaf_names(x, "x")
    # Leaves with the same plan go through it together, so that the small ones share messages.
    plans: dict[tuple[Any, ...], list[int]] = {}
    for i, leaf in enumerate(leaves):
        for spec in (sources[i], targets[i]):
            check_spec("reshard", names[i], leaf, spec, sizes)
        if (sources[i].dims, sources[i].parts) != (targets[i].dims, targets[i].parts):
            pieces = _pieces(sources[i], leaf.ndim, sizes)
            whole = [operator.index(n) * k for n, k in zip(leaf.shape, pieces, strict=True)]
            problem = _problem("reshard", names[i], whole, sizes, sources[i], targets[i])
            plans.setdefault(_instructions(*problem), []).append(i)
    for plan, members in plans.items():
        moved = [leaves[i] for i in members]
        tracking.assume(moved, [sources[i].axes for i in members])
        for instruction in plan:
            moved = _apply(moved, *instruction)
        for i, leaf in zip(members, moved, strict=True):
            leaves[i] = leaf
    return tree.unflatten(structure, leaves)


class Transfer(NamedTuple):
    """A collective, the spec that it leaves, and the bytes that the average rank receives."""

    collective: str
    axes: tuple[str, ...]
    spec: P
    bytes: float


@dataclass(frozen=True)
class ReshardPlan:
    """What ``reshard`` does to one tensor. Print it."""

    source: P
    steps: tuple[Transfer, ...]

    @property
    def bytes(self) -> float:
        """The bytes that the average rank receives in all."""
        return sum(step.bytes for step in self.steps)

    def __str__(self) -> str:
        lines = [f"from {self.source}, {self.bytes:,.0f} bytes a rank"]
        for collective, axes, spec, size in self.steps:
            lines.append(f"  {collective} over {' x '.join(axes)} to {spec}: {size:,.0f} bytes")
        return "\n".join(lines)


def reshard_plan(
    shape: Sequence[int], mesh: Mesh, source: P, target: P, *, dtype: torch.dtype = torch.float32
) -> ReshardPlan:
    """The plan that ``reshard`` takes for a tensor whose whole shape is ``shape``.

    Of all sequences of ``shard``, ``unshard``, ``all_to_all`` and ``ppermute`` over the axes that
    the specs name, it moves the fewest bytes.

    >>> from puremoe import simulated_mesh
    >>> print(reshard_plan((8, 8), simulated_mesh(a=2, b=2), P("a"), P("b", "a")))
    from P("a"), 32 bytes a rank
      shard over b to P("a", "b"): 0 bytes
      ppermute over a x b to P("b", "a"): 32 bytes
    """
    whole = torch.empty(shape, dtype=dtype, device="meta")
    for spec in (source, target):
        check_spec("reshard_plan", "the tensor", whole, spec, mesh.shape)
    problem = _problem("reshard_plan", "the tensor", shape, mesh.shape, source, target)
    steps = [
        Transfer(move.collective, move.axes, P(*move.layout), float(share * whole.nbytes))
        for move, share in planner.cheapest(*problem)
    ]
    return ReshardPlan(source, tuple(steps))


def _pieces(spec: P, ndim: int, sizes: Mapping[str, int]) -> list[int]:
    return [math.prod([sizes[axis] for axis in axes]) for axes in _layout(spec, ndim)]


def _layout(spec: P, ndim: int) -> Cuts:
    return spec.dims + ((),) * (ndim - len(spec.dims))


def _problem(
    who: str, name: str, shape: Sequence[int], sizes: Mapping[str, int], source: P, target: P
) -> tuple[tuple[int, ...], planner.Sizes, Cuts, Cuts]:
    for spec in (source, target):
        refuse_parts(who, name, spec)
        for dim, n in enumerate(_pieces(spec, len(shape), sizes)):
            if shape[dim] % n:
                raise indivisible(who, name, shape[dim], dim, spec.dims[dim], n)
    named = tuple([(axis, n) for axis, n in sizes.items() if axis in source.axes + target.axes])
    return tuple(shape), named, _layout(source, len(shape)), _layout(target, len(shape))


@internals.run_while_tracing
def _instructions(*problem: Any) -> tuple[Any, ...]:
    """The plan as plain tuples, which ``torch.compile`` can take for a constant."""
    moves = [move for move, _ in planner.cheapest(*problem)]
    return tuple((m.collective, m.axes, m.joins, m.cuts, m.sources) for m in moves)


def _apply(
    x: list[Tensor],
    collective: str,
    axes: tuple[str, ...],
    joins: int,
    cuts: int,
    sources: tuple[int, ...],
) -> list[Tensor]:
    if collective == "shard":
        return shard(x, axes, dim=cuts)
    if collective == "unshard":
        return unshard(x, axes, dim=joins)
    if collective == "all_to_all":
        return all_to_all(x, axes, split_dim=cuts, concat_dim=joins)
    return ppermute(x, axes, [(source, target) for target, source in enumerate(sources)])
