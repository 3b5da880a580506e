"""What an optimizer is made of, and the checks of its hyperparameters."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import FLOATS
from puremoe.pure import tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.optim.rules import Option, Rule
from puremoe.pure.tree import Structure, Tree

FIXED = -1  # The part of a packed weight or an adapter's base, which no recipe trains.
_BOUNDS = {"b1": 1, "b2": 1, "momentum": 1, "max_grad_norm": None}
_BY_EXPERT = "lr", "weight_decay"


class Recipe(NamedTuple):
    """A rule, and the options that every optimizer has."""

    rule: Rule
    lr: Option
    weight_decay: Option
    decoupled: bool
    decay_mask: Tree
    max_grad_norm: Option | None
    skip_nonfinite: bool
    state_dtype: torch.dtype | None = None
    offload: bool = False
    bias_correction: bool = False

    @property
    def options(self) -> dict[str, Option]:
        limit = math.inf if self.max_grad_norm is None else self.max_grad_norm
        own, decay = self.rule.options, self.weight_decay
        return {**own, "max_grad_norm": limit, "weight_decay": decay, "lr": self.lr}


class Scheme(NamedTuple):
    """An optimizer's recipes, of which ``None`` freezes; and which of them each leaf follows."""

    name: str
    recipes: Sequence[Recipe | None]
    assign: Callable[[Tree], list[int]] | None = None  # Or all follow the first.

    @property
    def clips(self) -> bool:
        return any(x is not None and x.max_grad_norm is not None for x in self.recipes)

    @property
    def skips(self) -> bool:
        return any(x is not None and x.skip_nonfinite for x in self.recipes)

    def recipe(self, part: int) -> Recipe | None:
        return None if part == FIXED else self.recipes[part]

    def parts(self, params: Tree, leaves: int) -> list[int]:
        return [0] * leaves if self.assign is None else self.assign(params)


def check_recipe(caller: str, recipe: Recipe) -> None:
    for name, option in recipe.options.items():
        for i, x in enumerate([None] if option is None else tree.leaves(option)):
            if not callable(x) and (problem := option_problem(name, x)):
                path = name if option is None else tree.paths(option, name)[i]
                raise ValueError(f"{caller}: {path} {problem}")
    check_dtype(caller, "state_dtype", recipe.state_dtype)


def check_dtype(caller: str, name: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{caller}: {name} is {dtype}; use None or one of {FLOATS}")


def option_problem(name: str, value: Any) -> str | None:
    if name in _BY_EXPERT and isinstance(value, Tensor) and value.ndim:
        shape = f"has shape {list(value.shape)}, but must be a scalar, or one for each expert"
        return shape if value.ndim > 1 else dtensor_problem(value)
    return scalar_problem(value, below=_BOUNDS.get(name, math.inf))


def check_schedules(caller: str, recipe: Recipe, params: Tree) -> None:
    """Raise if an option has a function of the parameters, which would get the step's number."""
    for name, option in () if torch.compiler.is_compiling() else recipe.options.items():
        values, structure = tree.flatten(option)
        with suppress(ValueError):  # ``step`` explains trees that do not match.
            pairs = zip(values, tree.flatten_up_to(structure, params), strict=True)
            for i, (value, subtree) in enumerate(pairs):
                if callable(value) and _reads_parameters(value, subtree):
                    raise TypeError(
                        f"{caller}: {tree.paths(option, name)[i]} is a function of the parameters, "
                        "but a function there is given the number of steps taken. Call it on the "
                        "parameters yourself, and pass the tree that it returns."
                    )


def _reads_parameters(rate: Callable[[Any], Any], params: Tree) -> bool:
    """A schedule fails on a tree, and gives no tree. Of one tensor it reads only the value."""
    try:
        if not isinstance(params, Tensor):
            return not tree.flatten(rate(params))[1].is_leaf()
        count = torch.zeros((), dtype=torch.int64, device=params.device)
        first = rate(count)
        return not isinstance(first, Tensor) and rate(count.expand(params.shape)) != first
    except Exception:
        return False


def scalar_problem(value: Any, *, below: float | None = math.inf) -> str | None:
    """What is wrong with a hyperparameter. A tensor's value is never read, which would wait."""
    if isinstance(value, Tensor):
        if value.ndim:
            return f"has shape {list(value.shape)}, but must be a scalar"
        return dtensor_problem(value)
    if not isinstance(value, (int, float, Real)):
        return f"is {value!r}, but must be a number or a scalar tensor"
    if not (value >= 0 and (below is None or value < below)):  # type: ignore[operator]
        limit = {None: "", math.inf: " and finite"}.get(below, f" and below {below}")
        return f"is {value}, but must be at least 0{limit}"
    return None


def check_scalar(caller: str, name: str, value: Any, *, below: float | None = math.inf) -> None:
    if problem := scalar_problem(value, below=below):
        raise ValueError(f"{caller}: {name} {problem}")


def owners(
    caller: str, name: str, prefix: Tree, its: Structure, params: Tree, structure: Structure | None
) -> list[int]:
    """For each leaf of ``params``, the number of the leaf of ``prefix`` that stands above it."""
    try:
        return tree.owners(its, params, structure)
    except ValueError:
        raise ValueError(
            f"{caller}: {name} must have the structure of params, or of its top levels, but "
            f"{difference(prefix, name, params, prefix=True)}"
        ) from None


def for_each_leaf(
    caller: str,
    name: str,
    given: Tree,
    params: Tree,
    structure: Structure | None,
    is_leaf: tree.IsLeaf,
) -> list[Any]:
    """``given`` is a prefix of the parameters, or a function that makes one from them."""
    prefix = given(params) if callable(given) else given
    found = tree.plain_columns([params, prefix])
    if found and found[1] and tree.types(found[1]) <= {bool, int, str}:
        return found[1]
    values, its = tree.flatten(prefix, is_leaf=is_leaf)
    return [values[i] for i in owners(caller, name, prefix, its, params, structure)]


def difference(other: Tree, name: str, params: Tree, *, prefix: bool = False) -> str:
    """Where ``other``, which does not match ``params``, first departs from it."""
    ours, theirs = tree.paths(params, ""), tree.paths(other, "")
    common = {*ours} & {*theirs}

    def match(our: str, their: str) -> bool:
        return our == their or (prefix and our.startswith((their + "[", their + ".")))

    for our in ours:
        if our not in common and not any(match(our, their) for their in theirs):
            return f"{name} has nothing for params{our}"
    for their in theirs:
        if their not in common and not any(match(our, their) for our in ours):
            return f"params has nothing for {name}{their}"
    return f"{name} is {tree.flatten(other)[1]} and params is {tree.flatten(params)[1]}"
