"""The norm of a whole tree, and clipping by it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import double, double_device, wide
from puremoe.kernels.reference.adam import clip_factor, root
from puremoe.pure import tracking, tree
from puremoe.pure.optim.primitives import sum_squares
from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.optim.state import float_problem
from puremoe.pure.sharding.collectives import pooled_sum, vary
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.sharding.process import mesh_of_shards
from puremoe.pure.sharding.specs import leaf_names, leaf_specs
from puremoe.pure.tracking import VARIES, WHOLE, Axes
from puremoe.pure.tree import Tree
from puremoe.pure.weights import fixed_leaves


def global_norm(grads: Tree, *, specs: Tree = None) -> Tensor:
    """The Euclidean norm of all leaves together, in one read of each.

    Of shards, it is the norm of the whole values, in which a replicated leaf counts once, and all
    ranks must make the call. ``specs`` are needed only for leaves that no mesh knows of.

    Returns:
        A scalar on the first leaf's device: float64 if any leaf is, and otherwise float32.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    return _clipped("global_norm", grads, specs, None)[1]


def clip_by_global_norm(
    grads: Tree, max_norm: Scalar, *, specs: Tree = None
) -> tuple[Tree, Tensor]:
    """Scale all leaves by one factor, so that their norm is at most ``max_norm``.

    An optimizer's ``max_grad_norm`` does the same without writing the gradients out again.
    ``specs`` is as in ``global_norm``.

    Returns:
        The clipped tree, and its ``global_norm`` before clipping.

    >>> clip_by_global_norm([torch.tensor([3.0, 4.0])], 1.0)
    ([tensor([0.6000, 0.8000])], tensor(5.))
    """
    check_scalar("clip_by_global_norm", "max_norm", max_norm, below=None)
    return _clipped("clip_by_global_norm", grads, specs, max_norm)


def cuts_of(caller: str, root: str, values: Tree, specs: Tree, *columns: list[Any]) -> list[Axes]:
    """For each leaf, the running mesh's axes that cut it in any of ``columns``.

    ``specs``, which describe ``values``, add what is not known, and must agree with what is.
    """
    if not frames() and specs is None:
        return [()] * len(columns[0])
    rows = zip(*[tracking.cuts(column) for column in columns], strict=True)
    known = [tuple(sorted({axis for axes in row for axis in axes})) for row in rows]
    if specs is None:
        return known
    given = leaf_specs(caller, specs, values, root)
    wholes = zip(*[tracking.axes_with(column, WHOLE, VARIES) for column in columns], strict=True)
    for i, (spec, axes, whole) in enumerate(zip(given, known, wholes, strict=True)):
        facts = [f'cut along mesh axis "{axis}"' for axis in axes if axis not in spec.axes]
        facts += [
            f'replicated along mesh axis "{axis}"'
            for axis in spec.axes
            if all(axis in each for each in whole)
        ]
        if facts:
            raise ValueError(
                f"{caller}: specs gives {leaf_names(values, root)[i]} the spec {spec}, but it is "
                f"{facts[0]}. Correct the spec, or leave specs out."
            )
    cuts = [tuple(sorted(spec.axes)) for spec in given]
    for column in columns:
        tracking.assume(column, cuts)
    return cuts


def whole_squares(leaves: Sequence[Tensor], cuts: Sequence[Axes], device: torch.device) -> Tensor:
    """The sum of squares of the whole values, of which ``leaves`` are this rank's shards."""
    kinds = tracking.kinds(leaves) if frames() else [0] * len(leaves)
    groups: dict[Any, list[Tensor]] = {}
    for g, axes, kind in zip(leaves, cuts, kinds, strict=True):
        groups.setdefault((axes, kind, g.dtype, g.device), []).append(g)
    squares = [sum_squares(group, 0) for group in groups.values()]
    if frames():  # A donated step runs untracked.
        tracking.inherit(squares, [group[:1] for group in groups.values()])
    return whole_total(squares, [key[0] for key in groups], device)


def whole_total(squares: Sequence[Tensor], cuts: Sequence[Axes], device: torch.device) -> Tensor:
    """Add up sums of squares, each over the ranks of its ``cuts`` too."""
    sums = []
    for axes in dict.fromkeys(cuts):
        terms = [x for x, its in zip(squares, cuts, strict=True) if its == axes]
        mine = total(terms, device)
        if frames():
            tracking.inherit([mine], [terms])
        sums.append(pooled_sum(mine, axes) if axes else mine)
    result = total(sums, device)
    if frames():
        tracking.inherit([result], [sums])
        tracking.expect_replicated(result, "a norm")
    return result


def total(squares: Sequence[Tensor], device: torch.device) -> Tensor:
    """Add up the groups' sums of squares."""
    device = double_device(device)
    if not squares:
        return torch.zeros((), dtype=torch.float64, device=device)
    return reduce(torch.add, [x.to(device) for x in squares])


def _clipped(caller: str, grads: Tree, specs: Tree, max_norm: Scalar | None) -> tuple[Tree, Tensor]:
    (every, structure), fixed = tree.flatten(grads), fixed_leaves(grads)
    for i, g in enumerate(every):
        if not fixed[i] and (problem := float_problem(g)):
            raise TypeError(f"{caller}: {tree.paths(grads, 'grads')[i]} {problem}")
    leaves = [g for g, is_fixed in zip(every, fixed, strict=True) if not is_fixed]
    if mesh := mesh_of_shards(caller, leaves):
        return mesh.run(lambda: _clipped(caller, grads, specs, max_norm), None)
    cuts = cuts_of(caller, "grads", grads, specs, every)
    cuts = [axes for axes, is_fixed in zip(cuts, fixed, strict=True) if not is_fixed]
    device = leaves[0].device if leaves else torch.get_default_device()
    norm, dtype = root(whole_squares(leaves, cuts, device)), wide(*{g.dtype for g in leaves})
    if max_norm is not None:
        factor = clip_factor(norm, double(max_norm)).to(dtype)
        factors = {axes: vary([factor], axes)[0] for axes in dict.fromkeys(cuts)}
        pairs = zip(leaves, cuts, strict=True)
        clipped = [(g.to(dtype) * factors[axes].to(g.device)).to(g.dtype) for g, axes in pairs]
        rest = iter(clipped)
        results = [g if is_fixed else next(rest) for g, is_fixed in zip(every, fixed, strict=True)]
        grads = tree.unflatten(structure, results)
    return grads, norm.to(dtype).to(device)
