"""Taking a call's arguments apart, and naming them in errors."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from puremoe.pure import tree
from puremoe.pure.tree import Structure, Tree


class Template(NamedTuple):
    """A tree with its tensors taken out, so that it keeps none of them alive."""

    structure: Structure
    leaves: list[Any]  # ``None``, which is never a leaf, marks a tensor's place.

    def fill(self, tensors: Iterable[Any]) -> Tree:
        remaining = iter(tensors)
        leaves = [next(remaining) if x is None else x for x in self.leaves]
        return tree.unflatten(self.structure, leaves)


def take_tensors(values: Tree) -> tuple[list[Tensor], Template]:
    leaves, structure = tree.flatten(values)
    others = [None if isinstance(x, Tensor) else x for x in leaves]
    return [x for x in leaves if isinstance(x, Tensor)], Template(structure, others)


def check_no_hidden_tensor(who: str, result: Tree, given: Sequence[Any]) -> None:
    """Refuse a leaf of ``result`` that has a tensor inside, unless it is one of the ``given``."""
    for i, x in enumerate(tree.leaves(result)):
        if not isinstance(x, Tensor) and all(x is not y for y in given) and _holds_tensor(x):
            raise TypeError(
                f"{who}: {tree.paths(result, 'result')[i]} is a {type(x).__name__}, which holds a "
                f"tensor where {who} cannot follow it. Return tensors in dicts, lists, tuples, "
                "named tuples or registered classes."
            )


def _holds_tensor(x: Any) -> bool:
    pending, seen = [x], set()
    while pending:
        x = pending.pop()
        if isinstance(x, Tensor):
            return True
        # Classes, modules and a function's globals lead to the whole program.
        if id(x) not in seen and not isinstance(x, (type, ModuleType)):
            seen.add(id(x))
            pending += x.__closure__ or () if isinstance(x, FunctionType) else gc.get_referents(x)
    return False


def leaf_name(index: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """What the caller would call that leaf of ``(args, kwargs)``."""
    return (tree.paths(args, "args") + tree.paths(kwargs, "kwargs"))[index]


def check_callable(who: str, f: Callable[..., Any]) -> None:
    if not callable(f):
        raise TypeError(f"{who}: got a {type(f).__name__}; pass the function, not its result")


def as_positions(who: str, name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    positions = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(i, int) and not isinstance(i, bool) for i in positions):
        raise TypeError(f"{who}: {name} is {value!r}; pass an argument's position, or a tuple")
    return positions  # type: ignore[return-value]


def resolve(who: str, name: str, positions: Sequence[int], count: int) -> list[int]:
    """``positions`` among ``count`` arguments, none of them negative."""
    for i in positions:
        if not -count <= i < count:
            raise ValueError(f"{who}: {name} has {i}, but there are {count} positional arguments")
    resolved = [i % count for i in positions]
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"{who}: {name} is {positions}, which names an argument twice")
    return resolved


def batch_size(
    who: str, leaves: Sequence[Any], dims: Sequence[Any], values: Tree, root: str
) -> int:
    """The one size that the ``leaves`` of ``values`` have along ``dims``, where not ``None``."""

    def name(i: int) -> str:
        return tree.paths(values, root)[i]

    batched = [i for i, dim in enumerate(dims) if dim is not None]
    if not batched:
        raise ValueError(f"{who}: no tensor in {root} has a batch axis")
    for i in batched:
        x, dim, first = leaves[i], dims[i], batched[0]
        if not isinstance(x, Tensor) or not -x.ndim <= dim < x.ndim:
            seen = f"has shape {list(x.shape)}" if isinstance(x, Tensor) else f"is {x!r:.60}"
            raise ValueError(f"{who}: {name(i)} {seen}, with no batch axis {dim}")
        size = leaves[first].shape[dims[first]]
        if x.shape[dim] != size:
            raise ValueError(
                f"{who}: {name(i)} has {x.shape[dim]} examples, but {name(first)} has {size}"
            )
    return size
