"""The steps of a program that multiply groups of rows."""

import math
from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import GATED
from puremoe.kernels.gpu import operands, tiling
from puremoe.kernels.gpu.launch import cdiv
from puremoe.kernels.gpu.program import Buffer, Program
from puremoe.kernels.gpu.tiles import outer, rowwise, schedule


class Weight(NamedTuple):
    """What ``operands.stack`` gave."""

    stacked: Buffer
    sharers: int

    def transposed(self) -> "Weight":
        return Weight(self.stacked.transposed(), self.sharers)


class Dispatched(NamedTuple):
    """The rows of ``tokens``: gathered inside each product, or read from their ``copy``."""

    tokens: Buffer
    sources: Buffer
    choices: int
    copy: Buffer | None


class Groups:
    """The products over ``rows`` rows in each batch, which ``offsets`` divides among experts."""

    def __init__(
        self, program: Program, offsets: Buffer, rows: int, dtype: torch.dtype, precision: str
    ) -> None:
        self.program, self.offsets, self.dtype, self.precision = program, offsets, dtype, precision
        self.batch, self.experts, self.rows = offsets.shape[:-1], offsets.shape[-1] - 1, rows
        self.batches, self.m = math.prod(self.batch), tiling.tile_rows(dtype, rows / self.experts)
        if self.batches * max(rows + self.m, self.experts + 1) >= 1 << 31:
            raise ValueError(f"{self.batches} batches of {rows} rows pass 2^31; split the batch")
        self.most_tiles = self.batches * min(rows, rows // self.m + self.experts)
        self.table: Buffer | None = None

    def empty(self, width: int) -> Buffer:
        return self.program.empty((*self.batch, self.rows, width), self.dtype)

    def matmul(self, rows: Buffer, weight: Weight) -> Buffer:
        """``rows @ weight.T``, with the spare rows left unwritten."""
        out = self.empty(weight.stacked.shape[-2])
        tiles = self._tiling("plain", out.shape[-1])
        a = operands.rows(rows, (tiles.m, tiles.k) if tiles.tma else None)
        self._launch(rowwise.plain, tiles, a, weight, out.shape[-1], out)
        return out

    def activate(
        self, x: Dispatched, up: Weight, bias: Buffer | None, pre: Buffer | None, activation: str
    ) -> Buffer:
        """The hidden units. ``pre`` receives the pre-activations."""
        full, parts = up.stacked.shape[-2], 2 if activation in GATED else 1
        tiles, a = self._reading("activate", x, full)
        hidden = self.empty(full // parts)
        args = x.sources, x.tokens.shape[-2], x.choices, bias, pre, hidden
        tiles = tiles._replace(n=tiles.n // parts)
        self._launch(rowwise.activate, tiles, a, up, full // parts, *args, **_curve(activation))
        return hidden

    def pull_back(
        self, dy: Dispatched, down: Weight, weights: Buffer, pre: Buffer, activation: str
    ) -> tuple[Buffer, Buffer, Buffer]:
        """The cotangent of ``pre``, the weighted hidden units, and shares of the weights'."""
        width = down.stacked.shape[-1]
        tiles, a = self._reading("pull back", dy, width)
        shares = self.program.empty((cdiv(width, tiles.n), *self.batch, self.rows), weights.dtype)
        results = self.empty(pre.shape[-1]), self.empty(width), shares
        args = dy.sources, *weights.shape[-2:], self.batches * self.rows, weights, pre, *results
        constants = {"PIECE": tiles.piece, **_curve(activation)}
        self._launch(rowwise.pull_back, tiles, a, down.transposed(), width, *args, **constants)
        return results

    def outer(self, a: Buffer | Dispatched, b: Buffer | Dispatched, keep: int) -> Buffer:
        """``a.T @ b`` in each group, summed over all but ``keep`` batch axes."""
        a, b = (side.copy or side if isinstance(side, Dispatched) else side for side in (a, b))
        height, width = (_stored(side).shape[-1] for side in (a, b))
        job, sizes = "outer", (0, 1)
        for side, name in (a, "left"), (b, "right"):
            if isinstance(side, Dispatched):
                job, sizes = f"outer, gather {name}", (side.tokens.shape[-2], side.choices)
        tiles = self._tiling(job, width)

        def describe(side: Buffer | Dispatched, columns: int) -> tuple[Any, ...]:
            if isinstance(side, Dispatched):
                return *operands.rows(side.tokens), side.sources
            return *operands.rows(
                side, (tiles.k, columns) if tiles.tma else None, ragged=True
            ), None

        out = self.program.empty((*self.batch[:keep], self.experts, height, width), self.dtype)
        self.program.triton(
            outer.outer,
            math.prod(out.shape[:-2]) * cdiv(height, tiles.m) * cdiv(width, tiles.n),
            *(self.offsets, self.experts, math.prod(self.batch[keep:]), self.rows),
            *(*describe(a, tiles.m), height),
            *(*describe(b, tiles.n), width),
            *(*sizes, out),
            PRECISION=self.precision,
            **tiles.options(),
        )
        return out

    def _tiling(self, job: str, width: int) -> tiling.Tiling:
        return tiling.choose(job, self.program.card, self.dtype, self.m, width)

    def _reading(self, job: str, x: Dispatched, width: int) -> tuple[tiling.Tiling, Any]:
        """The tiling and the operand: the copy if the copy engine can read it, else the tokens."""
        tiles = self._tiling(job, width)
        if x.copy and tiles.tma:
            operand, stride = operands.rows(x.copy, (tiles.m, tiles.k))
            if stride is None:
                return tiles, (operand, None)
        return self._tiling(f"gather and {job}", width), operands.rows(x.tokens)

    def _launch(
        self,
        kernel: Any,
        tiles: tiling.Tiling,
        a: tuple[Any, int | None],
        weight: Weight,
        width: int,
        *args: Any,
        **constants: Any,
    ) -> None:
        if self.table is None:
            self.table = self.program.empty((1 + 3 * self.most_tiles,), torch.int32)
            sizes = self.batches * self.experts, self.experts, self.rows
            self.program.triton(schedule.build_table, 1, self.offsets, self.table, *sizes, M=self.m)
        resident = tiles.resident * self.program.card.multiprocessors
        self.program.triton(
            kernel,
            min(resident, self.most_tiles * cdiv(width, tiles.n)),
            *(self.table, *a),
            *operands.weight(*weight, (tiles.n, tiles.k) if tiles.tma else None),
            *(width, weight.stacked.shape[-1], *args),
            TRANSPOSED=operands.transposed(weight.stacked),
            PRECISION=self.precision,
            FLATTEN=tiles.flatten,
            **tiles.options(),
            **constants,
        )


def _stored(side: Buffer | Dispatched) -> Buffer:
    return side.tokens if isinstance(side, Dispatched) else side


def _curve(activation: str) -> dict[str, Any]:
    return {"CURVE": GATED.get(activation, activation), "GATED": activation in GATED}
