"""What an optimizer remembers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import HOST
from puremoe.kernels.precision import FLOATS, wide
from puremoe.pure import tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.optim.recipe import Recipe, Scheme, check_schedules
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.tree import Tree
from puremoe.pure.weights import fixed_leaves

SLOTS = ("mu", "nu", "residual")
_NARROW = (torch.float16, torch.bfloat16)


class OptimizerState(NamedTuple):
    """A pytree of tensors. ``()`` stands for a tree or a leaf that is not needed.

    Attributes:
        count: The steps taken, an int64 scalar. A skipped step does not count.
        mu: Like the parameters: the gradients' running mean, a momentum, or the state of your
            own rule.
        nu: Like the parameters: the running mean of the gradients' squares.
        residual: For each 16-bit parameter, what rounding took from it.
        grad_norm: The last gradients' norm, unscaled and before clipping; zero if none was taken.
    """

    count: Tensor  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    residual: Tree
    grad_norm: Tensor


def init(scheme: Scheme, params: Tree) -> OptimizerState:
    caller, (leaves, structure) = f"{scheme.name}.init", tree.flatten(params)
    parts = zip(scheme.parts(params, len(leaves)), fixed_leaves(params), strict=True)
    recipes = [None if is_fixed else scheme.recipes[part] for part, is_fixed in parts]
    for i, (p, recipe) in enumerate(zip(leaves, recipes, strict=True)):
        if recipe is not None and (problem := float_problem(p)):
            raise TypeError(f"{caller}: {tree.paths(params, 'params')[i]} {problem}")
    for recipe in [x for x in scheme.recipes if x is not None]:
        check_schedules(caller, recipe, params)

    def slots(p: Tensor, recipe: Recipe) -> tuple[Tree, ...]:
        def zeros() -> Tensor:
            device, layout = state_device(recipe, p), torch.contiguous_format
            kind: Any = {"dtype": state_dtype(recipe, p), "device": device}
            return torch.zeros_like(p, memory_format=layout, pin_memory=device != p.device, **kind)

        return *recipe.rule.slots(p, zeros), zeros() if has_residual(recipe, p) else ()

    pairs = zip(leaves, recipes, strict=True)
    rows = [((), (), ()) if recipe is None else slots(p, recipe) for p, recipe in pairs]

    def slot(i: int) -> Tree:
        values = [row[i] for row in rows]
        return () if all(is_nothing(x) for x in values) else tree.unflatten(structure, values)

    first = leaves[0] if leaves else torch.zeros(())
    if frames():  # What is made from a shard varies on a simulated mesh, and these are replicated.
        first = torch.zeros((), device=first.device)
    count, norm = (first.new_zeros((), dtype=dtype) for dtype in (torch.int64, torch.float32))
    return OptimizerState(count, slot(0), slot(1), slot(2), norm)


def is_nothing(x: Any) -> bool:
    return isinstance(x, tuple) and not x


def state_dtype(recipe: Recipe, p: Tensor) -> torch.dtype:
    return recipe.state_dtype or wide(p.dtype)


def has_residual(recipe: Recipe, p: Tensor) -> bool:
    return p.dtype in _NARROW and state_dtype(recipe, p) not in _NARROW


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
