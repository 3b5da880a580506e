"""Dispatch, combine and the routing weights' gradient; the twins of ``reference.permute``."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import wide
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import Build, contiguous, program

_THREADS = 256
_SUM_LANES, _SUM_WAYS = 8, 64  # As in ``permute.cuh``.


def emit_gather(p: Program, x: Buffer, scale: Buffer | None, *plan: Buffer) -> Buffer:
    sources = plan[1]
    rows, pack = p.empty((*sources.shape, x.shape[-1]), x.dtype), pack_of(x)
    _launch(p, "gather", x, pack, 32 * sources.size, _plan(x, pack, *plan), x, scale, rows)
    return rows


def emit_combine(
    p: Program,
    rows: Buffer,
    scale: Buffer | None,
    targets: Buffer,
    sources: Buffer,
    shares: tuple[Buffer, Buffer] | None = None,
) -> Buffer:
    """``shares`` are terms ``[n, R]``, and what receives each assignment's sum of them."""
    y, pack = p.empty((*targets.shape[:-1], rows.shape[-1]), rows.dtype), pack_of(rows)
    threads = 32 * math.prod(y.shape[:-1]) * max(1, cdiv(y.shape[-1] // pack, 32))
    terms = (shares[0], shares[0].shape[0], shares[1]) if shares else (None, 0, None)
    _launch(
        p,
        "combine",
        rows,
        pack,
        threads,
        _plan(rows, pack, targets, sources),
        rows,
        scale,
        y,
        terms,
    )
    return y


def emit_row_dot(p: Program, x: Buffer, rows: Buffer, *plan: Buffer) -> Buffer:
    dots, pack = p.empty(plan[0].shape, wide(x.dtype)), min(pack_of(x), pack_of(rows))
    _launch(p, "row_dot", x, pack, 32 * dots.size, _plan(x, pack, *plan), x, rows, dots)
    return dots


def emit_expert_sums(
    p: Program, x: Buffer, scale: Buffer | None, plan: Sequence[Buffer], keep: int
) -> Buffer:
    """Each expert's sum of ``gather(x, scale)``, or with no scale of the rows ``x`` themselves.

    It runs over all but ``keep`` batch axes too.
    """
    experts, pack = plan[2].shape[-1] - 1, pack_of(x)
    sums = p.empty((*x.shape[:keep], experts, x.shape[-1]), x.dtype)
    blocks = math.prod(sums.shape[:-1]) * cdiv(x.shape[-1] // pack, _SUM_LANES)
    args = _plan(x, pack, *plan[:2]), plan[2], experts, math.prod(x.shape[keep:-2]), x, scale, sums
    p.cuda(kernel("expert_sums", x.dtype, pack), blocks, _SUM_LANES * _SUM_WAYS, *args)
    return sums


def emit_add_bias_dots(
    p: Program, x: Buffer, bias: Buffer, plan: Sequence[Buffer], dots: Buffer
) -> None:
    """``dots[t, k] += x[t] @ bias[expert of t, k]``."""
    pack = min(pack_of(x), pack_of(bias))
    args = _plan(x, pack, *plan[:2]), plan[2], bias.shape[-2], x, bias, dots
    _launch(p, "add_bias_dots", x, pack, 32 * dots.size, *args)


def emit_fill_spare(p: Program, rows: Buffer, offsets: Buffer) -> None:
    """Write the rows that no group owns."""
    *batch, length, width = rows.shape
    batches, pack = math.prod(batch), pack_of(rows)
    args = offsets, rows, batches, offsets.shape[-1] - 1, length, width // pack
    _launch(p, "fill_spare", rows, pack, 32 * batches * length, *args)


def _alone(step: Build) -> Callable[..., Tensor]:
    run = program(step)
    return lambda *tensors: run(*contiguous(*tensors))


gather, combine, row_dot = _alone(emit_gather), _alone(emit_combine), _alone(emit_row_dot)


def pack_of(x: Buffer) -> int:
    """Values in one access: 16 bytes of them if every row is aligned to that, else one."""
    size = x.dtype.itemsize
    return 16 // size if x.aligned and x.shape[-1] * size % 16 == 0 else 1


def _plan(x: Buffer, pack: int, targets: Buffer, sources: Buffer) -> tuple[Any, ...]:
    *batch, tokens, choices = targets.shape
    return (
        targets,
        sources,
        math.prod(batch),
        tokens,
        choices,
        sources.shape[-1],
        x.shape[-1] // pack,
    )


def kernel(name: str, dtype: torch.dtype, pack: int) -> Kernel:
    return Kernel("support.cu", name, (f"VALUE={C_TYPES[dtype]}", f"PACK={pack}"))


def _launch(p: Program, name: str, x: Buffer, pack: int, threads: int, *args: object) -> None:
    p.cuda(kernel(name, x.dtype, pack), cdiv(threads, _THREADS), _THREADS, *args)
