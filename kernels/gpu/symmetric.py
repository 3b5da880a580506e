"""The products of ``newton_schulz`` on ``csrc/symmetric.cu``, for Hopper."""

import torch

from puremoe.kernels.runtime.launch import Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Map, Program

_KERNEL = Kernel("symmetric.cu", "symmetric_product")
_TILE, _THREADS, _SHARED_BYTES = 256, 384, 225 << 10
_PLAIN, _TRANSPOSED, _TRIANGLE = range(3)

_Operand = tuple[Buffer, int]  # With its layout.


def fits(p: Program, x: Buffer) -> bool:
    """Whether this is a Hopper, and it can move these matrices in packs of eight values."""
    return p.card.capability == (9, 0) and x.shape[-2] % 8 == x.shape[-1] % 8 == 0


class Triangles:
    """For stacks ``x`` of this ``shape`` in float16, stored ``scale`` times too large.

    The last result is in bfloat16, and true to size.
    """

    def __init__(self, program: Program, shape: tuple[int, ...], scale: float) -> None:
        self.program, self.scale = program, scale
        self.count, *sides = shape
        self.is_tall, self.short, self.long = sides[0] > sides[1], min(sides), max(sides)

    def gram(self, x: Buffer) -> Buffer:
        operand = x, _TRANSPOSED if self.is_tall else _PLAIN
        out = self.program.empty((self.count, self.short, self.short), x.dtype)
        return self._product(operand, operand, (out, _TRIANGLE), self.long, self.scale**-2)

    def commuting(
        self, a: Buffer, b: Buffer, beta: float, alpha: float = 1.0, diagonal: float = 0.0
    ) -> Buffer:
        left, right, out = ((x, _TRIANGLE) for x in (a, b, self.program.empty(a.shape, a.dtype)))
        return self._product(left, right, out, self.short, alpha, beta, diagonal)

    def apply(self, factor: Buffer, x: Buffer, is_last: bool) -> Buffer:
        square = factor, _TRIANGLE
        left, right = ((x, _PLAIN), square) if self.is_tall else (square, (x, _TRANSPOSED))
        dtype, alpha = (torch.bfloat16, 1 / self.scale) if is_last else (x.dtype, 1.0)
        out = self.program.empty(x.shape, dtype)
        return self._product(left, right, (out, _PLAIN), self.short, alpha)

    def _product(
        self,
        left: _Operand,
        right: _Operand,
        out: _Operand,
        depth: int,
        alpha: float,
        beta: float = 0.0,
        diagonal: float = 0.0,
    ) -> Buffer:
        operands = left, right, out
        layouts = [layout for _, layout in operands]
        tiles = [cdiv(size, _TILE) for size in (*out[0].shape[1:], depth)]
        pairs = min(self.count * tiles[0] * tiles[1], self.program.card.multiprocessors // 2)
        factors = map(float, (alpha, beta, diagonal))
        self.program.cuda(
            *(_KERNEL, 2 * pairs, _THREADS),
            *(Map(x, (1, *x.shape), (x.size, *x.strides)) for x, _ in operands),
            (self.count, *tiles, *layouts, out[0].dtype == torch.bfloat16, *factors),
            shared_bytes=_SHARED_BYTES,
        )
        return out[0]
