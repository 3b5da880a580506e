"""The gradient of a frozen leaf: zeros that tell an optimizer to leave the leaf alone."""

from typing import Any, Self

import torch
from torch import Tensor

from puremoe.pure import internals


def _functions(names: str) -> list[Any]:
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor)]
    return [f for f in found if callable(f)]


_PRODUCTS = _functions("mul __mul__ __rmul__")
_SUMS = _functions("add __add__ __radd__ sub __sub__ stack lerp")
_CONVERSIONS = _functions(
    "div __truediv__ neg __neg__ mean sum clamp nan_to_num clone detach contiguous "
    "to cpu cuda double float half bfloat16"
)


class Frozen(Tensor):
    """A tensor like any other, and also a pytree node around a plain one.

    Whatever maps over a tree of gradients opens the node and closes it again, so the mark outlasts
    ``vmap``, collectives, clipping and accumulation. A tensor's type alone would not.
    """

    @classmethod
    def __torch_function__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.as_plain_tensors():
            result = f(*args, **kwargs or {})
        return (
            mark_frozen(result) if _stays_frozen(f, [*args, *(kwargs or {}).values()]) else result
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self.clone()  # type: ignore[return-value]


def _stays_frozen(f: Any, operands: list[Any]) -> bool:
    """What is scaled, cast or added up by hand does. ``p - lr * g`` does not."""
    if f in _PRODUCTS:
        return True
    if f in _SUMS:
        terms = [y for x in operands for y in (x if isinstance(x, (list, tuple)) else [x])]
        return all(isinstance(x, Frozen) for x in terms if isinstance(x, Tensor))
    return f in _CONVERSIONS and isinstance(operands[0], Frozen)


def mark_frozen(x: Any) -> Any:
    return x.as_subclass(Frozen) if isinstance(x, Tensor) else x


internals.register_node(Frozen, lambda x: ([x.view_as(x)], None), lambda xs, _: mark_frozen(*xs))
