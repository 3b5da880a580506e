"""Check a step's trees, and sort their leaves into groups that one kernel call can serve."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.cpu import survey as native
from puremoe.kernels.multi_tensor import ROW, Columns, Table, pack
from puremoe.kernels.precision import FLOATS
from puremoe.pure import internals, tracking, tree
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.recipe import FIXED, Recipe, Scheme, difference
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
from puremoe.pure.weights import fixed_leaves

NAMES = ("grads", "params", *(f"state.{slot}" for slot in SLOTS))


class Leaves(NamedTuple):
    """A step's trees side by side: a column for each of ``NAMES``, empty if the tree is ``()``."""

    columns: list[list[Any]]
    params: Tree
    parts: Sequence[int] = ()  # The number of each leaf's recipe.

    def path(self, column: int, leaf: int) -> str:
        return tree.paths(self.params, NAMES[column], is_leaf=tree.of_type(Tensor))[leaf]


class Group(NamedTuple):
    """Leaves that agree in recipe, dtypes and devices, with their in-place table if it is known."""

    positions: Sequence[int]
    columns: Columns
    table: Table | None = None

    def only(self, members: Sequence[int]) -> "Group":
        if len(members) == len(self.positions):
            return self
        columns = select(self.columns, members)
        table = self.table and Table(columns, columns[1:], pack(self.table.rows[members]))
        return Group([self.positions[i] for i in members], columns, table)


def line_up(scheme: Scheme, params: Tree, grads: Tree, state: OptimizerState) -> Leaves:
    found = tree.plain_columns([params, grads, state.mu, state.nu, state.residual])
    if found and found[1]:
        found[:2] = found[1], found[0]
        return Leaves(found, params, scheme.parts(params, len(found[0])))

    values, structure = tree.flatten(params, is_leaf=tree.of_type(Tensor))

    def column(name: str, other: Tree) -> list[Any]:
        try:
            return tree.flatten_up_to(structure, other)
        except ValueError:
            raise ValueError(f"{scheme.name}.step: {difference(other, name, params)}") from None

    slots = zip(NAMES[2:], (state.mu, state.nu, state.residual), strict=True)
    kept = [[] if is_nothing(x) else column(name, x) for name, x in slots]
    parts = scheme.parts(params, len(values))
    # Looking for fixed leaves takes time. There are none if every leaf has a state.
    if not kept[0] or tuple in tree.types(kept[0]):
        parts = [FIXED if x else part for part, x in zip(parts, fixed_leaves(params), strict=True)]
    return Leaves([column("grads", grads), values, *kept], params, parts)


def structure_of(params: Tree) -> Structure:
    return tree.flatten(params, is_leaf=tree.of_type(Tensor))[1]


def group(scheme: Scheme, leaves: Leaves, cuts: Sequence[Any] = ()) -> list[Group]:
    """The groups of any tensors, those of a transform or a compiler included.

    On a mesh, leaves that differ in ``cuts`` or in what else is known are kept apart. Frozen ones
    are in no group.
    """
    known = [cuts, *[tracking.kinds(x) for x in leaves.columns if x]] if cuts else []
    kinds: dict[Any, list[int]] = {}
    for i, (g, p) in enumerate(zip(*leaves.columns[:2], strict=True)):
        check_leaf(scheme, leaves, i)
        if not isinstance(g, Frozen) and scheme.recipe(leaves.parts[i]) is not None:
            kind = leaves.parts[i], g.dtype, p.dtype, p.device, *[x[i] for x in known]
            kinds.setdefault(kind, []).append(i)
    return [Group(positions, select(leaves.columns, positions)) for positions in kinds.values()]


def survey(scheme: Scheme, leaves: Leaves) -> list[Group] | None:
    """The groups with their tables, if C++ finds all leaves ordinary and safe to overwrite."""
    if not (found := leaves.columns[0] and native.survey(leaves.columns, internals.c_interface())):
        return None
    data, members = found[0], native.alike(found[1])
    if len(scheme.recipes) > 1 or FIXED in leaves.parts:
        numbers = range(FIXED, len(scheme.recipes))
        members = [[i for i in x if leaves.parts[i] == part] for x in members for part in numbers]
    groups = []
    for positions in filter(None, members):
        if (recipe := scheme.recipe(leaves.parts[positions[0]])) is not None:
            columns = select(leaves.columns, positions)
            if not _are_as_made(recipe, columns):
                return None
            own = data if len(members) == 1 else pack(np.frombuffer(data, ROW)[positions])
            groups.append(Group(positions, columns, Table(columns, columns[1:], own)))
    return groups


def _are_as_made(recipe: Recipe, columns: Columns) -> bool:
    """What a survey leaves of ``check_leaf``: the dtypes and devices, of any one of the leaves."""
    g, p = columns[0][0], columns[1][0]
    if g.dtype not in FLOATS or p.dtype not in FLOATS or g.device != p.device:
        return False
    kind = state_dtype(recipe, p), state_device(recipe, p)
    for c, is_kept in _kept(recipe, p):
        x = columns[c]
        if (x and (x[0].dtype, x[0].device)) != (kind if is_kept else []):
            return False
    return True


def _kept(recipe: Recipe, p: Tensor) -> list[tuple[int, bool]]:
    """For the state's columns, whether each holds a tensor like ``p``, or else ``()``."""
    if (moments := recipe.rule.moments) is None:  # The user's own rule has any ``mu``.
        return [(3, False), (4, has_residual(recipe, p))]
    return [(2, moments > 0), (3, moments > 1), (4, has_residual(recipe, p))]


def check_leaf(scheme: Scheme, leaves: Leaves, i: int) -> None:
    def fail(column: int, problem: str) -> ValueError:
        problem = problem.replace("<param>", leaves.path(1, i))
        remedy = ". Make the state with this optimizer's init" if column > 1 else ""
        return ValueError(f"{scheme.name}.step: {leaves.path(column, i)} {problem}{remedy}")

    g, p = leaves.columns[0][i], leaves.columns[1][i]
    if (recipe := scheme.recipe(leaves.parts[i])) is None:  # It may be packed in integers.
        for c in [c for c, x in enumerate((g, p)) if not isinstance(x, Tensor)]:
            raise fail(c, "must be a tensor, even if it is frozen")
        return
    if problem := float_problem(p):
        raise fail(1, problem)
    if problem := float_problem(g) or _mismatch(g, p, p.device):
        raise fail(0, problem)
    device, dtype = state_device(recipe, p), state_dtype(recipe, p)
    for c, is_kept in _kept(recipe, p):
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


def select(columns: Columns, positions: Sequence[int]) -> Columns:
    if len(positions) < len(columns[0]):
        columns = [column and [column[i] for i in positions] for column in columns]
    return [[] if x and isinstance(x[0], tuple) and all(map(is_nothing, x)) else x for x in columns]
