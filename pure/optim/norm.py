"""The norm of a whole tree, and clipping by it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import double, double_device, wide
from puremoe.kernels.reference.adam import clip_factor, root
from puremoe.pure import tree
from puremoe.pure.optim.primitives import sum_squares
from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.optim.state import float_problem
from puremoe.pure.sharding import marks
from puremoe.pure.sharding.collectives import psum, pvary
from puremoe.pure.sharding.marks import Axes
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.specs import leaf_specs
from puremoe.pure.tree import Tree


def global_norm(grads: Tree, *, specs: Tree = None) -> Tensor:
    """The Euclidean norm of all leaves together, in one read of each.

    Inside ``shard_map``, pass the leaves' ``specs``. The norm is then that of the whole values, in
    which a replicated leaf counts once, and is the same on every rank.

    Returns:
        A scalar on the first leaf's device: float64 if any leaf is, and otherwise float32.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    mesh, cuts = _cuts("global_norm", grads, specs)
    return _on(mesh, lambda: _clipped(grads, cuts, None))[1]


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
    mesh, cuts = _cuts("clip_by_global_norm", grads, specs)
    clipped, norm = _on(mesh, lambda: _clipped(grads, cuts, max_norm))
    if mesh is not None:
        for g, axes in zip(tree.leaves(clipped), cuts, strict=True):
            marks.mark(g, mesh, axes)
    return clipped, norm


def leaf_axes(caller: str, specs: Tree, values: Tree, root: str) -> list[Axes]:
    """For each leaf, the mesh axes that cut it."""
    return [tuple(sorted(spec.axes)) for spec in leaf_specs(caller, specs, values, root)]


def whole_squares(leaves: Sequence[Tensor], cuts: Sequence[Axes], device: torch.device) -> Tensor:
    """The sum of squares of the whole values, of which ``leaves`` are this rank's shards."""
    groups: dict[Axes, dict[Any, list[Tensor]]] = {}
    for g, axes in zip(leaves, cuts, strict=True):
        groups.setdefault(axes, {}).setdefault((g.dtype, g.device), []).append(g)
    sums = []
    for axes, kinds in groups.items():
        mine = total([sum_squares(kind, 0) for kind in kinds.values()], device)
        sums.append(psum(mine, axes) if axes else mine)
    return total(sums, device)


def total(squares: Sequence[Tensor], device: torch.device) -> Tensor:
    """Add up the groups' sums of squares."""
    device = double_device(device)
    if not squares:
        return torch.zeros((), dtype=torch.float64, device=device)
    return reduce(torch.add, [x.to(device) for x in squares])


def _cuts(caller: str, grads: Tree, specs: Tree) -> tuple[Mesh | None, list[Axes]]:
    """Each leaf's axes; and their mesh, if the leaves are shards outside ``shard_map``."""
    leaves = tree.leaves(grads)
    for i, g in enumerate(leaves):
        if problem := float_problem(g):
            raise TypeError(f"{caller}: {tree.paths(grads, 'grads')[i]} {problem}")
    known = marks.known_cuts(caller, leaves)
    whole: list[Axes] = [()] * len(leaves)
    mesh, cuts = (None, whole) if known is None else known
    return mesh, cuts if specs is None else leaf_axes(caller, specs, grads, "grads")


def _on(mesh: Mesh | None, f: Callable[[], tuple[Tree, Tensor]]) -> tuple[Tree, Tensor]:
    return f() if mesh is None else mesh.run(f, None)


def _clipped(grads: Tree, cuts: list[Axes], max_norm: Scalar | None) -> tuple[Tree, Tensor]:
    leaves, structure = tree.flatten(grads)
    device = leaves[0].device if leaves else torch.get_default_device()
    norm, dtype = root(whole_squares(leaves, cuts, device)), wide(*{g.dtype for g in leaves})
    if max_norm is not None:
        factor = clip_factor(norm, double(max_norm)).to(dtype)
        factors = {axes: pvary(factor, axes) if axes else factor for axes in dict.fromkeys(cuts)}
        pairs = zip(leaves, cuts, strict=True)
        clipped = [(g.to(dtype) * factors[axes].to(g.device)).to(g.dtype) for g, axes in pairs]
        grads = tree.unflatten(structure, clipped)
    return grads, norm.to(dtype).to(device)
