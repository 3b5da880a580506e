"""A tensor that nothing will read again, so that a kernel may write over it.

This is not an argument of the kernel, because a tracer would record it for graphs that run twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.autograd.graph import increment_version

_offered: ContextVar[Tensor | None] = ContextVar("offered", default=None)


@contextmanager
def offering(x: Tensor | None) -> Iterator[None]:
    token = _offered.set(x)
    try:
        yield
    finally:
        _offered.reset(token)


def claim(x: Tensor) -> bool:
    """Whether ``x`` may be overwritten. If so, autograd will refuse to use it afterwards."""
    offered = _offered.get()
    if offered is None or offered.data_ptr() != x.data_ptr() or not x.is_contiguous():
        return False
    increment_version(offered)
    return True
