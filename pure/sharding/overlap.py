"""Exchanges that travel while the rank computes, in the forward pass and in the backward pass.

``start`` records two operations, and whatever the caller does between them overlaps the exchange::

    forward     prefetch: the identity; sets the data off    collect: the exchange; waits for it
    backward    settle: the identity; waits for the data     launch: the exchange; sets it off

Each is exactly the linear map that it is named as here. So a transform that cannot keep data in
flight (``vmap``, forward mode, a second derivative) may put the plain map in the place of any.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.runtime import graphs
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure.primitive import Operation, Rule, Unsaved, batch_at, primitive
from puremoe.pure.sharding.mesh import Group, Later
from puremoe.pure.sharding.transport import ProcessGroup, exchange_p, ragged_batch, ragged_p

_ROUTE = "str address, int n, str label, Tensor? table, SymInt? capacity, int ticket"

# By ticket: the buffer that an exchange is filling, and what to call before reading it.
_in_flight: dict[int, tuple[Tensor, list[Callable[[], None]]]] = {}
_tickets = itertools.count(step=2)  # The odd ones are for the way back.


class _Trip(NamedTuple):
    """An exchange's operands. With no table it is ``exchange_p``, and otherwise ``ragged_p``."""

    x: Tensor
    address: str
    n: int
    label: str
    table: Tensor | None
    capacity: int | None
    ticket: int


def start(
    group: Group, x: Tensor, table: Tensor | None, capacity: int | None, *, overlap: bool
) -> Later:
    """Begin ``group.ragged``, or with no table ``group.exchange``. The result finishes it."""
    # A compiler would reuse the buffers of an exchange that it took for finished, and cuda_graph
    # would take a new ticket for new work.
    is_recorded = torch.compiler.is_compiling() or graphs.is_recording()
    if not overlap or not isinstance(group, ProcessGroup) or is_recorded:
        out = group.exchange(x) if table is None else group.ragged(x, table, capacity)
        return lambda: out
    route, ticket = (*group.where, table, capacity), next(_tickets)
    x = _prefetch(x, *route, ticket)

    def finish() -> Tensor:
        return _collect(x, *route, ticket)

    # An exception, such as the one that ends a checkpoint's recomputation, may come in between.
    weakref.finalize(finish, _in_flight.pop, ticket, None)
    return finish


def _set_off(trip: _Trip) -> Tensor:
    ranks, waits = channel(trip.address), list[Callable[[], None]]()
    if trip.table is None:
        out = ranks.exchange(trip.x, trip.label, waits)
    else:
        out = ranks.ragged(trip.x, trip.label, trip.table, trip.capacity, waits)
    _in_flight[trip.ticket] = out, waits
    return out


def _land(ticket: int) -> Tensor | None:
    out, waits = _in_flight.pop(ticket, (None, ()))
    for wait in waits:
        wait()
    return out


def _prefetch_kernel(trip: _Trip) -> Tensor:
    _set_off(trip)
    return trip.x.detach()


def _collect_kernel(trip: _Trip) -> Tensor:
    if trip.ticket not in _in_flight:
        _set_off(trip)
    out = _land(trip.ticket)
    assert out is not None
    return out


def _launch_kernel(trip: _Trip) -> Tensor:
    # Anomaly detection reads every gradient as soon as it is returned.
    return _collect_kernel(trip) if torch.is_anomaly_enabled() else _set_off(trip)


def _settle_kernel(trip: _Trip) -> Tensor:
    _land(trip.ticket)
    return trip.x.detach()


def _way_back(g: Tensor, trip: _Trip) -> _Trip:
    back = trip._replace(x=g, ticket=trip.ticket + 1)
    return (
        back if trip.table is None else back._replace(table=trip.table.T, capacity=trip.x.shape[0])
    )


def _plain(trip: _Trip) -> Tensor:
    return exchange_p(*trip[:4]) if trip.table is None else ragged_p(*trip[:-1])


def _stage(
    name: str, kernel: Callable[[_Trip], Tensor], *, moves: bool, transpose: Rule
) -> Operation:
    """An operation that is the exchange if it ``moves``, and otherwise the identity."""

    def plain(trip: _Trip) -> Tensor:
        return _plain(trip) if moves else trip.x.view_as(trip.x)

    def batch(size: int, dims: Sequence[int | None], trip: _Trip) -> tuple[Tensor, int | None]:
        if not moves:
            return trip.x, dims[0]
        if trip.table is None:
            return _plain(trip._replace(x=batch_at(trip.x, dims[0], size, 1))), 1
        return ragged_batch(size, dims, *trip[:4], trip.table, trip.capacity)

    return primitive(
        f"{name}(Tensor x, {_ROUTE}) -> Tensor",
        kernel=lambda *args: kernel(_Trip(*args)),
        fake=lambda *args: plain(_Trip(*args)),
        batch=lambda size, dims, *args: batch(size, dims, _Trip(*args)),
        forward=lambda run, _, x, *rest: (run(x, *rest), (Unsaved(x.shape, x.dtype), *rest)),
        vjp=lambda _, g, *saved: [transpose(*_way_back(g, _Trip(*saved)))],
        unfused=lambda *args: plain(_Trip(*args)),
    )


_settle = _stage("exchange_settle", _settle_kernel, moves=False, transpose=lambda g, *_: g)
_launch = _stage(
    "exchange_launch", _launch_kernel, moves=True, transpose=lambda *args: _plain(_Trip(*args))
)
_prefetch = _stage("exchange_prefetch", _prefetch_kernel, moves=False, transpose=_settle)
_collect = _stage("exchange_collect", _collect_kernel, moves=True, transpose=_launch)
