"""Printing a dataclass as the call that would make it."""

from dataclasses import MISSING, Field, fields
from typing import Any

from torch import Tensor


def as_call(settings: Any) -> str:
    """The class's name and the fields that are not at their defaults, positional ones first."""
    ordered = sorted(fields(settings), key=lambda field: field.kw_only is True)
    values = [(field, getattr(settings, field.name)) for field in ordered]
    changed = [f"{f.name}={_brief(value)}" for f, value in values if not _is_default(f, value)]
    return f"{type(settings).__name__}({', '.join(changed)})"


def _is_default(field: Field[Any], value: Any) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return not isinstance(value, Tensor) and value == default


def _brief(value: Any) -> str:
    if isinstance(value, Tensor) and value.ndim:
        return f"<{str(value.dtype).removeprefix('torch.')} {list(value.shape)}>"
    return getattr(value, "__name__", None) or repr(value)
