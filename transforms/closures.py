"""Pinning the variables that a function closes over, so that it can be run again later."""

import sys
from collections.abc import Iterable
from functools import partial
from types import CellType, FunctionType
from typing import Any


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


def _is_bound(cell: CellType) -> bool:
    return cell != CellType()


def _is_global(f: FunctionType) -> bool:
    """Such a function was made in no loop, and a copy would fail a test like ``f is F.relu``."""
    return getattr(sys.modules.get(f.__module__), "__dict__", {}).get(f.__qualname__) is f
