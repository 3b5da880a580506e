"""The twins of ``reference.sketch``, with weights of their own."""

from torch import Tensor

from puremoe.kernels.precision import wide
from puremoe.kernels.reference.sketch import length
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import program

_COLUMNS = 256  # As in ``sketch.cu``, which also says what follows the sums.


def sketch(x: Tensor) -> Tensor:
    return _sketch(x.contiguous())


def compare(x: Tensor, before: Tensor, tolerance: float) -> None:
    """The kernel asserts by itself, which saves a launch."""
    _compare(x.contiguous(), before, tolerance=tolerance)


@program
def _sketch(p: Program, x: Buffer) -> Buffer:
    sums = p.empty((_blocks(x) * (_COLUMNS + 2) + 1,), wide(x.dtype))
    _launch(p, "sketch", x, sums)
    return sums


@program
def _compare(p: Program, x: Buffer, before: Buffer, tolerance: float) -> list[Buffer]:
    _launch(p, "compare_with_sketch", x, before, float(tolerance))
    return []


def _blocks(x: Buffer) -> int:
    return cdiv(length(x.size), _COLUMNS)


def _launch(p: Program, name: str, x: Buffer, *args: Buffer | float) -> None:
    kernel = Kernel("sketch.cu", name, (f"VALUE={C_TYPES[x.dtype]}",))
    p.cuda(kernel, _blocks(x), _COLUMNS, x, x.size, *args)
