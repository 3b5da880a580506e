"""The twins of ``reference.sketch``, with weights of their own."""

import struct

import torch
from torch import Tensor

from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.gpu.program import Buffer, Program
from puremoe.kernels.gpu.runner import program
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.sketch import length

_THREADS = 128  # As in ``sketch.cu``.


def sketch(x: Tensor) -> Tensor:
    return _sketch(x.contiguous())


def is_near(x: Tensor, before: Tensor, tolerance: float) -> Tensor:
    return _is_near(x.contiguous(), before, tolerance=tolerance)


@program
def _sketch(p: Program, x: Buffer) -> Buffer:
    sums = p.empty((length(x.size),), wide(x.dtype))
    p.cuda(_kernel("sketch", x), cdiv(sums.size, _THREADS), _THREADS, x, x.size, sums, sums.size)
    return sums


@program
def _is_near(p: Program, x: Buffer, before: Buffer, tolerance: float) -> Buffer:
    blocks = cdiv(before.size, _THREADS)
    squares, answer = p.empty((blocks, 2), torch.float64), p.empty((), torch.bool)
    p.cuda(_kernel("sketch_distance", x), blocks, _THREADS, x, x.size, before, before.size, squares)
    (bits,) = struct.unpack("q", struct.pack("d", tolerance))  # A program's words are integers.
    p.cuda(_kernel("sketch_verdict", x), 1, _THREADS, squares, blocks, bits, answer)
    return answer


def _kernel(name: str, x: Buffer) -> Kernel:
    return Kernel("sketch.cu", name, (f"VALUE={C_TYPES[x.dtype]}",))
