"""What an optimizer remembers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import HOST
from puremoe.kernels.precision import FLOATS, wide
from puremoe.pure import tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.optim.recipe import Recipe, check_schedules, moments
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.tree import Tree

SLOTS = ("mu", "nu", "residual")
_NARROW = (torch.float16, torch.bfloat16)


class OptimizerState(NamedTuple):
    """A pytree of tensors. ``()`` stands for a tree or a leaf that is not needed.

    Attributes:
        count: The steps taken, an int64 scalar. A skipped step does not count.
        mu: Like the parameters: the gradients' running mean, or SGD's momentum.
        nu: Like the parameters: the running mean of the gradients' squares.
        residual: For each 16-bit parameter, what rounding took from it.
        grad_norm: The last gradients' norm, unscaled and before clipping; zero if none was taken.
    """

    count: Tensor  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    residual: Tree
    grad_norm: Tensor


def init(recipe: Recipe, params: Tree) -> OptimizerState:
    leaves, structure = tree.flatten(params)
    for i, p in enumerate(leaves):
        if problem := float_problem(p):
            raise TypeError(f"{recipe.name}.init: {tree.paths(params, 'params')[i]} {problem}")
    check_schedules(recipe, params)

    def zeros(p: Tensor, dtype: torch.dtype) -> Tensor:
        device, layout = state_device(recipe, p), torch.contiguous_format
        pin = device != p.device
        return torch.zeros_like(p, dtype=dtype, device=device, memory_format=layout, pin_memory=pin)

    def slot(i: int) -> Tree:
        dtypes = [slot_dtypes(recipe, p)[i] for p in leaves]
        values = [() if d is None else zeros(p, d) for p, d in zip(leaves, dtypes, strict=True)]
        return tree.unflatten(structure, values) if any(d is not None for d in dtypes) else ()

    first = leaves[0] if leaves else torch.zeros(())
    if frames():  # What is made from a shard varies on a simulated mesh, and these are replicated.
        first = torch.zeros((), device=first.device)
    count, norm = (first.new_zeros((), dtype=dtype) for dtype in (torch.int64, torch.float32))
    return OptimizerState(count, slot(0), slot(1), slot(2), norm)


def slot_dtypes(recipe: Recipe, p: Tensor) -> tuple[torch.dtype | None, ...]:
    """The dtype of each of ``SLOTS`` for the parameter ``p``; ``None`` if it is not kept."""
    dtype, count = recipe.state_dtype or wide(p.dtype), moments(recipe)
    residual = dtype if p.dtype in _NARROW and dtype not in _NARROW else None
    return dtype if count > 0 else None, dtype if count > 1 else None, residual


def state_device(recipe: Recipe, p: Tensor) -> torch.device:
    return HOST if recipe.offload else p.device


def float_problem(x: Any) -> str | None:
    """Why ``x`` can be neither a parameter nor a gradient."""
    if not isinstance(x, Tensor):
        return f"is {x!r:.60}, but must be a tensor"
    if x.dtype not in FLOATS:
        return f"has dtype {x.dtype}, but must be float16, bfloat16, float32 or float64"
    if x.layout != torch.strided:
        return f"has layout {x.layout}, but must be dense: call to_dense()"
    return dtensor_problem(x)
