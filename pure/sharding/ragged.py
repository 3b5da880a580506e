"""The all-to-all in which the data decides how many rows go where."""

import torch
from torch import Tensor

from puremoe.kernels.runtime.communication import can_read
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import tracking
from puremoe.pure.checks import refuse_dtensor
from puremoe.pure.primitive import Rule, batch_in_front, primitive
from puremoe.pure.sharding.mesh import Axis, Group, Later, group_of
from puremoe.pure.sharding.overlap import start
from puremoe.pure.sharding.packing import Leaves
from puremoe.pure.sharding.segments import starts_of, take_segments
from puremoe.pure.sharding.transport import ProcessGroup
from puremoe.pure.tracking import CUT, VARIES
from puremoe.pure.tree import Tree

_WHO = "ragged_all_to_all"
_UNLIMITED = -1
# Ranks hold different numbers of rows, so the size of one row must decide what is packed.
_SMALL_ROW_BYTES = 128


def ragged_all_to_all(
    rows: Tree,
    counts: Tensor,
    axis: Axis,
    *,
    capacity: int | None = None,
    hierarchical: bool = False,
) -> tuple[Tree, Tensor]:
    """Send the first ``counts[0]`` rows to rank 0, the next ``counts[1]`` to rank 1, and so on.

    Args:
        rows: Tensors ``[R, ...]``. Real ranks may differ in ``R``. Rows beyond the sum of
            ``counts`` are padding: they are not sent, and their gradient is zero.
        counts: Integers ``[n]``. They may be batched by ``vmap``.
        capacity: The number of rows in the result. If more arrive, every rank raises. By default
            it is as many as arrive (under ``vmap``, the most in the batch) on real ranks, and
            ``n * R`` where shapes must be static: when compiled or simulated.
        hierarchical: As in ``all_to_all``.

    Returns:
        The rows that arrived, in the order of their senders and followed by zeros, and how many
        came from each rank, ``[n]``. Sending these back with ``capacity=R`` undoes the exchange.
    """
    group = group_of(_WHO, axis)
    leaves = Leaves(_WHO, rows, group, "rows").lift()
    height = _validate(leaves, counts, capacity)
    counts = counts.to(leaves.tensors[0].device, torch.int64)
    steering = tracking.axes_with([counts], VARIES)[0]  # They may vary along other axes too.
    leaves.tensors = tracking.lift(leaves.tensors, steering, f"the operand of {_WHO}")
    table, received = _agreed_table(group, counts, height, capacity)

    def exchange(group: Group, rows: Tensor) -> Tensor:
        return start_ragged(group, rows, table, capacity, hierarchical, False)()

    arrived = leaves.send(exchange, VARIES | CUT, leading=1, small=_SMALL_ROW_BYTES)
    tracking.sent([received], [counts], group.axes, VARIES | CUT)
    tracking.inherit(arrived, [[counts]] * len(arrived))
    return leaves.rebuild(arrived), received


def _agreed_table(
    group: Group, counts: Tensor, height: int, capacity: int | None
) -> tuple[Tensor, Tensor]:
    """All the counts ``[n, n]``, so bad ones stop all ranks and hang none; and ours ``[n]``."""
    if capacity is None:
        capacity = group.size * height if torch.compiler.is_compiling() else _UNLIMITED
    report = torch.cat([counts, counts.new_full((1,), height), counts.new_full((1,), capacity)])
    if isinstance(group, ProcessGroup):  # One operation for three: the rows wait for the host.
        return _agreed(report, group.address)
    table = _checked(group.stack(report))
    return table, group.pick(table.T)


def start_ragged(
    group: Group,
    rows: Tensor,
    table: Tensor,
    capacity: int | None,
    hierarchical: bool,
    overlap: bool,
) -> Later:
    """Begin ``group.ragged``. Of several stages, only the last can overlap other work.

    The stages keep a run of rows for each place in the grid of ranks. Crossing an axis turns that
    coordinate of a run from its target's into its source's.
    """
    if not hierarchical:
        return start(group, rows, table, capacity, overlap=overlap)
    grid = group.pick(table).to(rows.device)
    for dim in range(len(group.axes))[::-1]:
        stage = group_of(_WHO, group.axes[dim])
        # The rows lie with the axes crossed so far in front, and this one last.
        lengths = grid.reshape(-1, stage.size)
        starts = starts_of(lengths.flatten()).view(lengths.shape)
        rows = take_segments(rows, starts.T.flatten(), lengths.T.flatten(), rows.shape[0])
        totals, _ = _agreed_table(stage, lengths.sum(0), rows.shape[0], None if dim else capacity)
        if dim:
            rows, grid = stage.ragged(rows, totals, None), stage.exchange(lengths.T)
    return start(stage, rows, stage.readable(totals), capacity, overlap=overlap)


def _validate(leaves: Leaves, counts: Tensor, capacity: int | None) -> int:
    """The number of rows."""
    group, tensors = leaves.group, leaves.tensors
    if not isinstance(counts, Tensor) or counts.is_floating_point() or counts.dtype == torch.bool:
        found = counts.dtype if isinstance(counts, Tensor) else f"a {type(counts).__name__}"
        raise TypeError(f"{_WHO}: counts must be a tensor of integers, but is {found}")
    refuse_dtensor(_WHO, "counts", counts)
    if counts.shape != (group.size,):
        raise ValueError(
            f"{_WHO}: counts has shape {list(counts.shape)}, but mesh axis {group.name} "
            f"has {group.size} ranks"
        )
    if capacity is not None and capacity < 0:
        raise ValueError(f"{_WHO}: capacity is {capacity}, which is negative")
    if not tensors:
        raise ValueError(f"{_WHO}: rows holds no tensor")
    for i, x in enumerate(tensors):
        if x.ndim == 0:
            raise ValueError(f"{_WHO}: {leaves.name(i)} is a scalar, and has no rows")
        if x.shape[0] != tensors[0].shape[0]:
            raise ValueError(
                f"{_WHO}: {leaves.name(i)} has {x.shape[0]} rows, but {leaves.name(0)} "
                f"has {tensors[0].shape[0]}"
            )
    return tensors[0].shape[0]


def _check_table(reports: Tensor) -> Tensor:
    """The counts ``[..., n, n]``, from each rank's counts, number of rows and capacity."""
    if can_read(reports):
        for report in reports.reshape(-1, *reports.shape[-2:]).tolist():
            for rank, (*counts, height, capacity) in enumerate(report):
                if min(counts) < 0 or sum(counts) > height:
                    raise ValueError(
                        f"{_WHO}: rank {rank} has {height} rows, and cannot send counts {counts}"
                    )
                arriving = sum(sender[rank] for sender in report)
                if capacity != _UNLIMITED and arriving > capacity:
                    raise ValueError(
                        f"{_WHO}: rank {rank} would receive {arriving} rows, but its capacity "
                        f"is {capacity}"
                    )
    return reports[..., :-2].clone(memory_format=torch.contiguous_format)


def _agree(report: Tensor, address: str) -> tuple[Tensor, Tensor]:
    ranks = channel(address)
    reports = ranks.gather(report, f"counts in {_WHO}")
    table = _check_table(reports.movedim(0, -2))
    return table, table[..., ranks.index].clone(memory_format=torch.contiguous_format)


def _fake_agree(report: Tensor, address: str) -> tuple[Tensor, Tensor]:
    *batch, n = *report.shape[:-1], report.shape[-1] - 2
    return report.new_empty(*batch, n, n), report.new_empty(*batch, n)


_agreed: Rule = primitive(
    "ragged_agree(Tensor report, str address) -> (Tensor, Tensor)",
    kernel=_agree,
    fake=_fake_agree,
    batch=batch_in_front(lambda: _agreed),
)
_checked: Rule = primitive(
    "ragged_counts(Tensor reports) -> Tensor",
    kernel=_check_table,
    fake=lambda reports: reports.new_empty(*reports.shape[:-1], reports.shape[-2]),
    batch=batch_in_front(lambda: _checked),
)
