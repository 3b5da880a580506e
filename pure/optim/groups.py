"""Check a step's trees, and sort their leaves into groups that one kernel call can serve."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.cpu.survey import alike, survey
from puremoe.kernels.multi_tensor import ROW, Columns, Table, find_overlap, pack
from puremoe.pure import internals, tree
from puremoe.pure.optim.recipe import Recipe, difference
from puremoe.pure.optim.state import (
    SLOTS,
    OptimizerState,
    float_problem,
    slot_dtypes,
    state_device,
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


class Seen(NamedTuple):
    """What a donated step found out about its trees. The next one has only to confirm it."""

    structure: Structure
    kinds: bytearray
    members: list[Sequence[int]]


def line_up(recipe: Recipe, params: Tree, grads: Tree, state: OptimizerState) -> Leaves:
    values, structure = tree.flatten(params)

    def column(name: str, other: Tree) -> list[Any]:
        try:
            return tree.flatten_up_to(structure, other)
        except ValueError:
            raise ValueError(f"{recipe.name}.step: {difference(other, name, params)}") from None

    slots = zip(NAMES[2:], (state.mu, state.nu, state.residual), strict=True)
    kept = [[] if _is_nothing(x) else column(name, x) for name, x in slots]
    return Leaves([column("grads", grads), values, *kept], structure)


def group(recipe: Recipe, leaves: Leaves, cuts: Sequence[Any] = ()) -> list[Group]:
    """The groups of any tensors, those of a transform or a compiler included.

    Leaves that differ in ``cuts``, if there are any, are kept apart.
    """
    kinds: dict[Any, list[int]] = {}
    for i, (g, p) in enumerate(zip(*leaves.columns[:2], strict=True)):
        _check_leaf(recipe, leaves, i)
        kinds.setdefault((g.dtype, p.dtype, p.device, cuts[i] if cuts else ()), []).append(i)
    return [Group(positions, _select(leaves, positions)) for positions in kinds.values()]


def group_quickly(
    recipe: Recipe, params: Tree, grads: Tree, state: OptimizerState, recent: list[Seen]
) -> list[Group] | None:
    """The groups of a donated step, or ``None`` unless every leaf is ordinary and safe to write.

    ``recent`` holds what the last such step with this recipe saw, if any. It only saves time.
    """
    trees = grads, params, state.mu, state.nu, state.residual
    try:
        structure, known, members = recent[0]
        columns = [[] if _is_nothing(x) else structure.flatten_up_to(x) for x in trees]
    except (IndexError, ValueError):
        (columns, structure), known = line_up(recipe, params, grads, state), None
    if not columns[0] or (found := survey(columns, internals.impl_offset())) is None:
        recent.clear()  # It may have taken a subtree for a leaf.
        return None
    (data, kinds), leaves = found, Leaves(columns, structure)
    if kinds != known:
        members = alike(kinds)
        for positions in members:
            _check_leaf(recipe, leaves, positions[0])  # The survey saw that the rest are like it.
        recent[:] = [Seen(structure, kinds, members)]

    def part(positions: Sequence[int]) -> Group:
        own = _select(leaves, positions)
        rows = data if len(members) == 1 else pack(np.frombuffer(data, ROW)[positions])
        return Group(positions, own, Table(own, own[1:], rows))

    return [*map(part, members)]


def check_donation(recipe: Recipe, leaves: Leaves, *, has_memory: bool) -> None:
    """Raise if writing one leaf would change another, itself or a gradient."""
    places = [
        (c, i)
        for c in (1, 2, 3, 4, 0)
        for i, x in enumerate(leaves.columns[c])
        if isinstance(x, Tensor)
    ]
    tensors = [leaves.columns[c][i] for c, i in places]
    count = len(tensors) - len(leaves.columns[0])
    for place, x in zip(places, tensors[:count], strict=False):
        if not x.is_contiguous() and any(
            size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)
        ):
            raise ValueError(
                f"{recipe.name}.step: {leaves.path(*place)} is a broadcast view, so it cannot be "
                "donated. Clone it, or pass donate=False."
            )
    find = find_overlap if has_memory else _find_repeat
    if pair := find(tensors[:count], tensors[count:]):
        first, second = (leaves.path(*places[i]) for i in pair)
        raise ValueError(
            f"{recipe.name}.step: {first} and {second} share memory, so they cannot be donated. "
            "Keep a tied weight in the tree once, clone one of them, or pass donate=False."
        )


def _find_repeat(written: Sequence[Tensor], read: Sequence[Tensor]) -> tuple[int, int] | None:
    seen: dict[Tensor, int] = {}  # By identity. Dynamo 2.11 can trace this, but not id().
    for i, x in enumerate([*written, *read]):
        if x in seen:
            return seen[x], i
        if i < len(written):
            seen[x] = i
    return None


def _check_leaf(recipe: Recipe, leaves: Leaves, i: int) -> None:
    def fail(column: int, problem: str) -> ValueError:
        problem = problem.replace("<param>", leaves.path(1, i))
        remedy = ". Make the state with this optimizer's init" if column > 1 else ""
        return ValueError(f"{recipe.name}.step: {leaves.path(column, i)} {problem}{remedy}")

    g, p = leaves.columns[0][i], leaves.columns[1][i]
    if problem := float_problem(p):
        raise fail(1, problem)
    if problem := float_problem(g) or _mismatch(g, p, p.device):
        raise fail(0, problem)
    device = state_device(recipe, p)
    for c, dtype in enumerate(slot_dtypes(recipe, p), 2):
        x: Any = leaves.columns[c][i] if leaves.columns[c] else ()
        if dtype is None:
            if not _is_nothing(x):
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


def _select(leaves: Leaves, positions: Sequence[int]) -> Columns:
    def pick(column: list[Any]) -> list[Tensor]:
        if not column or _is_nothing(column[positions[0]]):
            return []
        return column if len(positions) == len(column) else [column[i] for i in positions]

    return [pick(column) for column in leaves.columns]


def _is_nothing(x: Any) -> bool:
    return isinstance(x, tuple) and not x
