"""An optimizer's hyperparameters: their checks, and the vectors in which a kernel gets them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.precision import FLOATS, double, double_device
from puremoe.pure import tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.optim.rules import Moments, Scalar, UpdateRule
from puremoe.pure.tree import Structure, Tree

Schedule = Callable[[Tensor], Scalar]


class Recipe(NamedTuple):
    """A rule, and the options that every optimizer has."""

    name: str
    rule: UpdateRule | Moments
    lr: Tree
    weight_decay: Scalar
    decoupled: bool
    decay_mask: Tree
    max_grad_norm: Scalar | None
    skip_nonfinite: bool
    state_dtype: torch.dtype | None = None
    offload: bool = False


def check_recipe(recipe: Recipe) -> None:
    name = recipe.name
    if recipe.lr is None:
        check_scalar(name, "lr", None)
    for i, rate in enumerate(tree.leaves(recipe.lr)):
        if not callable(rate) and scalar_problem(rate):
            check_scalar(name, tree.paths(recipe.lr, "lr")[i], rate)
    if moments := recipe.rule.moments:
        check_scalar(name, "momentum" if name == "sgd" else "b1", moments.b1, below=1)
        check_scalar(name, "b2", moments.b2, below=1)
        check_scalar(name, "eps", moments.eps)
    check_scalar(name, "weight_decay", recipe.weight_decay)
    if recipe.max_grad_norm is not None:
        check_scalar(name, "max_grad_norm", recipe.max_grad_norm, below=None)
    if recipe.state_dtype is not None and recipe.state_dtype not in FLOATS:
        raise TypeError(f"{name}: state_dtype is {recipe.state_dtype}; use None or one of {FLOATS}")


def check_schedules(recipe: Recipe, params: Tree) -> None:
    """Raise if ``lr`` has a function of the parameters, which would be given the step's number."""
    rates, structure = tree.flatten(recipe.lr)
    if torch.compiler.is_compiling() or not any(map(callable, rates)):
        return
    with suppress(ValueError):  # ``step`` explains trees that do not match.
        pairs = zip(rates, tree.flatten_up_to(structure, params), strict=True)
        for i, (rate, subtree) in enumerate(pairs):
            if callable(rate) and _reads_parameters(rate, subtree):
                raise TypeError(
                    f"{recipe.name}.init: {tree.paths(recipe.lr, 'lr')[i]} is a function of the "
                    "parameters, but a function there is given the number of steps taken. Call it "
                    "on the parameters yourself, and pass the tree of rates that it returns."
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


def settings(
    recipe: Recipe, params: Tree, structure: Structure, count: Tensor
) -> tuple[list[Scalar], list[int]]:
    """The rates, and each leaf's setting as in ``Options``, unless all have the first."""

    def owners(name: str, prefix: Tree, its: Structure) -> list[int]:
        try:
            return tree.owners(its, params, structure)
        except ValueError:
            raise ValueError(
                f"{recipe.name}.step: {name} must have the structure of params, or of its top "
                f"levels, but {difference(prefix, name, params, prefix=True)}"
            ) from None

    rates, of_rates = tree.flatten(recipe.lr)
    evaluated: list[tuple[Schedule, Scalar]] = []  # Many leaves may share one schedule.
    for i, rate in enumerate(rates):
        if callable(rate):
            known = [value for schedule, value in evaluated if schedule is rate]
            rates[i] = known[0] if known else rate(count)
            if not known:
                check_scalar(f"{recipe.name}.step", "the schedule's result", rates[i])
                evaluated.append((rate, rates[i]))
    chosen = [] if of_rates.is_leaf() else [2 * i for i in owners("lr", recipe.lr, of_rates)]
    if recipe.decay_mask is None:
        return rates, chosen

    mask = recipe.decay_mask(params) if callable(recipe.decay_mask) else recipe.decay_mask
    flags, of_mask = tree.flatten(mask, is_leaf=tree.of_type(bool))
    decays = [flags[i] for i in owners("decay_mask", mask, of_mask)]
    for i, decay in enumerate(decays):
        if type(decay) is not bool:
            raise TypeError(
                f"{recipe.name}.step: decay_mask gives {decay!r} for "
                f"{tree.paths(params, 'params')[i]}, but must give True or False"
            )
    pairs = zip(chosen or [0] * len(decays), decays, strict=True)
    return rates, [rate if decay else rate + 1 for rate, decay in pairs]


def stack(values: Sequence[Scalar], device: torch.device, *, for_kernel: bool) -> Tensor:
    """A float64 vector, on ``device`` unless the tensors among ``values`` agree on another.

    A kernel takes plain numbers from the host, among its launch's parameters.
    """
    devices = {x.device for x in values if isinstance(x, Tensor)}
    if for_kernel and not devices:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    device = double_device(devices.pop() if len(devices) == 1 else device)
    # Numbers are filled in where they are needed: a copy from the host would wait for the device.
    numbers = dict.fromkeys(x for x in values if not isinstance(x, Tensor))
    filled = {x: torch.full((), float(x), dtype=torch.float64, device=device) for x in numbers}
    return torch.stack(
        [double(x).to(device) if isinstance(x, Tensor) else filled[x] for x in values]
    )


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
