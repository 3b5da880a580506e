"""Dispatch, combine and the routing weights' gradient; the twins of ``reference.permute``."""

import math
import struct

from torch import Tensor

from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv, launch
from puremoe.kernels.precision import wide

_THREADS = 256


def gather(x: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    rows = x.new_empty((*sources.shape, x.shape[-1]))
    _run("gather", x, scale, rows, targets, sources)
    return rows


def combine(rows: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    y = rows.new_empty((*targets.shape[:-1], rows.shape[-1]))
    _run("combine", rows, scale, y, targets, sources)
    return y


def row_dot(x: Tensor, rows: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
    dots = x.new_empty(targets.shape, dtype=wide(x.dtype))
    _run("row_dot", x, rows, dots, targets, sources)
    return dots


def fill_spare(rows: Tensor, offsets: Tensor) -> None:
    """Write the rows that no group owns. Both tensors are contiguous."""
    kernel, pack = _variant("fill_spare", rows)
    *batch, length, width = rows.shape
    args = offsets, rows, math.prod(batch), offsets.shape[-1] - 1, length, width // pack
    launch(kernel, rows.device, cdiv(32 * math.prod(batch) * length, _THREADS), _THREADS, *args)


def _run(
    name: str, a: Tensor, b: Tensor | None, out: Tensor, targets: Tensor, sources: Tensor
) -> None:
    if out.numel() == 0:
        return
    a, targets, sources = a.contiguous(), targets.contiguous(), sources.contiguous()
    b = None if b is None else b.contiguous()
    kernel, pack = _variant(name, a, b if name == "row_dot" else None)
    *batch, tokens, choices = targets.shape
    sizes = math.prod(batch), tokens, choices, sources.shape[-1], a.shape[-1] // pack
    layout = struct.pack("7q", targets.data_ptr(), sources.data_ptr(), *sizes)
    if name == "combine":
        threads = out.numel() // pack
    else:
        threads = 32 * (sources if name == "gather" else targets).numel()
    launch(kernel, a.device, cdiv(threads, _THREADS), _THREADS, layout, a, b, out)


def _variant(name: str, a: Tensor, b: Tensor | None = None) -> tuple[Kernel, int]:
    """The kernel that moves 16 bytes at a time if all rows are aligned to that, else one value."""
    starts = a.data_ptr() | (0 if b is None else b.data_ptr()) | a.shape[-1] * a.itemsize
    pack = 1 if starts % 16 else 16 // a.itemsize
    return Kernel("permute.cu", name, (f"VALUE={C_TYPES[a.dtype]}", f"PACK={pack}")), pack
