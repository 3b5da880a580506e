"""Operands in a named tuple, which the dispatcher sees field by field.

Its first field may be another such tuple.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", Sequence[int]: "int[]"}


def fields(kind: Any) -> dict[str, Any]:
    (_, first), *others = own = [*kind.__annotations__.items()]
    return {**fields(first), **dict(others)} if hasattr(first, "_fields") else dict(own)


def signature(kind: Any) -> str:
    return ", ".join(f"{_TYPES.get(t) or t.__name__} {name}" for name, t in fields(kind).items())


def flat(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    while isinstance(operands[0], tuple):
        operands = operands[0] + operands[1:]
    return operands


def packer(kind: Any) -> Callable[[Sequence[Any]], Any]:
    """The inverse of ``flat``."""
    first, *others = kind.__annotations__.values()
    if not hasattr(first, "_fields"):
        return partial(tuple.__new__, kind)
    pack_first, split = packer(first), -len(others)
    return lambda args: tuple.__new__(kind, (pack_first(args[:split]), *args[split:]))
