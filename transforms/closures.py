"""What a function reaches besides its arguments: pinning its variables, and watching them."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import Tensor

from puremoe.transforms.arguments import is_differentiable

# Only so many of a container's last items are watched, since it may be a whole data set.
_WATCHED = 1000


def pin(values: Iterable[Any]) -> list[Any]:
    """Copy the functions among ``values``, and those that they wrap, with their present variables.

    Nothing that later rebinds a variable reaches a copy.
    """
    copies: dict[int, Any] = {}  # By id, so that recursion ends and a shared variable stays shared.

    def each(named: dict[str, Any]) -> dict[str, Any]:
        return {name: pinned(x) for name, x in named.items()}

    def pinned(x: Any) -> Any:
        if type(x) is partial:
            return partial(pinned(x.func), *map(pinned, x.args), **each(x.keywords))
        if not isinstance(x, FunctionType) or _is_global(x):
            return x
        if id(x) not in copies:
            cells = x.__closure__ or ()
            new = [cell for cell in cells if id(cell) not in copies]
            copies.update({id(cell): CellType() for cell in new})
            closure = tuple(copies[id(cell)] for cell in cells)
            copy = FunctionType(x.__code__, x.__globals__, x.__name__, None, closure)
            copies[id(x)] = copy
            copy.__defaults__ = tuple(map(pinned, x.__defaults__ or ())) or None
            copy.__kwdefaults__ = each(x.__kwdefaults__ or {}) or None
            copy.__dict__ = each(x.__dict__)
            for cell in filter(_is_bound, new):
                copies[id(cell)].cell_contents = pinned(cell.cell_contents)
        return copies[id(x)]

    try:
        return [pinned(x) for x in values]
    finally:
        copies.clear()  # The two helpers are a cycle, which would keep tensors until a collection.


@contextmanager
def refuse_stores(who: str, *values: Any) -> Iterator[None]:
    """Raise if the block puts a floating-point tensor in a variable or container of ``values``."""
    before = _stored(values)
    yield
    for name, _ in _stored(values).keys() - before.keys():
        raise ValueError(
            f"{who}: the function stores a tensor in {name}, where it would have no gradient. "
            "Return it instead."
        )


def _stored(values: Iterable[Any]) -> dict[tuple[str, int], Tensor]:
    """The tensors within reach, by the name of the variable that leads to them and by id."""
    found, seen, pending = {}, set(), [("an argument", x) for x in values]
    while pending:
        name, x = pending.pop()
        if is_differentiable(x):
            found[name, id(x)] = x
        elif id(x) not in seen:
            seen.add(id(x))
            if isinstance(x, FunctionType):
                pending += _variables(x)
            elif isinstance(x, partial):
                pending += [(name, part) for part in (x.func, x.args, x.keywords)]
            elif isinstance(x, (dict, list, tuple, deque)):
                items = reversed(x.values() if isinstance(x, dict) else x)
                pending += [(name, item) for item in islice(items, _WATCHED)]
    return found


def _variables(f: FunctionType) -> Iterator[tuple[str, Any]]:
    """What ``f`` closes over, its defaults, and the globals that it names."""
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        if _is_bound(cell):
            yield repr(name), cell.cell_contents
    yield from (("a default argument", x) for x in (f.__defaults__, f.__kwdefaults__))
    for name in _names(f.__code__):
        x = f.__globals__.get(name)
        # An imported function would lead through all of its library.
        if not isinstance(x, FunctionType) or x.__globals__ is f.__globals__:
            yield repr(name), x


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_bound(cell: CellType) -> bool:
    return cell != CellType()


def _is_global(f: FunctionType) -> bool:
    """Such a function was made in no loop, and a copy would fail a test like ``f is F.relu``."""
    return getattr(sys.modules.get(f.__module__), "__dict__", {}).get(f.__qualname__) is f
