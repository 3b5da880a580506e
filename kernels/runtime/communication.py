"""The raw ``torch.distributed`` calls, on plain tensors. No input is ever written to.

Where a tensor has a row for each rank, its rows are in the order of the mesh axis.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from puremoe.kernels.runtime.agreement import Agreement
from puremoe.kernels.runtime.hosts import Hosts

if dist.is_available():  # Newer torch has renamed these two, and warns about the old names.
    all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter_single = (
        getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    )

CARRIED_BYTES = 8192  # Up to this for all ranks, a CPU tensor travels in the hosts' own message.
_CHECKSUM_WORDS = 1 << 22


def _dtypes(pattern: str) -> list[torch.dtype]:
    """Those with such a name. Which ones there are depends on the version of torch."""
    known = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    return [dtype for dtype in known if re.fullmatch(rf"torch\.({pattern})", str(dtype))]


# Containers of bits, which torch can copy but cannot compute with.
OPAQUE = frozenset(_dtypes("bits.*|float4.*"))
# Torch cannot copy the sub-byte integers, and a quantized tensor has a scale beside its bytes.
IMMOVABLE = frozenset(_dtypes("u?int[1-7]|qu?int.*"))
# uint64 wraps around in int64, which leaves a sum's bits as they are.
_STAND_INS = (
    dict.fromkeys(_dtypes("u?int16"), torch.int32)
    | dict.fromkeys(_dtypes("uint32|uint64"), torch.int64)
    | dict.fromkeys(_dtypes("float8.*"), torch.float32)
    | dict.fromkeys(_dtypes("b?complex32"), torch.complex64)
)

# Given such a list, an exchange may return before its result has arrived. It then adds to the list
# the function that waits for it.
Waits = list[Callable[[], None]] | None


class Options(NamedTuple):
    """The arguments of ``process_mesh`` that bear on every call."""

    timeout: float
    check: bool
    blocking: bool


class Channel:
    """The ranks that differ from this one only along some mesh axes.

    Args:
        group: Their process group.
        hosts: The same ranks, for messages that must not queue behind data or wait for a GPU.
        ranks: Their global ranks, in the axis's order. The group's own order may be another.
        name: The axis, for error messages.
    """

    def __init__(
        self, group: dist.ProcessGroup, hosts: Hosts, ranks: list[int], name: str, options: Options
    ) -> None:
        self.group, self.hosts, self.name = group, hosts, name
        self.timeout, self.check, self.blocking = options
        self.size, self.index = len(ranks), ranks.index(dist.get_rank())
        self.group_rank = [dist.get_group_rank(group, rank) for rank in ranks]
        self.position = sorted(range(self.size), key=self.group_rank.__getitem__)
        self.agreement = Agreement(name, hosts, self.group_rank)
        self.in_order = self.group_rank == sorted(self.group_rank)

    def copy(self, x: Tensor, label: str) -> Tensor:
        self._expect_replicated(x, label)
        return x.clone(memory_format=torch.contiguous_format)

    def pick(self, x: Tensor, label: str) -> Tensor:
        self._expect_replicated(x, label)
        return x[self.index].clone(memory_format=torch.contiguous_format)

    def sum(self, x: Tensor, label: str) -> Tensor:
        if (rows := self._carried("sum", label, x)) is not None:
            wide = computable(x.dtype)
            return rows.to(wide).sum(0, dtype=wide).to(x.dtype)
        total = x.to(computable(x.dtype), memory_format=torch.contiguous_format, copy=True)
        if total.numel():
            self._call(dist.all_reduce, _numbers(total))
        return total.to(x.dtype)

    def gather(self, x: Tensor, label: str, waits: Waits = None) -> Tensor:
        if (rows := self._carried("gather", label, x)) is not None:
            return rows
        return self._gather(x, partial(self._call, waits=waits if self.in_order else None))

    def scatter(self, x: Tensor, label: str) -> Tensor:
        self._agree("scatter", label, x, x.shape)
        pieces = self._reorder(x, self.position).to(computable(x.dtype))
        total = pieces.new_empty(x.shape[1:])
        if total.numel():
            self._call(reduce_scatter_single, _numbers(total), _numbers(pieces))
        return total.to(x.dtype)

    def exchange(self, x: Tensor, label: str, waits: Waits = None) -> Tensor:
        self._agree("exchange", label, x, x.shape)
        out = x.new_empty(x.shape)
        if out.numel():
            buffers = _bytes(out), _bytes(self._reorder(x, self.position))
            self._call(dist.all_to_all_single, *buffers, waits=waits if self.in_order else None)
        return self._reorder(out, self.group_rank)

    def permute(self, x: Tensor, label: str, sources: Sequence[int]) -> Tensor:
        """Rank ``i`` gets the value of rank ``sources[i]``, or zeros if that is -1."""
        self._agree(f"permutation {hash(tuple(sources)) & 0xFFFFFF:06x}", label, x, x.shape)
        sent = [x.nbytes * (sources[i] == self.index) for i in self.position]
        received = [x.nbytes * (sources[self.index] == i) for i in self.position]
        out = x.new_empty(x.shape) if any(received) else x.new_zeros(x.shape)
        if out.numel():
            # Unlike send and recv, this works on every backend and cannot deadlock.
            buffers = _bytes(out)[: sum(received)], _bytes(x)[: sum(sent)]
            self._call(dist.all_to_all_single, *buffers, received, sent)
        return out

    def ragged(
        self, rows: Tensor, label: str, table: Tensor, capacity: int | None, waits: Waits = None
    ) -> Tensor:
        """Exchange ``rows [*B, R, ...]`` by the counts ``[*B, n, n]``, from rank to rank.

        The result is ``[*B, capacity, ...]``. Without a capacity there is room for the most rows
        that a member of the batch receives.
        """
        batch, (height, *row) = table.shape[:-2], rows.shape[table.ndim - 2 :]
        self._agree("ragged exchange", label, rows, (*batch, "rows", *row))
        if not batch and self.in_order:  # The rows already lie as they travel.
            counts = table.tolist()
            sizes = [sender[self.index] for sender in counts], counts[self.index]
            arriving, leaving = map(sum, sizes)
            result = rows.new_empty(arriving if capacity is None else capacity, *row)
            self._exchange_rows(result[:arriving], rows[:leaving], *sizes, waits)
            if len(result) > arriving:
                result[arriving:].zero_()
            return result
        table = table.cpu().reshape(-1, self.size, self.size)
        sent, received = table[:, self.index], table[:, :, self.index]
        if capacity is None:
            capacity = max(received.sum(1).tolist(), default=0)
        result = rows.new_empty(*batch, capacity, *row)
        out = result.view(len(sent) * capacity, *row)
        rows = rows.reshape(len(sent) * height, *row)
        packed = rows[self._wire_order(sent, height).to(rows.device)]
        arrived = rows.new_empty(int(received.sum()), *row)
        self._exchange_rows(arrived, packed, received.sum(0).tolist(), sent.sum(0).tolist(), None)
        out.zero_()[self._wire_order(received, capacity).to(rows.device)] = arrived
        return result

    def numbers(self, mine: int) -> list[int]:
        """Every rank's integer."""
        return [*map(int, self._tell("number", b"%d" % mine))]

    def texts(self, mine: str) -> list[str]:
        """Every rank's text."""
        return [text.decode() for text in self._tell("text", mine.encode())]

    def expect_equal(self, x: Tensor, label: str) -> None:
        """For an argument of ``shard_map``."""
        if values := self.disagreement(x, label):
            raise ValueError(
                f"shard_map: {label} must be the same on all ranks of mesh axis {self.name}, but "
                f"one has {values[0]} where another has {values[1]}. Use one seed for all, or pass "
                "each rank's own part with local=True and a spec that names the axis."
            )

    def disagreement(self, x: Tensor, label: str, *, exact: bool = False) -> tuple[Any, Any] | None:
        """Two ranks' values for an entry of ``x``, if any differ by more than rounding."""
        if self.size == 1 or not can_read(x):
            return None
        self._agree("comparison", label, x, x.shape)
        if len(set(self.numbers(int(_checksum(x))))) == 1:
            return None
        # Kernels that use atomics round differently from rank to rank, and that is no mistake.
        flat = _bytes(x) if x.dtype in OPAQUE else _numbers(x)
        on_hosts = partial(self._explained, group=self.hosts.group)  # NCCL cannot send from there.
        values = self._gather(flat, on_hosts if x.is_cpu else self._call)
        if values.is_floating_point():
            values = values.float() if values.itemsize == 1 else values
            slack = (
                (0 if exact else 16)
                * torch.finfo(values.dtype).eps
                * values.nan_to_num(0, 0, 0).abs().max()
            )
            differs = ~values.isclose(values[0], rtol=0, atol=slack.item(), equal_nan=True)
        else:
            differs = values != values[0]
        if not differs.any():
            return None
        rank, entry = divmod(int(differs.flatten().byte().argmax()), values.shape[1])
        return values[0, entry].item(), values[rank, entry].item()

    def _gather(self, x: Tensor, call: Callable[..., Any]) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        if out.numel():
            call(all_gather_single, _bytes(out), _bytes(x))
        return self._reorder(out, self.group_rank)

    def _exchange_rows(
        self, out: Tensor, rows: Tensor, received: list[int], sent: list[int], waits: Waits
    ) -> None:
        width = math.prod(rows.shape[1:]) * rows.itemsize
        splits = [[counts[i] * width for i in self.position] for counts in (received, sent)]
        if width:
            self._call(dist.all_to_all_single, _bytes(out), _bytes(rows), *splits, waits=waits)

    def _wire_order(self, counts: Tensor, height: int) -> Tensor:
        """The rows in use of a ``[B * height]`` buffer, by peer and then by member of the batch."""
        starts = (
            counts.cumsum(1) - counts + height * torch.arange(len(counts), device="cpu")[:, None]
        )
        starts, lengths = (table.T[self.position].flatten() for table in (starts, counts))
        shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return shifts + torch.arange(len(shifts), device="cpu")

    def _reorder(self, x: Tensor, order: list[int]) -> Tensor:
        # Indexing with a list would copy it to the device, which waits for the device.
        return x if self.in_order else torch.stack([x[i] for i in order])

    def _agree(self, action: str, label: str, x: Tensor, shape: Sequence[int | str]) -> None:
        self._explained(self.agreement.expect, _described(action, label, x, shape))

    def _carried(self, action: str, label: str, x: Tensor) -> Tensor | None:
        """``_agree``; and every rank's ``x`` if that is so small that the message had room."""
        if not x.is_cpu or not 0 < x.nbytes * self.size <= CARRIED_BYTES:
            self._agree(action, label, x, x.shape)
            return None
        rows = self._tell(_described(action, label, x, x.shape), _bytes(x).numpy().tobytes())
        joined = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8)
        return joined.view(x.dtype).view(self.size, *x.shape).clone()

    def _tell(self, what: str, mine: bytes) -> list[bytes]:
        return self._explained(self.agreement.tell, what, mine)

    def _expect_replicated(self, x: Tensor, label: str) -> None:
        if self.check and (values := self.disagreement(x, label)):
            raise ValueError(
                f"{label} (in backward, its gradient) must be replicated along mesh axis "
                f"{self.name}, but one rank has {values[0]} where another has {values[1]}. "
                "It may come from a closure that depends on the rank."
            )

    def _call(self, collective: Callable[..., Any], *args: Any, waits: Waits = None) -> None:
        # NCCL keeps track only of a call that it takes for asynchronous, so only that can block.
        tracked = self.blocking or waits is not None
        work = self._explained(collective, *args, group=self.group, async_op=tracked)
        if waits is not None:
            waits.append(partial(self._explained, work.wait))
        elif tracked:
            self._explained(work.wait)

    def _explained(self, f: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return f(*args, **options)
        except RuntimeError as error:
            error.add_note(
                f"This was a collective over mesh axis {self.name}. It fails if one of the "
                f"{self.size} ranks has died, or does not make the call within {self.timeout:g} s."
            )
            raise


def can_read(x: Tensor) -> bool:
    """Whether the host may look at ``x``, which it may not while a CUDA graph is being captured."""
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def computable(dtype: torch.dtype) -> torch.dtype:
    """``dtype``, or one that holds its values if gloo, NCCL or torch cannot compute in it."""
    return _STAND_INS.get(dtype, dtype)


def _described(action: str, label: str, x: Tensor, shape: Sequence[int | str]) -> str:
    where = "" if x.is_cpu else f" on {x.device.type}"
    return f"{action} of {x.dtype} [{', '.join(map(str, shape))}] for {label}{where}"


def _flat(x: Tensor) -> Tensor:
    # A contiguous tensor of one entry, or none, may have any stride, which view(dtype) refuses.
    return x.contiguous().as_strided((x.numel(),), (1,))


def _bytes(x: Tensor) -> Tensor:
    """Backends know only some dtypes, so whatever is merely moved travels as bytes."""
    return _flat(x).view(torch.uint8)


def _numbers(x: Tensor) -> Tensor:
    return _flat(torch.view_as_real(x) if x.is_complex() else x)


def _checksum(x: Tensor) -> Tensor:
    """Fletcher's sum of running sums, which also notices entries that have changed places."""
    words = _bytes(x).view({1: torch.uint8, 2: torch.int16}.get(x.itemsize, torch.int32))
    parts = [part.cumsum(0).sum() for part in words.split(_CHECKSUM_WORDS)]
    return torch.stack(parts).cumsum(0).sum()
