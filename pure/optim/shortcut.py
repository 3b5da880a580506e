"""The host's share of a donated step on ordinary tensors, cut to what can change between steps.

Every leaf is surveyed every time. What is remembered only spares work whose result would be the
same: finding the structure, checking and sorting the dtypes and devices, and preparing the kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from puremoe.kernels import backend
from puremoe.kernels.cpu.survey import alike, survey
from puremoe.kernels.multi_tensor import ROW, Repeat, Table, pack
from puremoe.pure import internals
from puremoe.pure.optim.groups import Group, Leaves, check_leaf, is_nothing, line_up, select
from puremoe.pure.optim.recipe import Recipe
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.tree import Structure, Tree


class Layout(NamedTuple):
    """What a step's trees look like, sizes and addresses apart, and which backend it asked for."""

    structure: Structure
    kinds: bytearray
    members: list[Sequence[int]]  # The positions of each group's leaves.
    backend: str
    repeat: Repeat | None = None  # The whole step, if it is one update with constant settings.


class Recent:
    """The layout of an optimizer's last donated step. A copy of the optimizer starts without it."""

    layout: Layout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()


def look_over(
    recipe: Recipe,
    params: Tree,
    grads: Tree,
    state: OptimizerState,
    last: Layout | None,
    bare: bool,
) -> tuple[Leaves, bytearray, Layout] | None:
    """The leaves, their table's data and their layout, if all are ordinary and safe to write.

    A ``bare`` step has no use for the gradients' norm.
    """
    # The last structure may order the keys differently, so it serves only if all are treated alike.
    trees = grads, params, state.mu, state.nu, state.residual
    guessed = _line_up_like(last.structure, trees) if bare and last and last.repeat else None
    leaves = guessed or line_up(recipe, params, grads, state)
    if not leaves.columns[0] or (found := survey(leaves.columns, internals.impl_offset())) is None:
        return None
    (data, kinds), requested = found, backend.requested()
    if last and kinds == last.kinds and requested == last.backend:
        return leaves, data, last if guessed else last._replace(structure=leaves.structure)
    members = alike(kinds)
    for positions in members:
        check_leaf(recipe, leaves, positions[0])  # The survey saw that the rest are like it.
    return leaves, data, Layout(leaves.structure, kinds, members, requested)


def split(leaves: Leaves, data: bytearray, layout: Layout) -> list[Group]:
    """The groups, each with its table."""
    groups = []
    for positions in layout.members:
        columns = select(leaves, positions)
        own = data if len(layout.members) == 1 else pack(np.frombuffer(data, ROW)[positions])
        groups.append(Group(positions, columns, Table(columns, columns[1:], own)))
    return groups


def _line_up_like(structure: Structure, trees: Sequence[Tree]) -> Leaves | None:
    """A structure is quicker to confirm than to find."""
    try:
        columns = [[] if is_nothing(x) else structure.flatten_up_to(x) for x in trees]
    except ValueError:
        return None
    return Leaves(columns, structure)
