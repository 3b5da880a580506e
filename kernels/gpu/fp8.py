"""The twins of ``reference.fp8``, on Hopper's fp8 tensor cores.

A pair of codes stands where a 16-bit value does, so the Hopper kernel moves them as it is. Its
fp8 instruction wants both operands contiguous along the sum, hence the transposed copies.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import spent
from puremoe.kernels.gpu import experts, hopper, passes
from puremoe.kernels.gpu.passes import Operands, Options, Wanted
from puremoe.kernels.gpu.products import (
    Dispatched,
    Pair,
    Rows,
    Term,
    Weight,
    as_stored,
)
from puremoe.kernels.gpu.tiles import fp8 as tiles
from puremoe.kernels.reference.experts import Experts
from puremoe.kernels.reference.fp8 import Backward
from puremoe.kernels.runtime import runner
from puremoe.kernels.runtime.launch import Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Map, Program
from puremoe.kernels.runtime.runner import program

_CHUNK = 128  # As in ``chunks.cu``.
_TILE = 128  # Of a weight that is transposed.


def fits(a: Experts) -> bool:
    return (
        runner.card(a.x.device).capability == (9, 0)
        and a.x.dtype.itemsize == 2
        and a.sources.numel() > 0
        and all(size % 16 == 0 for size in a.down.shape[-2:])
        and hopper.can_number(a.offsets.numel(), a.up.shape[-2:])
    )


def forward(a: Experts) -> Sequence[Tensor]:
    tensors, options = _ready(a)
    y, pre, *scales = _forward(*tensors, options=options, save=a.save)
    batch, each = a.x.shape[:-2], []
    for by_row, sharers in zip(scales, (options.up_sharers, options.down_sharers), strict=True):
        largest = by_row.amax(-1)[None, :, None]
        turns = math.prod(batch) // sharers // largest.shape[1]
        each.append(largest.repeat(turns, 1, sharers, 1).view(*batch, -1))
    return y, pre, *each


def backward(b: Backward) -> list[Tensor]:
    tensors, options = _ready(b.of)
    wanted = Wanted._make((*b.needs, b.keep, spent.claim(b.pre), *[False] * 4))
    given = map(_dense, (b.d_y, b.pre, b.up_scales, b.down_scales))
    return _backward(*given, *tensors, options=options, wanted=wanted)


def _dense(x: Tensor | None) -> Tensor | None:
    """Contiguous, and on 16 bytes."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _ready(a: Experts) -> tuple[list[Tensor | None], Options]:
    tensors, options = experts.ready(a, transposed=False)
    return [*map(_dense, tensors)], options


@program
def _forward(p: Program, *given: Any, options: Options, save: bool) -> list[Buffer]:
    a = Operands(*given)
    groups = _Fp8Groups(p, a, {})
    y, pre, _ = passes.forward(p, a, options, save, groups)
    return [
        y,
        pre,
        *(
            groups.by_row(w).scales.view(math.prod(w.shape[:-3]), *w.shape[-3:-1])
            for w in (a.up, a.down)
        ),
    ]


@program
def _backward(
    p: Program, dy: Buffer, pre: Buffer, *given: Any, options: Options, wanted: Wanted
) -> list[Buffer]:
    a = Operands(*given[2:])
    groups = _Fp8Groups(p, a, {a.up.slot: given[0], a.down.slot: given[1]})
    return passes.backward(p, a, options, dy, pre, wanted, groups=groups)


class _Rounded(NamedTuple):
    codes: Any
    scales: Buffer


class _Fp8Groups(hopper.HopperGroups):
    """Its products round their operands first, each of which once.

    ``weight_scales`` has, by a weight's slot, its scale for each group; going forward, nothing.
    """

    def __init__(self, p: Program, a: Operands, weight_scales: dict[int, Buffer]) -> None:
        weights = a.weights if weight_scales else None
        super().__init__(p, a.offsets, a.sources.shape[-1], a.x.dtype, "ieee", a.plan, weights)
        self.weight_scales, self.is_thin = weight_scales, False
        self.rounded: dict[int, _Rounded] = {}

    def copies_rows(self, width: int, outer: bool) -> bool:
        return False

    def by_row(self, x: Buffer) -> _Rounded:
        if x.slot not in self.rounded:
            p, (*rows, width) = self.program, x.shape
            made = _Rounded(p.empty((*rows, width // 2), x.dtype), p.empty(rows, torch.float32))
            n = min(1 << (width - 1).bit_length(), 16384)
            count, m = math.prod(rows), max(1, 4096 // n)
            p.triton(
                tiles.by_row,
                cdiv(count, m),
                x,
                count,
                width,
                *made,
                M=m,
                N=n,
                num_warps=m * n // 1024,
            )
            self.rounded[x.slot] = made
        return self.rounded[x.slot]

    def outer(self, pairs: Sequence[Pair], keep: int) -> Buffer:
        (pair,), p, summed = pairs, self.program, math.prod(self.batch[keep:])
        sides, shape = [*map(self._rows, pair)], [side.shape[-1] for side in pair]
        out = p.empty((*self.batch[:keep], self.experts, *shape), self.dtype)
        matrices, scales = math.prod(out.shape[:-2]), (sides[0].scales, sides[1].scales)
        factors = (*(p.empty(x.shape, x.dtype) for x in scales),)
        largest = (*(p.empty((matrices,), x.dtype) for x in scales),)
        groups = self.offsets, self.experts, summed, self.rows
        p.triton(tiles.level, matrices, scales, *groups, factors, largest, M=1024)
        left, right = (self._transposed(x.codes, y) for x, y in zip(sides, factors, strict=True))
        problem = self._problem(pair[0], shape[1], summed, self.batches // summed)
        epilogue = self._scaled(hopper.Epilogue("Store", (out,)), *largest)
        most = matrices * math.prod(cdiv(size, hopper.TILE) for size in shape)
        self._product([(left, right)], problem, most, epilogue, outer=True, flipped=False)
        return out

    def _in_tiles(self, terms: Sequence[Term], width: int, epilogue: hopper.Epilogue) -> None:
        ((x, weight),) = terms
        rows = self._rows(x)
        if self.weight_scales:
            codes, scales = self._transposed_weight(weight.transposed())
        else:
            codes, scales = self.by_row(weight.stacked)
        term = Term(rows.codes, Weight(codes, weight.sharers))
        super()._in_tiles([term], width, self._scaled(epilogue, rows.scales, scales))

    def _scaled(self, epilogue: hopper.Epilogue, *scales: Buffer) -> hopper.Epilogue:
        defines = *epilogue.defines, "FP8=1", f"BY_COLUMN={int(not self.weight_scales)}"
        return epilogue._replace(defines=defines, scales=scales)

    def _rows(self, x: Rows) -> _Rounded:
        """With a scale for each row, even if they are gathered."""
        if isinstance(x, Buffer):
            return self.by_row(x)
        codes, scales = self.by_row(x.tokens)
        gathered = self.program.empty(x.sources.shape, scales.dtype)
        args = scales, self.lookups.token_of_row, gathered.size, gathered
        self.program.triton(tiles.take, cdiv(gathered.size, 512), *args, M=512)
        return _Rounded(x._replace(tokens=codes), gathered)

    def _transposed(self, codes: Rows, factors: Buffer) -> Map:
        groups, width = self.batches * self.experts, 2 * codes.shape[-1]
        count = self.batches * self.rows // _CHUNK + groups
        chunks = self.program.empty((1, count, width, _CHUNK // 2), self.dtype)
        ways, is_gathered = cdiv(count, 2 * groups), isinstance(codes, Dispatched)
        self.program.cuda(
            Kernel("chunks.cu", "transpose_rows"),
            *(groups * ways * cdiv(width, 256), 128),
            (
                self.offsets,
                self.lookups.token_of_row if is_gathered else None,
                self.experts,
                self.rows,
            ),
            *(as_stored(codes)[0], factors, chunks, width // 16, ways),
        )
        return Map(chunks, chunks.shape, chunks.strides)

    def _transposed_weight(self, weight: Weight) -> _Rounded:
        *stack, height, width = weight.stacked.shape
        codes = self.program.empty((*stack, width, height // 2), self.dtype)
        scales = self.weight_scales[weight.stacked.slot]
        self.program.triton(
            tiles.transpose_weights,
            math.prod(stack) * cdiv(height, _TILE) * cdiv(width, _TILE),
            *(weight.stacked, scales, self.experts, weight.sharers, height, width, codes),
            M=_TILE,
            N=_TILE,
            num_warps=8,
        )
        return _Rounded(codes, scales)
