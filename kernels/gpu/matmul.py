"""Grouped matrix products; the twins of ``reference.matmul``."""

from torch import Tensor

from puremoe.kernels.gpu import hopper, operands, permute
from puremoe.kernels.gpu.products import Groups, Term, Weight
from puremoe.kernels.reference.matmul import no_squares
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program


def grouped_matmul(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    if rows.numel() == 0 or weight.numel() == 0:
        return rows.new_zeros((*rows.shape[:-1], weight.shape[-2]))
    weight, sharers = operands.stack(weight, offsets.shape[:-1])
    args = rows.contiguous(), weight, offsets.contiguous()
    return _matmul(*args, sharers=sharers, precision=operands.precision(rows))


def grouped_outer(a: Tensor, b: Tensor, offsets: Tensor, keep: int) -> Tensor:
    if a.numel() == 0 or b.numel() == 0 or offsets.shape[-1] == 1:
        return a.new_zeros((*a.shape[:keep], offsets.shape[-1] - 1, a.shape[-1], b.shape[-1]))
    args = a.contiguous(), b.contiguous(), offsets.contiguous()
    return _outer(*args, keep=keep, precision=operands.precision(a))


def grouped_squares(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if a.numel() == 0 or b.numel() == 0 or offsets.shape[-1] == 1:
        return no_squares(offsets)
    return _squares(*contiguous(a, b, offsets), precision=operands.precision(a))


@program
def _matmul(
    p: Program, rows: Buffer, weight: Buffer, offsets: Buffer, sharers: int, precision: str
) -> Buffer:
    kind = hopper.HopperGroups if hopper.fits(p, [rows], [weight]) else Groups
    groups = kind(p, offsets, rows.shape[-2], rows.dtype, precision)
    out = groups.matmul([Term(rows, Weight.of(weight, sharers))])
    permute.emit_fill_spare(p, out, offsets)
    return out


@program
def _outer(p: Program, a: Buffer, b: Buffer, offsets: Buffer, keep: int, precision: str) -> Buffer:
    kind = hopper.HopperGroups if hopper.fits(p, [a, b]) else Groups
    return kind(p, offsets, a.shape[-2], a.dtype, precision).outer([(a, b)], keep)


@program
def _squares(p: Program, a: Buffer, b: Buffer, offsets: Buffer, precision: str) -> Buffer:
    return Groups(p, offsets, a.shape[-2], a.dtype, precision).squares(a, b)
