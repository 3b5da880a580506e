"""What may keep state in compiled code, where ``cuda_graph`` cannot see it change."""

import ctypes
import inspect
from types import BuiltinFunctionType
from typing import Any

from puremoe.transforms.usage import is_library

_C_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__
_IMMUTABLE, _ON_THE_HEAP = 1 << 8, 1 << 9  # Among a type's flags.


def is_opaque(x: Any) -> bool:
    """Whether it is a function, class or object of an extension module that we know nothing of."""
    kind = x if isinstance(x, type) else type(x)
    if issubclass(kind, _C_FUNCTION):
        return True
    # A compiled function's class is that of its binding tool, whichever package it is from.
    if inspect.isroutine(x) and is_library(getattr(x, "__module__", None)):
        return False
    if type(x) is BuiltinFunctionType:
        return x.__module__ is not None  # A method is judged by its object.
    maker = next(filter(_is_compiled, kind.__mro__))
    if maker.__module__ == "builtins":  # Also where a class in Rust is, unless it says otherwise.
        return bool(maker.__flags__ & _ON_THE_HEAP)
    if maker.__module__ == "pybind11_builtins":  # torch's classes have the same base as any other.
        homes = [base.__module__ for base in kind.__mro__[: kind.__mro__.index(maker)]]
        return not is_library(homes[-1]) if homes else False
    return not is_library(maker.__module__)


def _is_compiled(kind: type) -> bool:
    return (
        bool(kind.__flags__ & _IMMUTABLE) or type(vars(kind).get("__new__")) is BuiltinFunctionType
    )
