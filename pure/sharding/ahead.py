"""Gathers that set off before they are asked for.

No transform sees one: it only leaves the result where the gather's kernel will look. So a gather
that was not foreseen, or whose shard has changed since, simply runs as usual.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from torch import Tensor

from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals
from puremoe.pure.primitive import Operation, batch_in_front, primitive


class _Gather(NamedTuple):
    shard: Tensor  # While it is held, no other tensor can have its address.
    rows: Tensor
    waits: list[Callable[[], None]]

    def result(self) -> Tensor:
        for wait in self.waits:
            wait()
        return self.rows


_under_way: dict[Hashable, _Gather] = {}


def gather(x: Tensor, address: str, n: int, label: str) -> Tensor:
    """The kernel of the collectives that give every rank's ``x``."""
    begun = _under_way.pop(_key(x, address), None) if _under_way else None
    return channel(address).gather(x, label) if begun is None else begun.result()


class Ahead:
    """Owns some gathers that are under way, and sees that none is left unfinished."""

    def __init__(self) -> None:
        self._keys: list[Hashable] = []
        weakref.finalize(self, _discard, self._keys)

    def set_off(self, shards: Iterable[tuple[Tensor, str]]) -> None:
        """In place of any earlier ones, gather each plain tensor over its channel."""
        self.discard()
        with internals.outside_function_modes(), internals.outside_transforms():
            for x, address in shards:
                if (key := _key(x, address)) not in _under_way:
                    _set_off(x, address)
                    self._keys.append(key)

    def discard(self) -> None:
        _discard(self._keys)


def _discard(keys: list[Hashable]) -> None:
    while keys:
        if (unused := _under_way.pop(keys.pop(), None)) is not None:
            unused.result()


def _key(x: Tensor, address: str) -> Hashable:
    return address, x.data_ptr(), x.shape, x.stride(), x.dtype, *internals.versions([x])


def _set_off_kernel(x: Tensor, address: str) -> Tensor:
    waits: list[Callable[[], None]] = []
    rows = channel(address).gather(x, "the next block's parameters", waits)
    _under_way[_key(x, address)] = _Gather(x, rows, waits)
    return x.new_empty(0)


# An operation like any collective, so that ``cuda_graph`` does not look into the hosts' messages.
_set_off: Operation = primitive(
    "gather_ahead(Tensor x, str address) -> Tensor",
    kernel=_set_off_kernel,
    fake=lambda x, _: x.new_empty(0),
    batch=batch_in_front(lambda: _set_off),
)
