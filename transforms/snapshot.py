"""The Python state that a recorded function read, so that a change to it can be noticed quickly.

The search starts at the function and at the globals that its code names. It follows closures,
containers, and the attributes that some code which ran has mentioned. Following all of them would
take a trainer's step counter for a change.
"""

import ctypes
import gc
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from mmap import mmap
from operator import call, is_
from threading import local
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.runtime import graphs
from puremoe.pure import internals
from puremoe.transforms.opaque import is_opaque
from puremoe.transforms.usage import DIRECT, EVERY, Usage, is_library, names_in

Read = Callable[[], Any]

_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic)
# Only the garbage collector lists the parts of all these.
_WRAPPERS = tuple, frozenset, MethodType, BuiltinMethodType, MappingProxyType
_BUFFERS: Any = memoryview, mmap, ctypes.Array.__base__  # The last is the base of all C values.
_DECORATED = property, staticmethod, classmethod, type(cache(len))


class Snapshot:
    """What ``roots`` and the code of ``usage`` can reach, now. ``device`` is the graph's."""

    def __init__(self, roots: Iterable[Any], usage: Usage, device: torch.device) -> None:
        search = _Search(usage, device)
        search.run(roots)
        self.contents, self.bindings = search.contents, search.bindings

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        if self.contents.are_equal() and self.bindings.are_identical():
            return None
        return self.contents.first(lambda a, b: a == b) or self.bindings.first(_is_same)


class _Probes:
    """Ways to read a value, in lists, so that checking them all runs no Python."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.reads: list[Read] = []
        self.values: list[Any] = []

    def add(self, name: str, read: Read) -> Any:
        self.values.append(read())
        self.names.append(name)
        self.reads.append(read)
        return self.values[-1]

    def are_equal(self) -> bool:
        try:
            return list(map(call, self.reads)) == self.values
        except Exception:  # ``first`` says which.
            return False

    def are_identical(self) -> bool:
        try:
            return all(map(is_, map(call, self.reads), self.values))
        except Exception:
            return False

    def first(self, holds: Callable[[Any, Any], bool]) -> str | None:
        for i, read in enumerate(self.reads):
            try:
                if not holds(now := read(), self.values[i]):
                    return self.names[i]
            except Exception:  # It was deleted, or has become something that cannot be compared.
                return self.names[i]
            self.values[i] = now
        return None


def _is_same(a: Any, b: Any) -> bool:
    """An equal number or string is as good, but 0.0 is not -0.0."""
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and a == b and str(a) == str(b))


class _Search:
    def __init__(self, usage: Usage, device: torch.device) -> None:
        self.usage, self.device = usage, device
        self.contents, self.bindings = _Probes(), _Probes()
        self.pending: deque[tuple[Any, str, frozenset[str]]] = deque()
        self.followed: dict[int, tuple[Any, frozenset[str]]] = {}
        self.probed: set[tuple[int, Any]] = set()
        self.watched: dict[int, Any] = {}
        self.mentioned = {name for names in usage.ran.values() if DIRECT in names for name in names}

    def run(self, roots: Iterable[Any]) -> None:
        self.pending += [(x, f"a {type(x).__name__}", frozenset({DIRECT})) for x in roots]
        for code, scope in self.usage.scopes.items():
            names, attributes = names_in(code), self.usage.ran[code]
            for name in names.globals:
                self._bind(scope, name, partial(scope.get, name), name, attributes)
            self.pending += [(sys.modules.get(name), name, attributes) for name in names.imports]
        while self.pending:
            x, name, attributes = self.pending.popleft()
            if isinstance(x, _VALUES) or _is_a_cache(x):
                continue
            attributes = attributes.union(*self.usage.held.get(id(x), ()))
            if DIRECT in attributes and is_opaque(x):
                raise ValueError(
                    f"cuda_graph: the function uses {name}, which is compiled code. A replay would "
                    "miss any change of the state in it. Use it outside, and pass the value as an "
                    "argument; or if it is pure, call it within a torch.library.custom_op."
                )
            _, known = self.followed.get(id(x), (x, None))
            if known is None or not attributes <= known:
                self.followed[id(x)] = x, attributes | (known or frozenset())
                self._open(x, name, attributes)
                self._open_attributes(x, name, attributes)

    def _bind(self, owner: Any, key: Any, read: Read, name: str, names: frozenset[str]) -> None:
        if (id(owner), key) not in self.probed:
            self.probed.add((id(owner), key))
            self.bindings.add(name, read)
        self.pending.append((read(), name, names))

    def _bind_attribute(
        self, owner: Any, key: str, read: Read, name: str, names: frozenset[str]
    ) -> None:
        """What only a library reads, such as the launcher of a Triton kernel, is its own affair."""
        names = names if key in self.mentioned else names - {DIRECT}
        self._bind(owner, key, read, f"{name}.{key}", names)

    def _watch(self, x: Any, read: Read, name: str) -> None:
        if id(x) not in self.watched:
            self.watched[id(x)] = x
            self.contents.add(name, read)

    def _open(self, x: Any, name: str, names: frozenset[str]) -> None:
        """What ``x`` holds other than by attribute."""
        if isinstance(x, Tensor):
            self._open_tensor(x, name, names)
        elif isinstance(x, (np.ndarray, array)):
            self._watch(x, x.tobytes, name)
        elif isinstance(x, _BUFFERS):
            self._watch(x, partial(_bytes_in, x), name)
        elif isinstance(x, (set, bytearray)):
            self._watch(x, x.copy, name)
        elif isinstance(x, dict):
            self._watch(x, partial(list, x), name)
            for key in x:
                self._bind(x, (key,), partial(dict.get, x, key), f"{name}[{key!r:.40}]", names)
        elif isinstance(x, (list, deque)):
            self._watch(x, x.__len__, name)
            for i in range(len(x)):
                self._bind(x, i, partial(x.__getitem__, i), f"{name}[{i}]", names)
        elif isinstance(x, ContextVar):
            self._bind(x, None, partial(x.get, None), name, names)
        elif isinstance(x, ref):
            self.pending.append((x(), name, names))
        elif isinstance(x, FunctionType):
            self._open_function(x, name)
        elif isinstance(x, partial):
            self.pending += [(y, name, names) for y in (x.func, x.args, x.keywords)]
        elif isinstance(x, _WRAPPERS + _DECORATED):
            self.pending += [(y, name, names) for y in gc.get_referents(x)]

    def _open_tensor(self, x: Tensor, name: str, names: frozenset[str]) -> None:
        """A graph holds the values of a tensor on the host, and the address of one of its own."""
        if graphs.has_address(x):
            self._watch(
                x, x.data_ptr if x.device == self.device else partial(graphs.host_bytes, x), name
            )
        if "grad" in names and x.requires_grad and x.is_leaf:
            self._bind(x, "grad", partial(getattr, x, "grad"), f"{name}.grad", names)

    def _open_function(self, f: FunctionType, name: str) -> None:
        if (names := self.usage.ran.get(f.__code__)) is None:
            return
        is_users = f.__code__ in self.usage.scopes
        for part in ("__code__", "__defaults__", "__kwdefaults__") if is_users else ():
            self._bind(f, part, partial(getattr, f, part), name, names)
        for variable, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not bound yet.
                self._bind(cell, None, partial(getattr, cell, "cell_contents"), variable, names)

    def _open_attributes(self, x: Any, name: str, names: frozenset[str]) -> None:
        if isinstance(x, type):
            self._open_class(x, name, names)
            return
        own = (
            getattr(x, "__dict__", None) if type(x).__dictoffset__ or isinstance(x, local) else None
        )
        is_module = isinstance(x, ModuleType)
        if is_module and is_library(x.__name__):
            names = names - {EVERY}
        if isinstance(own, dict):
            # A new attribute may hide the class's, or take the place of ``getattr``'s default.
            if not is_module or EVERY in names:
                self._watch(own, own.__len__, f"the attributes of {name}")
            for key in [*own] if EVERY in names else names & own.keys():
                self._bind_attribute(x, key, partial(getattr, x, key), name, names)
        for key in _slots(x):
            if key in names or EVERY in names:
                self._bind_attribute(x, key, partial(getattr, x, key, None), name, names)
        # ``x`` has been judged itself. NumPy's functions, say, are of a class of Cython's.
        self.pending.append((type(x), name, names - {DIRECT} if is_opaque(type(x)) else names))

    def _open_class(self, cls: type, name: str, names: frozenset[str]) -> None:
        for base in cls.__mro__:
            own = vars(base)
            if not is_library(base.__module__):
                for key in [*own] if EVERY in names else names & own.keys():
                    self._bind_attribute(base, key, partial(own.get, key), name, names)


def _bytes_in(x: Any) -> bytes:
    with memoryview(x) as view:
        return view.tobytes()


def _slots(x: Any) -> list[str]:
    slotted = [vars(base) for base in type(x).__mro__ if "__slots__" in vars(base)]
    return [key for own in slotted for key, y in own.items() if type(y) is MemberDescriptorType]


def _is_a_cache(x: Any) -> bool:
    """What a graph or the compiler keeps between calls changes no result."""
    return isinstance(x, Snapshot) or internals.is_machinery(x)
