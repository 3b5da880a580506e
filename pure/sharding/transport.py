"""Collectives between processes, as primitives.

Each is linear, so forward mode is the collective itself and backward is its partner. Under ``vmap``
the batch travels in one message. The ranks are named by an argument, not by the running mesh,
because backward may run later and on another thread.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.runtime import graphs
from puremoe.kernels.runtime.communication import can_read
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import tracking
from puremoe.pure.primitive import Rule, batch_at, multilinear, primitive
from puremoe.pure.sharding import ahead
from puremoe.pure.sharding.mesh import Group

_WHERE = "str address, int n, str label"

# Above this many entries, a maximum is worth a second message that saves gathering n copies.
_LARGE = 1 << 16


class ProcessGroup(Group):
    def __init__(
        self,
        axes: tuple[str, ...],
        sizes: Sequence[int],
        address: str,
        device: torch.device,
        checks: bool,
        label: str = "x",
    ) -> None:
        super().__init__(axes, sizes, device)
        self.address, self.checks, self.packs = address, checks, not checks
        self.where = address, self.size, label

    def labelled(self, label: str) -> "ProcessGroup":
        return ProcessGroup(self.axes, self.sizes, self.address, self.device, self.checks, label)

    def stack(self, x: Tensor) -> Tensor:
        return _stack(x, *self.where)

    def pick(self, x: Tensor) -> Tensor:
        return _pick(x, *self.where)

    def sum(self, x: Tensor) -> Tensor:
        return _sum(x, *self.where)

    def vary(self, x: Tensor) -> Tensor:
        return _vary(x, *self.where)

    def max(self, x: Tensor) -> Tensor:
        # The backends' own maximum loses a NaN or keeps it, depending on which rank holds it.
        count = x.numel()
        if count <= _LARGE:
            return super().max(x)
        pieces = torch.cat([x.flatten(), x.new_zeros(-count % self.size)]).view(self.size, -1)
        return self.stack(self.exchange(pieces).amax(0)).flatten()[:count].view(x.shape)

    def gather(self, x: Tensor) -> Tensor:
        return _gather(x, *self.where)

    def scatter(self, x: Tensor) -> Tensor:
        return _scatter(x, *self.where)

    def exchange(self, x: Tensor) -> Tensor:
        return exchange_p(x, *self.where)

    def permute(self, x: Tensor, sources: list[int]) -> Tensor:
        return _permute(x, *self.where, sources)

    def ragged(self, rows: Tensor, table: Tensor, capacity: int | None) -> Tensor:
        if capacity is None and torch.compiler.is_compiling():
            capacity = self.size * rows.shape[0]
        return ragged_p(rows, *self.where, table, capacity)

    def lengths(self, mine: int) -> list[int]:
        if torch.compiler.is_compiling():
            return super().lengths(mine)
        return channel(self.address).numbers(mine)

    def same_length(self, x: Tensor, length: int) -> Tensor:
        return _same_length(x, self.address, length) if torch.compiler.is_compiling() else x

    def any(self, flags: list[bool]) -> list[bool]:
        texts = channel(self.address).texts("".join(["01"[flag] for flag in flags]))
        return ["1" in column for column in zip(*texts, strict=True)]

    def may_read_counts(self, rows: Tensor) -> bool:
        # A backward pass may run on the device's own thread, where only the stream can tell.
        return torch.compiler.is_compiling() or (not graphs.is_recording() and can_read(rows))

    def readable(self, counts: Tensor) -> Tensor:
        return counts if torch.compiler.is_compiling() else counts.cpu()

    def room(self, counts: Tensor, worst: int) -> int:
        if torch.compiler.is_compiling():
            return worst
        return int(_most(counts[channel(self.address).index]))

    def compared(self, x: Tensor, *, backward: bool) -> Tensor:
        """A copy of ``x``. Raises if the ranks' values differ or, if ``backward``, gradients."""
        # Where a value is known to vary, a small difference is no rounding.
        exact = not backward and tracking.lacking([x], self.axes)[0] != self.axes
        return _compared(x, *self.where, backward, exact)


def _collective(
    name: str,
    kernel: str | Rule,
    transpose: Rule,
    *,
    takes_rows: bool = False,
    gives_rows: bool = False,
    extra: str = "",
) -> Callable[..., Tensor]:
    """A linear map from ``[...]``, or ``[n, ...]`` if it takes rows, to one of the same two.

    ``kernel`` may name a method of ``Channel``. ``transpose`` takes what the operation takes.
    """

    def call_channel(x: Tensor, address: str, n: int, *rest: Any) -> Tensor:
        return getattr(channel(address), str(kernel))(x, *rest)

    def fake(x: Tensor, address: str, n: int, *rest: Any) -> Tensor:
        return x.new_empty((n,) * gives_rows + x.shape[takes_rows:])

    def batch(size: int, dims: Sequence[int | None], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return op(batch_at(x, dims[0], size, int(takes_rows)), *rest), int(gives_rows)

    op = multilinear(
        f"{name}(Tensor x, {_WHERE}{extra}) -> Tensor",
        kernel=call_channel if isinstance(kernel, str) else kernel,
        fake=fake,
        batch=batch,
        transposes=[lambda g, x, *rest: transpose(g, *rest)],
    )
    return op


def _permute_back(g: Tensor, address: str, n: int, label: str, sources: list[int]) -> Tensor:
    targets = [sources.index(i) if i in sources else -1 for i in range(n)]
    return _permute(g, address, n, label, targets)


def _compare(x: Tensor, address: str, n: int, label: str, backward: bool, exact: bool) -> Tensor:
    ranks = channel(address)
    if not backward and (values := ranks.disagreement(x, label, exact=exact)):
        raise ValueError(
            f"{label} is declared replicated, but the {n} ranks of mesh axis {ranks.name} differ: "
            f"one has {values[0]} where another has {values[1]}. It may be missing a psum or, if "
            "it comes from a gradient, the loss may be missing a pmean."
        )
    return x.clone(memory_format=torch.contiguous_format)


_sum: Rule = _collective("psum", "sum", lambda *args: _vary(*args))
_vary: Rule = _collective("pvary", "copy", _sum)
_stack: Rule = _collective("unshard", ahead.gather, lambda *args: _pick(*args), gives_rows=True)
_pick: Rule = _collective("shard", "pick", _stack, takes_rows=True)
_gather: Rule = _collective(
    "all_gather", ahead.gather, lambda *args: _scatter(*args), gives_rows=True
)
_scatter: Rule = _collective("psum_scatter", "scatter", _gather, takes_rows=True)
exchange_p: Rule = _collective(
    "all_to_all", "exchange", lambda *args: exchange_p(*args), takes_rows=True, gives_rows=True
)
_permute: Rule = _collective("ppermute", "permute", _permute_back, extra=", int[] sources")
_compared: Rule = _collective(
    "compared",
    _compare,
    lambda g, address, n, label, backward, _: _compared(g, address, n, label, not backward, False),
    extra=", bool backward, bool exact",
)


def _check_length(x: Tensor, address: str, length: int) -> Tensor:
    ranks = channel(address)
    if len(set(lengths := ranks.numbers(length))) > 1:
        raise ValueError(
            f"the ranks of mesh axis {ranks.name} hold {lengths} tokens, but compiled code needs "
            "the same number on each. Pad them, and pass a mask."
        )
    return x.clone(memory_format=torch.contiguous_format)


_same_length: Rule = primitive(
    "same_length(Tensor x, str address, SymInt length) -> Tensor",
    kernel=_check_length,
    fake=lambda x, *_: x.new_empty(x.shape),
    batch=lambda size, dims, *args: (_same_length(*args), dims[0]),
)

# The largest entry, of vmap's whole batch too, which makes it a number that Python can read.
_most: Rule = primitive(
    "most(Tensor counts) -> Tensor",
    kernel=lambda counts: counts.amax(),
    fake=lambda counts: counts.new_empty(()),
    batch=lambda size, dims, counts: (_most(counts), None),
)


# The ragged exchange takes rows [*B, R, ...] and counts [*B, n, n]. Only vmap makes a B.


def _ragged_fake(
    rows: Tensor, address: str, n: int, label: str, table: Tensor, capacity: int | None
) -> Tensor:
    height = torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity
    return rows.new_empty(*table.shape[:-2], height, *rows.shape[table.ndim - 1 :])


def ragged_batch(
    size: int,
    dims: Sequence[int | None],
    rows: Tensor,
    address: str,
    n: int,
    label: str,
    table: Tensor,
    capacity: int | None,
) -> tuple[Tensor, int]:
    # With the same counts for all, the rows just get wider.
    at = table.ndim - 1 if dims[4] is None else 0
    table = table if dims[4] is None else batch_at(table, dims[4], size)
    return ragged_p(batch_at(rows, dims[0], size, at), address, n, label, table, capacity), at


def _ragged_back(
    g: Tensor, rows: Tensor, address: str, n: int, label: str, table: Tensor, _: int | None
) -> Tensor:
    return ragged_p(g, address, n, label, table.mT, rows.shape[table.ndim - 2])


ragged_p: Rule = multilinear(
    f"ragged_all_to_all(Tensor rows, {_WHERE}, Tensor table, SymInt? capacity) -> Tensor",
    kernel=lambda rows, address, n, *rest: channel(address).ragged(rows, *rest),
    fake=_ragged_fake,
    batch=ragged_batch,
    transposes=[_ragged_back],
)
