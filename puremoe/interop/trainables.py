"""The modules and parameters that a config holds, such as ``activation=nn.PReLU()``."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

Path = tuple[str | int, ...]


def find(x: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(x, (nn.Module, nn.Parameter)):
        yield path, x
    else:
        for name, member in _members(x).items():
            yield from find(member, (*path, name))


def put(x: Any, path: Path, value: Any) -> Any:
    """``x``, or a copy if it has another ``value`` at ``path``."""
    if not path:
        return value
    old = _members(x)[path[0]]
    new = put(old, path[1:], value)
    return x if new is old else _with(x, path[0], new)


def child_name(path: Path) -> str:
    """``router`` is taken by the gate's parameters."""
    return "router_fn" if path == ("router",) else "_".join(map(str, path))


def _members(x: Any) -> dict[Any, Any]:
    if isinstance(x, partial):
        return {"func": x.func, **dict(enumerate(x.args)), **x.keywords}
    if isinstance(x, MethodType):
        return {"owner": x.__self__}
    if is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in fields(x)}
    return {}


def _with(x: Any, name: Any, value: Any) -> Any:
    if isinstance(x, partial):
        members = _members(x) | {name: value}
        args = [members.pop(i) for i in range(len(x.args))]
        return partial(members.pop("func"), *args, **members)
    return getattr(value, x.__name__) if isinstance(x, MethodType) else replace(x, **{name: value})
