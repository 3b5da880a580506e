"""Turning the tensors that a function closes over into arguments, where a transform knows them."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from puremoe.pure import internals

_ENDS = Tensor, type, ModuleType, FrameType, CodeType  # The last four lead to the whole program.


class Hoisted:
    """A function as it is now, and the ``tensors`` within its reach that are recorded or mapped.

    They may lie in variables, globals, containers and attributes. What leads to none is shared with
    the original.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        reach = _Reach(f)
        self.tensors: list[Tensor] = reach.tensors
        self._reach = _Reach(reach.copy(reach.tensors)[0], self.tensors)

    @contextmanager
    def reading(self, who: str, tensors: Sequence[Tensor]) -> Iterator[Callable[..., Any]]:
        """A copy of the function that reads these in place of its own."""
        f, copies = self._reach.copy(tensors)
        before = [_children(x) for x in copies]
        yield f
        for x, old in zip(copies, before, strict=True):
            if [*map(id, _children(x))] != [*map(id, old)]:
                raise ValueError(
                    f"{who}: the function changes a {_kind(x)} outside itself, but it is run "
                    "several times and on copies. Return that value instead."
                )


class _Reach:
    """All that a function can reach, and which of it must be copied to give it other tensors."""

    def __init__(self, f: Callable[..., Any], tensors: list[Tensor] | None = None) -> None:
        found: dict[int, Any] = {id(f): f}
        self.f, holders, pending = f, defaultdict(list), [f]
        while pending:
            for child in _children(x := pending.pop()):
                holders[id(child)].append(id(x))
                if id(child) not in found:
                    found[id(child)] = child
                    pending.append(child)
        self.tensors = [*filter(_is_tracked, found.values())] if tensors is None else tensors
        # A variable may be rebound before the function runs again.
        ids = [*map(id, [*self.tensors, *_variables(f, set())])]
        self.copied: dict[int, Any] = {}
        while ids:
            if (i := ids.pop()) not in self.copied:
                self.copied[i] = found[i]
                ids += holders[i]
        children = [child for x in self.copied.values() for child in _children(x)]
        self.shared = {id(x): x for x in (f, *children) if id(x) not in self.copied}

    def copy(self, tensors: Sequence[Tensor]) -> tuple[Callable[..., Any], list[Any]]:
        """The new function, and all that was copied for it."""
        memo: dict[int, Any] = self.shared | dict(zip(map(id, self.tensors), tensors, strict=True))
        # deepcopy takes functions and cells for constants, so it is given blank ones.
        cells = [x for x in self.copied.values() if type(x) is CellType]
        functions = [x for x in self.copied.values() if type(x) is FunctionType]
        memo |= {id(x): CellType() for x in cells}
        for f in functions:
            closure = tuple([memo[id(cell)] for cell in f.__closure__ or ()])
            is_own = any(id(f.__globals__[name]) in self.copied for name in _globals(f))
            scope = {**f.__globals__} if is_own else f.__globals__
            memo[id(f)] = FunctionType(f.__code__, scope, f.__name__, None, closure)
        for cell in filter(_children, cells):
            memo[id(cell)].cell_contents = deepcopy(cell.cell_contents, memo)
        for f in functions:
            new, parts = memo[id(f)], (f.__defaults__, f.__kwdefaults__, vars(f))
            new.__defaults__, new.__kwdefaults__, new.__dict__ = deepcopy(parts, memo)
            if new.__globals__ is not f.__globals__:
                new.__globals__.update({x: deepcopy(f.__globals__[x], memo) for x in _globals(f)})
        return deepcopy(self.f, memo), [memo[i] for i in self.copied if i in memo]


def _is_tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and (internals.is_recorded(x) or internals.is_mapped(x))


def _children(x: Any) -> list[Any]:
    if issubclass(type(x), _ENDS):
        return []
    if type(x) is FunctionType:
        defaults = *(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values(), *vars(x).values()
        return [*(x.__closure__ or ()), *defaults, *[x.__globals__[name] for name in _globals(x)]]
    # Python keeps attributes with or without a dict, so they are always listed one by one.
    attributes = vars(x) if type(x).__dictoffset__ else {}
    return [*[y for y in gc.get_referents(x) if y is not attributes], *attributes.values()]


def _globals(f: FunctionType) -> list[str]:
    """The names that it may read, unless it is torch's or ours, whose globals hold no user's."""
    if str(f.__globals__.get("__name__")).partition(".")[0] in ("torch", "puremoe"):
        return []
    return [name for name in _names(f.__code__) if name in f.__globals__]


def _names(code: CodeType) -> list[str]:
    inner = [x for x in code.co_consts if isinstance(x, CodeType)]
    return [*code.co_names, *[name for x in inner for name in _names(x)]]


def _variables(x: Any, seen: set[int]) -> Iterator[CellType]:
    """The cells of a function, and of the functions in those."""
    if type(x) in (FunctionType, partial, CellType) and id(x) not in seen:
        seen.add(id(x))
        if type(x) is CellType:
            yield x
        for child in x.__closure__ or () if type(x) is FunctionType else _children(x):
            yield from _variables(child, seen)


def _kind(x: Any) -> str:
    return {CellType: "variable", FunctionType: "global"}.get(type(x), type(x).__name__)
