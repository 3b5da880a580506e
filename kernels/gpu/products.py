"""The steps of a program that multiply groups of rows, on the Triton kernels."""

import math
from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import GATED
from puremoe.kernels.gpu import tiling
from puremoe.kernels.gpu.tiles import gram, outer, rowwise, schedule
from puremoe.kernels.runtime.launch import cdiv
from puremoe.kernels.runtime.program import Buffer, Program


class Weight(NamedTuple):
    """``stacked [stacks, E, out, in]``: batch ``b`` uses ``stacked[b // sharers % stacks]``."""

    stacked: Buffer
    sharers: int

    @classmethod
    def of(cls, given: Buffer, sharers: int) -> "Weight":
        """From what ``operands.stack`` gave."""
        if len(given.shape) == 3:
            shape, strides = (1, *given.shape), (given.strides[0], *given.strides)
            given = given._replace(shape=shape, strides=strides)
        return cls(given, sharers)

    def transposed(self) -> "Weight":
        return Weight(self.stacked.transposed(), self.sharers)


class Dispatched(NamedTuple):
    """Rows that a product gathers from ``tokens`` as it goes."""

    tokens: Buffer
    sources: Buffer
    choices: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.sources.shape, self.tokens.shape[-1]


Rows = Buffer | Dispatched


class Groups:
    """The products over ``rows`` rows in each batch, which ``offsets`` divides among experts."""

    pulls_back_in_place = False  # Triton may store a value from another thread than loads it.
    spans: Buffer | None = None

    def __init__(
        self, program: Program, offsets: Buffer, rows: int, dtype: torch.dtype, precision: str
    ) -> None:
        self.program, self.offsets, self.dtype, self.precision = program, offsets, dtype, precision
        self.batch, self.experts, self.rows = offsets.shape[:-1], offsets.shape[-1] - 1, rows
        self.batches, self.tiles = math.prod(self.batch), tiling.along_rows(dtype, precision)
        if self.batches * max(rows + 256, self.experts + 1) > 1 << 30:
            raise ValueError(f"{self.batches} batches of {rows} rows reach 2^30; split the batch")
        self.most_tiles = self.batches * min(rows, rows // self.tiles.m + self.experts)
        self.table: Buffer | None = None

    def empty(self, width: int) -> Buffer:
        return self.program.empty((*self.batch, self.rows, width), self.dtype)

    def copies_rows(self, width: int, outer: bool) -> bool:
        """Whether to dispatch into memory for a product that is ``width`` wide."""
        return outer and tiling.copies_rows(width)

    def matmul(self, rows: Buffer, weight: Weight, bias: Buffer | None = None) -> Buffer:
        """``rows @ weight.T + bias``, with the spare rows left unwritten."""
        out = self.empty(weight.stacked.shape[-2])
        self._launch(rowwise.plain, self.tiles, rows, weight, out.shape[-1], bias, out)
        return out

    def activate(
        self, x: Rows, up: Weight, bias: Buffer | None, pre: Buffer | None, activation: str
    ) -> Buffer:
        """The hidden units. ``pre`` receives the pre-activations."""
        assert isinstance(x, Dispatched)
        parts = 2 if activation in GATED else 1
        hidden, tiles = self.empty(up.stacked.shape[-2] // parts), self.tiles
        args = hidden.shape[-1], x.sources, x.tokens.shape[-2], x.choices, bias, pre, hidden
        tiles = tiles._replace(n=tiles.n // parts)
        self._launch(rowwise.activate, tiles, x.tokens, up, *args, **_constants(activation))
        return hidden

    def pull_back(
        self, dy: Rows, down: Weight, weights: Buffer, pre: Buffer, d_pre: Buffer, activation: str
    ) -> tuple[Buffer, Buffer]:
        """Fill ``d_pre``. Gives the weighted hidden units, and shares of the weights' gradient."""
        assert isinstance(dy, Dispatched)
        width, tiles = down.stacked.shape[-1], self.tiles
        shares = self.program.empty((cdiv(width, tiles.n), *self.batch, self.rows), weights.dtype)
        results = self.empty(width), shares
        sizes = *weights.shape[-2:], self.batches * self.rows
        args = dy.sources, *sizes, weights, pre, d_pre, *results
        constants = {"PIECE": tiles.piece, **_constants(activation)}
        self._launch(
            rowwise.pull_back, tiles, dy.tokens, down.transposed(), width, *args, **constants
        )
        return results

    def outer(self, a: Rows, b: Rows, keep: int) -> Buffer:
        """``a.T @ b`` in each group, summed over all but ``keep`` batch axes."""
        height, width = a.shape[-1], b.shape[-1]
        tiles = tiling.outer(self.dtype, self.precision, width)
        out = self.program.empty((*self.batch[:keep], self.experts, height, width), self.dtype)
        self.program.triton(
            outer.outer,
            math.prod(out.shape[:-2]) * cdiv(height, tiles.m) * cdiv(width, tiles.n),
            *(self.offsets, self.experts, math.prod(self.batch[keep:]), self.rows),
            *(*_sides(a, b), out),
            PRECISION=self.precision,
            **tiles.options(),
        )
        return out

    def squares(self, a: Rows, b: Rows) -> Buffer:
        """The sum of the squares of each group's ``a.T @ b``, in float64."""
        groups = self.spans.shape[:-1] if self.spans else (*self.batch, self.experts)
        out = self.program.empty(groups, torch.float64)
        self.program.triton(
            gram.squares,
            out.size,
            *(self.offsets, self.spans, self.experts, self.rows, *_sides(a, b), out),
            PRECISION=self.precision,
            **tiling.gram(self.dtype),
        )
        return out

    def _launch(
        self,
        kernel: Any,
        tiles: tiling.Tiling,
        a: Buffer,
        weight: Weight,
        width: int,
        *args: object,
        **constants: Any,
    ) -> None:
        if self.table is None:
            self.table = self.program.empty((1 + 3 * self.most_tiles,), torch.int32)
            sizes = self.batches * self.experts, self.experts, self.rows
            self.program.triton(
                schedule.build_table, 1, self.offsets, self.table, *sizes, M=tiles.m
            )
        stacked, resident = weight.stacked, tiles.resident * self.program.card.multiprocessors
        self.program.triton(
            kernel,
            min(resident, self.most_tiles * cdiv(width, tiles.n)),
            *(self.table, a, stacked, stacked.strides, self.experts, weight.sharers),
            *(stacked.shape[0], width, stacked.shape[-1], *args),
            PRECISION=self.precision,
            **tiles.options(),
            **constants,
        )


def _sides(a: Rows, b: Rows) -> list[Any]:
    """Each one's values, sources and width; and the tokens and choices of one that is gathered."""
    sizes, sides = (0, 1), []
    for side in a, b:
        if isinstance(side, Dispatched):
            sizes = side.tokens.shape[-2], side.choices
        stored = side[:2] if isinstance(side, Dispatched) else (side, None)
        sides += [*stored, side.shape[-1]]
    return [*sides, *sizes]


def _constants(activation: str) -> dict[str, Any]:
    return {"ACTIVATION": GATED.get(activation, activation), "GATED": activation in GATED}
