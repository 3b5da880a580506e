"""Check a step's trees, and sort their leaves into groups that one kernel call can serve."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.cpu import survey as native
from puremoe.kernels.multi_tensor import ROW, Columns, Table, pack
from puremoe.pure import internals, tracking, tree
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.recipe import Recipe, difference
from puremoe.pure.optim.state import (
    SLOTS,
    OptimizerState,
    float_problem,
    has_residual,
    is_nothing,
    state_device,
    state_dtype,
)
from puremoe.pure.tree import Structure, Tree

NAMES = ("grads", "params", *(f"state.{slot}" for slot in SLOTS))


class Leaves(NamedTuple):
    """A step's trees side by side: a column for each of ``NAMES``, empty if the tree is ``()``."""

    columns: list[list[Any]]
    structure: Structure

    def path(self, column: int, leaf: int) -> str:
        numbered = tree.unflatten(self.structure, range(len(self.columns[0])))
        return tree.paths(numbered, NAMES[column])[leaf]


class Group(NamedTuple):
    """Leaves that agree in dtypes and devices, with their in-place table if that is known."""

    positions: Sequence[int]
    columns: Columns
    table: Table | None = None


def line_up(recipe: Recipe, params: Tree, grads: Tree, state: OptimizerState) -> Leaves:
    values, structure = tree.flatten(params, is_leaf=tree.of_type(Tensor))

    def column(name: str, other: Tree) -> list[Any]:
        try:
            return tree.flatten_up_to(structure, other)
        except ValueError:
            raise ValueError(f"{recipe.name}.step: {difference(other, name, params)}") from None

    slots = zip(NAMES[2:], (state.mu, state.nu, state.residual), strict=True)
    kept = [[] if is_nothing(x) else column(name, x) for name, x in slots]
    return Leaves([column("grads", grads), values, *kept], structure)


def group(recipe: Recipe, leaves: Leaves, cuts: Sequence[Any] = ()) -> list[Group]:
    """The groups of any tensors, those of a transform or a compiler included.

    On a mesh, leaves that differ in ``cuts`` or in what else is known are kept apart. Frozen ones
    are in no group.
    """
    known = [cuts, *[tracking.kinds(x) for x in leaves.columns if x]] if cuts else []
    kinds: dict[Any, list[int]] = {}
    for i, (g, p) in enumerate(zip(*leaves.columns[:2], strict=True)):
        check_leaf(recipe, leaves, i)
        if not isinstance(g, Frozen):
            kinds.setdefault((g.dtype, p.dtype, p.device, *[x[i] for x in known]), []).append(i)
    return [Group(positions, select(leaves, positions)) for positions in kinds.values()]


def survey(recipe: Recipe, leaves: Leaves) -> list[Group] | None:
    """The groups with their tables, if C++ finds all leaves ordinary and safe to overwrite."""
    if not leaves.columns[0] or not (
        found := native.survey(leaves.columns, internals.impl_offset())
    ):
        return None
    data, members = found[0], native.alike(found[1])
    groups = []
    for positions in members:
        check_leaf(recipe, leaves, positions[0])  # The rest are like it.
        columns = select(leaves, positions)
        own = data if len(members) == 1 else pack(np.frombuffer(data, ROW)[positions])
        groups.append(Group(positions, columns, Table(columns, columns[1:], own)))
    return groups


def check_leaf(recipe: Recipe, leaves: Leaves, i: int) -> None:
    def fail(column: int, problem: str) -> ValueError:
        problem = problem.replace("<param>", leaves.path(1, i))
        remedy = ". Make the state with this optimizer's init" if column > 1 else ""
        return ValueError(f"{recipe.name}.step: {leaves.path(column, i)} {problem}{remedy}")

    g, p = leaves.columns[0][i], leaves.columns[1][i]
    if problem := float_problem(p):
        raise fail(1, problem)
    if problem := float_problem(g) or _mismatch(g, p, p.device):
        raise fail(0, problem)
    device, dtype, moments = state_device(recipe, p), state_dtype(recipe, p), recipe.rule.moments
    # The user's own rule has any state, and checks that itself.
    kept = {2: moments.count > 0, 3: moments.count > 1} if moments else {3: False}
    for c, is_kept in {**kept, 4: has_residual(recipe, p)}.items():
        x: Any = leaves.columns[c][i] if leaves.columns[c] else ()
        if not is_kept:
            if not is_nothing(x):
                raise fail(c, "is not used, so it must be ()")
        elif problem := float_problem(x) or _mismatch(x, p, device):
            raise fail(c, problem)
        elif x.dtype != dtype:
            raise fail(c, f"has dtype {x.dtype}, but must have {dtype}")


def _mismatch(x: Tensor, p: Tensor, device: torch.device) -> str | None:
    if x.shape != p.shape:
        return f"has shape {list(x.shape)}, but <param> has shape {list(p.shape)}"
    if x.device != device:
        return f"is on {x.device}, but <param> needs it on {device}"
    return None


def select(leaves: Leaves, positions: Sequence[int]) -> Columns:
    def pick(column: list[Any]) -> list[Tensor]:
        picked = column if len(column) in (0, len(positions)) else [column[i] for i in positions]
        return [] if all(map(is_nothing, picked)) else picked

    return [pick(column) for column in leaves.columns]
