"""A recipe's hyperparameters at one step, in the vectors that a kernel takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import double, double_device
from puremoe.pure import tree
from puremoe.pure.optim.recipe import Recipe, for_each_leaf, option_problem, owners
from puremoe.pure.optim.rules import Option, Scalar
from puremoe.pure.tree import Tree


class Setting(NamedTuple):
    """What some leaves share, so that one call of a rule serves them."""

    members: Sequence[int]  # Their places among those that were asked about.
    hyper: list[Scalar]  # As in ``Scalars``.
    rates: list[Scalar]
    choices: list[int]  # As ``Options.settings``.


class _Values(NamedTuple):
    """An option's distinct values, and the number of each leaf's unless there is one."""

    values: list[Scalar]
    of_leaf: list[int]

    def at(self, leaf: int) -> int:
        return self.of_leaf[leaf] if self.of_leaf else 0


class Settings:
    def __init__(
        self, caller: str, recipe: Recipe, params: Tree, count: Tensor, unscale: Scalar
    ) -> None:
        self.caller, self.params, self.count = caller, params, count
        options: dict[str, Any] = recipe.options
        for name, x in options.items():
            if type(x) is not float:
                options[name] = self._evaluated(name, x)
        *own, limit, decay, lr = options.values()
        self.hyper: list[Any] = [*own, *[0.0] * (4 - len(own)), unscale, limit, decay]
        self.rates = lr if isinstance(lr, _Values) else _Values([lr], [])
        self.spared = [] if recipe.decay_mask is None else self._spared(recipe.decay_mask)

    def of(self, leaves: Sequence[int]) -> list[Setting]:
        """One call takes any number of scalar rates, but only one value of anything else."""
        rates, is_vector = self.rates, [*map(has_axis, self.rates.values)]
        if not any(is_vector) and _Values not in tree.types(self.hyper):
            choices = self._choices(leaves, rates)
            return [Setting(range(len(leaves)), self.hyper, rates.values, choices)]
        options = [x if isinstance(x, _Values) else _Values([x], []) for x in self.hyper]
        members: dict[tuple[int, ...], list[int]] = {}
        for place, i in enumerate(leaves):
            vector = rates.at(i) if is_vector[rates.at(i)] else -1
            members.setdefault((vector, *[x.at(i) for x in options]), []).append(place)
        scalars = rates._replace(values=[0.0 if has_axis(x) else x for x in rates.values])
        found = []
        for (vector, *key), places in members.items():
            hyper = [x.values[i] for x, i in zip(options, key, strict=True)]
            own = scalars if vector < 0 else _Values([rates.values[vector]], [])
            choices = self._choices([leaves[place] for place in places], own)
            found.append(Setting(places, hyper, own.values, choices))
        return found

    def _choices(self, leaves: Sequence[int], rates: _Values) -> list[int]:
        if not rates.of_leaf:
            return self.spared and [self.spared[i] for i in leaves]
        return [2 * rates.of_leaf[i] + (self.spared[i] if self.spared else 0) for i in leaves]

    def _evaluated(self, name: str, option: Option) -> Scalar | _Values:
        leaves, its = tree.flatten(option)
        if its.is_leaf():
            return self._value(name, option)
        # Many leaves may share a number or a schedule. Tensors go by identity, as schedules do.
        distinct: list[Any] = []
        numbers: list[int] = []
        known: dict[Any, int] = {}
        for x in leaves:
            if callable(x):
                numbers.append([*[i for i, y in enumerate(distinct) if y is x], len(distinct)][0])
            else:
                numbers.append(known.setdefault(x, len(distinct)))
            distinct += [x] * (numbers[-1] == len(distinct))
        above = owners(self.caller, name, option, its, self.params, None)
        return _Values([self._value(name, x) for x in distinct], [numbers[i] for i in above])

    def _value(self, name: str, x: Any) -> Scalar:
        if not callable(x):
            return x
        if problem := option_problem(name, value := x(self.count)):
            raise ValueError(f"{self.caller}: for {name}, the schedule's result {problem}")
        return value

    def _spared(self, mask: Tree) -> list[int]:
        decays = for_each_leaf(
            self.caller, "decay_mask", mask, self.params, None, tree.of_type(bool)
        )
        for i, decay in enumerate([] if tree.types(decays) == {bool} else decays):
            if type(decay) is not bool:
                raise TypeError(
                    f"{self.caller}: decay_mask gives {decay!r} for "
                    f"{tree.paths(self.params, 'params')[i]}, but must give True or False"
                )
        return [0 if decay else 1 for decay in decays]


def has_axis(x: Scalar) -> bool:
    """Whether it has a value for each expert."""
    return getattr(x, "ndim", 0) > 0


def stack(
    values: Sequence[Any], device: torch.device, batch: tuple[int, ...], *, for_kernel: bool
) -> Tensor | list[float]:
    """``[*batch, len(values)]`` in float64, on ``device`` unless the tensors agree on another.

    A kernel takes plain numbers from the host, among its launch's parameters.
    """
    devices = {x.device for x in values if type(x) is not float and isinstance(x, Tensor)}
    if for_kernel and not devices and not batch:
        return [*values]
    device = double_device(devices.pop() if len(devices) == 1 else device)
    # Numbers are filled in where they are needed: a copy from the host would wait for the device.
    numbers = dict.fromkeys(x for x in values if not isinstance(x, Tensor))
    filled = {x: torch.full((), float(x), dtype=torch.float64, device=device) for x in numbers}
    tensors = [double(x).to(device) if isinstance(x, Tensor) else filled[x] for x in values]
    return torch.stack([x.expand(batch) for x in tensors] if batch else tensors, -1)
