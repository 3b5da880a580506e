"""The steps of a program that multiply groups of rows, on the Triton kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import Activation
from puremoe.kernels.gpu import tiling
from puremoe.kernels.gpu.tiles import gram, outer, rowwise, schedule
from puremoe.kernels.gpu.tiles.activations import as_function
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

    @property
    def height(self) -> int:
        return self.stacked.shape[-2]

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
Pair = tuple[Rows, Rows]


class Term(NamedTuple):
    """``rows @ weight.T``. A product sums one or two, with weights stored in the same order."""

    rows: Rows
    weight: Weight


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

    @property
    def narrow(self) -> "Groups":
        """For products with only a few columns."""
        return self

    def empty(self, width: int) -> Buffer:
        return self.program.empty((*self.batch, self.rows, width), self.dtype)

    def copies_rows(self, width: int, outer: bool) -> bool:
        """Whether to dispatch into memory for a product that is ``width`` wide."""
        return outer and tiling.copies_rows(width)

    def matmul(self, terms: Sequence[Term], bias: Buffer | None = None) -> Buffer:
        """The terms' sum plus ``bias``, with the spare rows left unwritten."""
        out = self.empty(terms[0].weight.height)
        tiles = tiling.for_width(self.tiles, self.dtype, out.shape[-1])
        self._launch(rowwise.plain, tiles, terms, out.shape[-1], bias, out)
        return out

    def activate(
        self, terms: Sequence[Term], bias: Buffer | None, pre: Buffer | None, f: Activation
    ) -> Buffer:
        """The hidden units. ``pre`` receives the pre-activations."""
        hidden = self.empty(terms[0].weight.height // f.parts)
        tiles = tiling.for_formula(self.tiles, f.formula)
        tiles = tiles._replace(n=tiles.n // f.parts)
        constants, form = for_triton(f, 0)
        args = hidden.shape[-1], bias, pre, hidden, constants
        self._launch(rowwise.activate, tiles, terms, *args, **form)
        return hidden

    def pull_back(
        self, terms: Sequence[Term], weights: Buffer, pre: Buffer, d_pre: Buffer, f: Activation
    ) -> tuple[Buffer, Buffer]:
        """Fill ``d_pre``. Gives the weighted hidden units, and shares of the weights' gradient."""
        (dy, weight), tiles = terms[0], tiling.for_formula(self.tiles, f.formula)
        assert isinstance(dy, Dispatched)
        shape = cdiv(weight.height, tiles.n), *self.batch, self.rows
        results = self.empty(weight.height), self.program.empty(shape, weights.dtype)
        constants, form = for_triton(f, 1)
        args = dy.sources, self.batches * self.rows, weights, pre, d_pre, *results, constants
        self._launch(
            rowwise.pull_back, tiles, terms, weight.height, *args, PIECE=tiles.piece, **form
        )
        return results

    def outer(self, pairs: Sequence[Pair], keep: int) -> Buffer:
        """The pairs' ``a.T @ b`` in each group, summed, also over all but ``keep`` batch axes."""
        height, width = (side.shape[-1] for side in pairs[0])
        tiles = tiling.outer(self.dtype, self.precision, height, width)
        out = self.program.empty((*self.batch[:keep], self.experts, height, width), self.dtype)
        self.program.triton(
            outer.outer,
            math.prod(out.shape[:-2]) * cdiv(height, tiles.m) * cdiv(width, tiles.n),
            *(self.offsets, self.experts, math.prod(self.batch[keep:]), self.rows),
            (*((as_stored(a), as_stored(b)) for a, b in pairs),),
            *(height, width, *tokens_and_choices(*pairs[0], *pairs[-1]), out),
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
            *(self.offsets, self.spans, self.experts, self.rows),
            *(as_stored(a), a.shape[-1], as_stored(b), b.shape[-1], *tokens_and_choices(a, b), out),
            PRECISION=self.precision,
            **tiling.gram(self.dtype),
        )
        return out

    def _launch(
        self,
        kernel: Any,
        tiles: tiling.Tiling,
        terms: Sequence[Term],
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
        resident = tiles.resident * self.program.card.multiprocessors
        self.program.triton(
            kernel,
            min(resident, self.most_tiles * cdiv(width, tiles.n)),
            self.table,
            (*((as_stored(x), w.stacked, w.stacked.strides, x.shape[-1]) for x, w in terms),),
            (*((w.sharers, w.stacked.shape[0]) for _, w in terms),),
            *(self.experts, *tokens_and_choices(*(x for x, _ in terms)), width, *args),
            PRECISION=self.precision,
            **tiles.options(),
            **constants,
        )


def for_triton(f: Activation, order: int) -> tuple[tuple[float, ...], dict[str, Any]]:
    """The constants, and what a kernel is compiled for."""
    form = {"FORMULA": as_function(f.formula.up_to(order)), "PARTS": f.parts}
    return f.constants or (0.0,), {**form, "ALTERNATES": f.alternates}


def as_stored(rows: Rows) -> tuple[Buffer, ...]:
    """The rows; or tokens and the rows' sources. Triton 3.6 takes no ``None`` within a tuple."""
    return (rows.tokens, rows.sources) if isinstance(rows, Dispatched) else (rows,)


def tokens_and_choices(*sides: Rows) -> tuple[int, int]:
    gathered = ((x.tokens.shape[-2], x.choices) for x in sides if isinstance(x, Dispatched))
    return next(gathered, (0, 1))
