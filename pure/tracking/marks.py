"""What is known about a tensor along each mesh axis, and where that is kept.

A mark is an integer with a run of bits for each axis, so the mark of a result is mostly the ``|``
of its operands'. It lies on the memory, so it outlasts ``detach`` and ``torch.func``'s wrappers.
"""

import threading
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.internals import memory_of

# What a value is. With none of these bits it is taken for replicated, but nothing says so.
VARIES = 1  # Each rank has its own. With no other bit, a copy, as from pvary.
CUT = 2  # A piece of a larger value, or made from one.
SHARE = 4  # One rank's share of a gradient. It outranks CUT.
WHOLE = 8  # Declared replicated, or made from a value that was. VARIES outranks it.
ROUTED = 16  # Part of a routing, whose layer was spread along the axis.
# What has been summed over the ranks without being asked, and must not be summed again.
SUMMED = 32  # A gradient.
POOLED = 64  # A norm, or a measure of a routing.
# What lies behind it in autograd's record.
SENT = 128  # A collective.
LIFTED = 256  # A pvary that we inserted,
RELIFTED = 512  # on a collective's result.
UNLIFTED = 1024  # A place that needed one, where we could insert none.

IDENTITY = VARIES | CUT | SHARE | WHOLE
HISTORY = SENT | LIFTED | RELIFTED | UNLIFTED
_WIDTH = 11
EVERYTHING = (1 << _WIDTH) - 1


class Line(NamedTuple):
    """A mesh axis of several ranks.

    Attributes:
        key: Sets it apart from other meshes' axes. For real ranks it is their channel's address.
        bit: Its ``VARIES`` in a mark. Any other kind is this times the kind.
        level: For simulated ranks, that of their ``vmap``; otherwise zero.
    """

    name: str
    size: int
    key: str
    bit: int
    level: int = 0


_bits: dict[str, int] = {}


def line(name: str, size: int, key: str, level: int = 0) -> Line:
    return Line(name, size, key, _bits.setdefault(key, 1 << _WIDTH * len(_bits)), level)


def bits(lines: Iterable[Line]) -> int:
    return reduce(or_, [x.bit for x in lines], 0)


def all_bits() -> int:
    return sum(_bits.values())


def keys(chosen: int) -> list[str]:
    """Those of the lines whose ``bit`` is set, on any mesh."""
    return [key for key, bit in _bits.items() if chosen & bit] if chosen else []


class Scope:
    """The axes of the running meshes, outermost first.

    Dynamo's stand-ins are made before any lift is inserted, so ``vmap`` may be wrong about them.
    """

    def __init__(self, lines: Iterable[Line] = (), *, is_traced: bool = False) -> None:
        self.lines = tuple(lines)
        self.bits, self._innermost = bits(self.lines), {x.name: x.bit for x in self.lines}
        self.simulated = {x.level: x.bit for x in self.lines if x.level and not is_traced}
        self.mark_of = self._mark_of if self.simulated else stored

    def where(self, mark: int, kind: int) -> int:
        """The ``bit`` of each line along which ``mark`` has that one kind."""
        return mark // kind & self.bits

    def select(self, chosen: int) -> tuple[Line, ...]:
        return tuple([x for x in self.lines if chosen & x.bit])

    def named(self, axes: Iterable[str]) -> int:
        """The bits of ``axes``. An inner mesh hides an outer one's axis of the same name."""
        return sum({self._innermost.get(name, 0) for name in axes})

    def names(self, chosen: int) -> tuple[str, ...]:
        return tuple([x.name for x in self.select(chosen)])

    def _mark_of(self, x: Tensor) -> int:
        """A simulated mesh also knows of what varies for a reason that we did not see."""
        mark = stored(x)
        for level in internals.mapped_levels(x):
            if not mark & (bit := self.simulated.get(level, 0)):
                mark |= bit * (VARIES | CUT)
        return mark


class _Memory:
    """The mark of a storage; and by their extents, those of the views that have another."""

    __slots__ = ("mark", "views")

    def __init__(self, mark: int) -> None:
        self.mark = mark
        self.views: dict[Any, int] = {}


def stored(x: Tensor) -> int:
    memory = getattr(memory_of(x), "_puremoe", None)
    if memory is None:
        return 0
    return memory.views.get(_extent(x), memory.mark) if memory.views else memory.mark


def store(x: Tensor, mark: int) -> None:
    """Mark ``x`` and all that shares its memory."""
    memory_of(x)._puremoe = _Memory(mark)


def store_view(x: Tensor, mark: int) -> None:
    """Mark ``x``, and leave alone any other part of its memory, such as a flat buffer's."""
    if stored(x) == mark:
        return
    memory = getattr(memory_of(x), "_puremoe", None)
    # A compiler's stand-in has no size that can be compared.
    if internals.fills_storage(x) if internals.has_values(internals.unwrapped(x)) else not memory:
        store(x, mark)
    else:
        memory_of(x)._puremoe = memory = memory or _Memory(0)
        memory.views[_extent(x)] = mark


def store_results(results: Iterable[Tensor], mark: int, operands: Iterable[Tensor]) -> None:
    """A result that is a view must not change what its base is known as."""
    for y in results:
        carrier = memory_of(y)
        memory = getattr(carrier, "_puremoe", None)
        if memory is None:
            is_view = id(carrier) in map(id, map(memory_of, operands))
            carrier._puremoe = memory = _Memory(0 if is_view else mark)
        if memory.views or memory.mark != mark:
            if any(carrier is memory_of(x) for x in operands):
                store_view(y, mark)
            else:
                memory.mark |= mark


def store_written(x: Tensor, mark: int) -> None:
    """Add ``mark`` to ``x``, which was changed in place, and to what it is a view of."""
    memory = getattr(memory_of(x), "_puremoe", None)
    if memory is None:
        store(x, mark)
    elif memory.views and _extent(x) in memory.views:
        memory.views[_extent(x)] |= mark
    else:
        memory.mark |= mark


class _Running(threading.local):
    scope = Scope()


running = _Running()


def _extent(x: Tensor) -> tuple[str, str]:
    x = internals.unwrapped(x)
    return str(x.storage_offset()), str(x.numel())  # A compiler's sizes cannot be hashed.
