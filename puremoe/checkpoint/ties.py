"""Which leaves of a tree share memory, as tied weights do."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class View(NamedTuple):
    """Where a leaf lies in its memory, in entries. The order is that of ``as_strided``."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


class Tie(NamedTuple):
    """A leaf is a view of the leaf ``base``, or with ``None`` has the very same entries."""

    leaf: int
    base: int
    view: View | None

    def applied(self, loaded: list[Any]) -> Any:
        base = loaded[self.base]
        return base if self.view is None else base.as_strided(*self.view)

    def holds(self, loaded: list[Any]) -> bool:
        """Leaves that were saved with different values were not tied then."""
        return _bytes(self.applied(loaded)).equal(_bytes(loaded[self.leaf]))


def ties(like: list[Any]) -> Iterator[Tie]:
    """Those among tensors and arrays. A base that is itself tied comes first."""
    groups: dict[Hashable, dict[int, View]] = defaultdict(dict)
    for i, x in enumerate(like):
        if place := _place(x):
            groups[place[0]][i] = place[1]
    for views in groups.values():
        firsts: dict[View, int] = {}
        base, start, end = 0, 0, 0  # The contiguous leaf that reaches furthest so far.
        for i in sorted(views, key=lambda i: _order(views[i], like[i])):
            view = views[i]
            if (first := firsts.setdefault(view, i)) != i:
                yield Tie(i, first, None)
            elif start <= view.start < _end(view) <= end and min(view.strides, default=0) >= 0:
                yield Tie(i, base, view._replace(start=view.start - start))
            elif _is_contiguous(like[i]):
                base, start, end = i, view.start, _end(view)


def lookalikes(tensors: dict[str, Tensor]) -> tuple[str, str] | None:
    """Two that may have been tied: one has the other's entries, in its order or transposed.

    Those that are filled with one number are left out, since a new model or state has many.
    """
    seen: dict[Hashable, list[str]] = defaultdict(list)
    for name, x in tensors.items():
        if not x.is_floating_point() or x.numel() < 2:
            continue
        bits = x.view(_INTEGERS[x.itemsize])
        if bits.min() == bits.max():
            continue
        rivals = seen[x.dtype, x.numel(), int(bits.sum(dtype=bits.dtype))]
        for other in rivals:
            forms = [x, x.mT] if x.ndim > 1 else [x]
            if any(_bytes(form).equal(_bytes(tensors[other])) for form in forms):
                return other, name
        rivals.append(name)
    return None


def _place(x: Any) -> tuple[Hashable, View] | None:
    """What stands for the memory of ``x``, and where in it ``x`` lies."""
    if isinstance(x, Tensor) and x.numel():
        memory = x.untyped_storage(), x.dtype
        return memory, View(tuple(x.shape), x.stride(), int(x.storage_offset()))
    if isinstance(x, np.ndarray) and x.size:
        strides = tuple(step // x.itemsize for step in x.strides)
        return x.dtype, View(x.shape, strides, x.ctypes.data // x.itemsize)
    return None


def _order(view: View, x: Any) -> tuple[int, int, bool]:
    """A leaf comes before those that lie within it."""
    return view.start, -_end(view), not _is_contiguous(x)


def _end(view: View) -> int:
    return view.start + 1 + sum((n - 1) * step for n, step in zip(*view[:2], strict=True))


def _is_contiguous(x: Any) -> bool:
    return x.is_contiguous() if isinstance(x, Tensor) else x.flags.c_contiguous


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
