"""A tensor that nothing will read again, so that a kernel may write over it.

This is not an argument of the kernel, because a tracer would record it for graphs that run twice.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

T = TypeVar("T")
_offered: ContextVar[Tensor | None] = ContextVar("offered", default=None)


def offering(x: Tensor | None, f: Callable[..., T], *args: object) -> T:
    """``f(*args)``, whose kernels may claim ``x``."""
    token = _offered.set(x)
    try:
        return f(*args)
    finally:
        _offered.reset(token)


def claim(x: Tensor) -> bool:
    """Whether ``x`` may be overwritten. If so, autograd will refuse to use it afterwards."""
    offered = _offered.get()
    if offered is None or offered.data_ptr() != x.data_ptr() or not x.is_contiguous():
        return False
    increment_version(offered)
    return True
