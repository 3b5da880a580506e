"""The step for GPU parameters whose state lives in pinned host memory.

Leaves travel in buckets. While the CPU updates one bucket, the next comes down on one stream and
the last goes back up on another, so the step takes about as long as the slowest of the three.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.multi_tensor import HOST, Table, tabulate
from puremoe.kernels.reference.adam import Given, Options, Scalars, as_tensors

BUCKET_SIZE = 2**23  # Elements: long enough to hide a bucket's Python behind its copies.


def empty_like(column: list[Tensor], beside: torch.device) -> list[Tensor]:
    """Contiguous room for ``column``, pinned if it is the host's part of a step on a GPU."""
    pin = bool(column) and column[0].device != beside
    layout = torch.contiguous_format
    return [torch.empty_like(x, memory_format=layout, pin_memory=pin) for x in column]


def update(table: Table, given: Given, options: Options) -> None:
    (grads, params, *state), (new_params, *new_state) = table.inputs, table.outputs
    device, kernels = params[0].device, backend.load("adam", HOST)
    scalars = Scalars._make(x if x is None else x.cpu() for x in as_tensors(given))
    main, (down, up) = torch.cuda.current_stream(device), _streams(device)

    def fetch(bucket: slice) -> tuple[list[list[Tensor]], torch.cuda.Event]:
        # The pinned allocator reuses a buffer only once the copies that touch it have finished.
        with torch.cuda.stream(down):
            staged = [[_download(x) for x in column[bucket]] for column in (grads, params)]
        return staged, down.record_event()

    buckets = list(_buckets(params))
    down.wait_stream(main)
    try:
        coming = fetch(buckets[0])
        for i, bucket in enumerate(buckets, 1):
            staged, arrived = coming
            if i < len(buckets):
                coming = fetch(buckets[i])
            arrived.synchronize()
            part = tabulate(
                [*staged, *(column[bucket] for column in state)],
                [staged[1], *(column[bucket] for column in new_state)],
                batched=bool(table.batch),
            )
            part.rows["setting"] = table.rows["setting"][bucket]
            kernels.update(part, scalars, options)
            with torch.cuda.stream(up):
                for x, result in zip(new_params[bucket], staged[1], strict=True):
                    x.copy_(result, non_blocking=True)
    finally:
        main.wait_stream(down)
        main.wait_stream(up)


def _download(x: Tensor) -> Tensor:
    staged = torch.empty(x.shape, dtype=x.dtype, device=HOST, pin_memory=True)
    return staged.copy_(x, non_blocking=True)


def _buckets(params: list[Tensor]) -> Iterator[slice]:
    start = size = 0
    for stop, x in enumerate(params, 1):
        size += x.numel()
        if size >= BUCKET_SIZE or stop == len(params):
            yield slice(start, stop)
            start, size = stop, 0


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(device), torch.cuda.Stream(device)
