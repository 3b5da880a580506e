"""Leaves that are no tensors, and so live in the manifest: settings, counts and names."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from puremoe.checkpoint import settings

_PLAIN = (bool, int, float, str)


class _Kind(NamedTuple):
    """Types that JSON lacks."""

    classes: tuple[type, ...]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_KINDS = {
    "bytes": _Kind((bytes,), bytes.hex, bytes.fromhex),
    "complex": _Kind((complex,), lambda x: [x.real, x.imag], lambda parts: complex(*parts)),
    "Counter": _Kind((Counter,), lambda x: [*map(list, x.items())], lambda x: Counter(dict(x))),
    "device": _Kind((torch.device,), str, lambda name: torch.device(str(name))),
    "dtype": _Kind((torch.dtype,), str, settings.DTYPES.__getitem__),
    "settings": _Kind((*settings.CLASSES.values(),), settings.encode, settings.decode),
}
_NAMES = {cls: name for name, kind in _KINDS.items() for cls in kind.classes}


def is_value(x: Any) -> bool:
    if type(x) is Counter:  # MultiStepLR keeps its milestones in one.
        return all(type(part) in _PLAIN for pair in x.items() for part in pair)
    return type(x) in _PLAIN or type(x) in _NAMES


def encode(x: Any) -> dict[str, Any]:
    name = _NAMES.get(type(x))
    return {"value": _KINDS[name].encode(x), "type": name} if name else {"value": x}


def decode(entry: dict[str, Any]) -> Any:
    """Raises ``ValueError`` for what ``encode`` cannot have made."""
    try:
        x = _KINDS[entry["type"]].decode(entry["value"]) if "type" in entry else entry["value"]
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        x = None
    if not is_value(x):
        raise ValueError(f"is no value that this puremoe writes: {entry!r:.80}")
    return x
