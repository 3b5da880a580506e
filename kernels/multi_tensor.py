"""Describe many leaves in one table, so that one call of a kernel serves them all."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")

# ``Leaf`` in gpu/csrc/adam.cuh, which says what the fields mean.
ROW = np.dtype(
    [(name, np.int64) for name in ("end", "size", "setting", "shared")]
    + [("inputs", np.int64, 5), ("outputs", np.int64, 4)]
)
_END = struct.Struct("q")

# Gradients, parameters, two moments and residuals; outputs have no gradients. A column holds
# tensors of one dtype on one device: one for each leaf, or none at all.
Columns = Sequence[list[Tensor]]


class Table(NamedTuple):
    """The operands of one kernel call, as tensors and as addresses."""

    inputs: Columns
    outputs: Columns
    data: bytearray  # A ``ROW`` for each leaf. An array would cost a cold step 0.1 ms.
    batch: tuple[int, ...] = ()  # ``(B,)`` if every tensor's first axis runs over a batch.
    copies: Sequence[Tensor] = ()  # What ``rows`` points at in place of strided inputs.

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.data, ROW)


def extent(data: bytearray, chunk: int) -> tuple[int, int]:
    """A table's leaves, and the pieces of ``chunk`` elements that ``locate`` numbers in them."""
    leaves, (elements,) = len(data) // ROW.itemsize, _END.unpack_from(data, -ROW.itemsize)
    return leaves, elements // chunk + leaves


def pack(rows: np.ndarray) -> bytearray:
    """A table's data, from rows that lack only their ends."""
    rows["end"] = rows["size"].cumsum()
    return bytearray(rows.data)


def tabulate(inputs: Columns, outputs: Columns = (), *, batched: bool = False) -> Table:
    """The table of ``inputs`` in any layout, and of contiguous ``outputs``."""
    grads = inputs[0]
    rows, copies = np.zeros(len(grads), ROW), []
    rows["size"] = [g.shape[1:].numel() if batched else g.numel() for g in grads]
    for i, column in enumerate(inputs):
        if column and batched:
            shared = [len(x) > 1 and x.stride(0) == 0 for x in column]
            rows["shared"] |= np.array(shared) << i
            column = [x[0] if once else x for x, once in zip(column, shared, strict=True)]
        if column:
            copies += (column := list(map(dense, column)))
            rows["inputs"][:, i] = list(map(Tensor.data_ptr, column))
    for i, column in enumerate(outputs):
        if column:
            rows["outputs"][:, i] = list(map(Tensor.data_ptr, column))
    return Table(inputs, outputs, pack(rows), (len(grads[0]),) if batched else (), copies)


def dtypes(inputs: Columns) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """Those of the gradients, the parameters and the state, which is float32 if there is none."""
    grads, params, mu, _, residual = inputs
    state = mu or residual
    return grads[0].dtype, params[0].dtype, state[0].dtype if state else torch.float32


def dense(x: Tensor) -> Tensor:
    """``x``, or a copy if its memory is not simply its values in order."""
    # Autograd's symbolic zeros have no address, and a lazy negation has the wrong sign.
    if x.is_contiguous() and (x.data_ptr() or not x.numel()) and not x.is_neg():
        return x
    return x.clone(memory_format=torch.contiguous_format)
