"""The norm of a whole tree, and clipping by it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import wide
from puremoe.kernels.reference.adam import clip_factor, root
from puremoe.pure import tree
from puremoe.pure.optim.primitives import sum_squares
from puremoe.pure.optim.recipe import Scalar, check_scalar
from puremoe.pure.optim.state import float_problem
from puremoe.pure.tree import Tree


def global_norm(grads: Tree) -> Tensor:
    """The Euclidean norm of all leaves together, in one read of each.

    Returns:
        A scalar on the first leaf's device: float64 if any leaf is, and otherwise float32.

    >>> global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    tensor(5.)
    """
    norm, dtype = _measure("global_norm", grads)
    return norm.to(dtype)


def clip_by_global_norm(grads: Tree, max_norm: Scalar) -> tuple[Tree, Tensor]:
    """Scale all leaves by one factor, so that their norm is at most ``max_norm``.

    An optimizer's ``max_grad_norm`` does the same without writing the gradients out again.

    Returns:
        The clipped tree, and its ``global_norm`` before clipping.

    >>> clip_by_global_norm([torch.tensor([3.0, 4.0])], 1.0)
    ([tensor([0.6000, 0.8000])], tensor(5.))
    """
    check_scalar("clip_by_global_norm", "max_norm", max_norm, below=None)
    norm, dtype = _measure("clip_by_global_norm", grads)
    factor = clip_factor(norm, max_norm).to(dtype)
    clipped = tree.map(lambda g: (g.to(dtype) * factor.to(g.device)).to(g.dtype), grads)
    return clipped, norm.to(dtype)


def total(squares: Sequence[Tensor], device: torch.device) -> Tensor:
    """Add up the groups' sums of squares."""
    if not squares:
        return torch.zeros((), dtype=torch.float64, device=device)
    return reduce(torch.add, [x.to(device) for x in squares])


def _measure(caller: str, grads: Tree) -> tuple[Tensor, torch.dtype]:
    leaves = tree.leaves(grads)
    groups: dict[Any, list[Tensor]] = {}
    for i, g in enumerate(leaves):
        if problem := float_problem(g):
            raise TypeError(f"{caller}: {tree.paths(grads, 'grads')[i]} {problem}")
        groups.setdefault((g.dtype, g.device), []).append(g)
    device = leaves[0].device if leaves else torch.get_default_device()
    norm = root(total([sum_squares(group, 0) for group in groups.values()], device))
    return norm, wide(*(dtype for dtype, _ in groups))
