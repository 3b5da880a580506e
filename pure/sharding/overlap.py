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
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure.primitive import Rule, Unsaved, batch_at, primitive
from puremoe.pure.sharding.mesh import Group, Later
from puremoe.pure.sharding.transport import ProcessGroup, exchange_p, ragged_batch, ragged_p

_ROUTE = "str address, int n, str label, Tensor? table, SymInt? capacity, int ticket"

# By ticket: the buffer that an exchange is filling, and what to call before reading it.
_in_flight: dict[int, tuple[Tensor, list[Callable[[], None]]]] = {}
_tickets = itertools.count(step=2)  # The odd ones are for the way back.


def start(
    group: Group, x: Tensor, table: Tensor | None, capacity: int | None, *, overlap: bool
) -> Later:
    """Begin ``group.ragged``, or with no table ``group.exchange``. The result finishes it."""
    # A compiler would reuse the buffers of an exchange that it took for finished.
    if not overlap or not isinstance(group, ProcessGroup) or torch.compiler.is_compiling():
        out = group.exchange(x) if table is None else group.ragged(x, table, capacity)
        return lambda: out
    route, ticket = (*group.where, table, capacity), next(_tickets)
    x = _prefetch(x, *route, ticket)

    def finish() -> Tensor:
        return _collect(x, *route, ticket)

    # An exception, such as the one that ends a checkpoint's recomputation, may come in between.
    weakref.finalize(finish, _in_flight.pop, ticket, None)
    return finish


def _set_off(x: Tensor, address: str, n: int, label: str, *rest: Any) -> Tensor:
    table, capacity, ticket = rest
    ranks, waits = channel(address), list[Callable[[], None]]()
    if table is None:
        out = ranks.exchange(x, label, waits)
    else:
        out = ranks.ragged(x, label, table, capacity, waits)
    _in_flight[ticket] = out, waits
    return out


def _land(ticket: int) -> Tensor | None:
    out, waits = _in_flight.pop(ticket, (None, ()))
    for wait in waits:
        wait()
    return out


def _prefetch_kernel(x: Tensor, *route: Any) -> Tensor:
    _set_off(x, *route)
    return x.detach()


def _collect_kernel(x: Tensor, *route: Any) -> Tensor:
    if route[-1] not in _in_flight:
        _set_off(x, *route)
    out = _land(route[-1])
    assert out is not None
    return out


def _launch_kernel(x: Tensor, *route: Any) -> Tensor:
    # Anomaly detection reads every gradient as soon as it is returned.
    return _collect_kernel(x, *route) if torch.is_anomaly_enabled() else _set_off(x, *route)


def _settle_kernel(x: Tensor, *route: Any) -> Tensor:
    _land(route[-1])
    return x.detach()


def _way_back(x: Unsaved, *route: Any) -> tuple[Any, ...]:
    *where, table, _, ticket = route
    if table is None:
        return *where, None, None, ticket + 1
    return *where, table.T, x.shape[0], ticket + 1


def _step(name: str, kernel: Rule, *, moves: bool, transpose: Rule) -> Rule:
    """An operation that is the exchange if it ``moves``, and otherwise the identity."""

    def plain(x: Tensor, *route: Any) -> Tensor:
        return _plain(x, *route) if moves else x.view_as(x)

    def batch(size: int, dims: Sequence[int | None], x: Tensor, *route: Any) -> Any:
        return _plain_batch(size, dims, x, *route) if moves else (x, dims[0])

    op = primitive(
        f"{name}(Tensor x, {_ROUTE}) -> Tensor",
        kernel=kernel,
        fake=plain,
        batch=batch,
        forward=lambda needs, x, *route: (op(x, *route), (Unsaved(x.shape, x.dtype), *route)),
        vjp=lambda needs, g, *saved: [transpose(g, *_way_back(*saved))],
        unfused=plain,
    )
    return op


def _plain(x: Tensor, *route: Any) -> Tensor:
    *where, table, capacity, _ = route
    return exchange_p(x, *where) if table is None else ragged_p(x, *where, table, capacity)


def _plain_batch(size: int, dims: Sequence[int | None], x: Tensor, *route: Any) -> Any:
    if route[-3] is None:
        return _plain(batch_at(x, dims[0], size, 1), *route), 1
    return ragged_batch(size, dims[:-1], x, *route[:-1])


_settle = _step("exchange_settle", _settle_kernel, moves=False, transpose=lambda g, *_: g)
_launch = _step("exchange_launch", _launch_kernel, moves=True, transpose=_plain)
_prefetch = _step("exchange_prefetch", _prefetch_kernel, moves=False, transpose=_settle)
_collect = _step("exchange_collect", _collect_kernel, moves=True, transpose=_launch)
