"""Grouped matrix products; the twins of ``reference.matmul``."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.gpu import operands, permute, tiling
from puremoe.kernels.gpu.launch import cdiv, on, properties
from puremoe.kernels.gpu.tiles import outer, products, schedule


class Schedule(NamedTuple):
    """The groups' rows, cut into tiles ``m`` high. There are at most ``bound`` of them."""

    table: Tensor
    batch: torch.Size
    m: int
    bound: int

    @classmethod
    def of(cls, offsets: Tensor, rows: int, dtype: torch.dtype) -> "Schedule":
        batch, experts = offsets.shape[:-1], offsets.shape[-1] - 1
        batches = math.prod(batch)
        if batches * max(rows, experts + 1) >= 1 << 31:
            raise ValueError(f"{batches} batches of {rows} rows pass 2^31; use vmap's chunk_size")
        m = tiling.tile_rows(dtype, rows / experts)
        bound = batches * min(rows, rows // m + experts)
        table = offsets.new_empty(1 + 3 * bound)
        args = offsets.contiguous(), table, batches * experts, experts, rows, m
        run(schedule.build_table, table.device, 1, *args)
        return cls(table, batch, m, bound)

    def launch(
        self,
        kernel: Any,
        tiles: tiling.Tiling,
        a: tuple[Any, int | None],
        weight: Tensor,
        width: int,
        *args: Any,
        **constants: Any,
    ) -> None:
        """Run one of ``products`` for a result that is ``width`` wide."""
        stacked = operands.Weight.of(weight, self.batch)
        resident = tiles.resident * properties(weight.device).multi_processor_count
        run(
            kernel,
            weight.device,
            min(resident, self.bound * cdiv(width, tiles.n)),
            self.table,
            *a,
            *stacked.arguments(tiles.n, tiles.k, tiles.tma),
            width,
            weight.shape[-1],
            *args,
            TRANSPOSED=stacked.transposed,
            PRECISION=operands.precision(weight),
            FLATTEN=tiles.flatten,
            **tiles.options(),
            **constants,
        )

    def matmul(self, rows: Tensor, weight: Tensor) -> Tensor:
        """The product, with its spare rows left unwritten."""
        width = weight.shape[-2]
        out = rows.new_empty((*rows.shape[:-1], width))
        tiles = tiling.choose("plain", rows.device, rows.dtype, self.m, width)
        a = operands.rows(rows, (tiles.m, tiles.k) if tiles.tma else None)
        self.launch(products.plain, tiles, a, weight, width, out)
        return out


class Gathered(NamedTuple):
    """The rows that dispatching ``x`` would give, left unwritten."""

    x: Tensor
    sources: Tensor
    choices: int


def grouped_matmul(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    if rows.numel() == 0 or weight.numel() == 0:
        return rows.new_zeros((*rows.shape[:-1], weight.shape[-2]))
    offsets = offsets.contiguous()
    out = Schedule.of(offsets, rows.shape[-2], rows.dtype).matmul(rows, weight)
    permute.fill_spare(out, offsets)
    return out


def grouped_outer(a: Tensor | Gathered, b: Tensor | Gathered, offsets: Tensor, keep: int) -> Tensor:
    left, right = (side.x if isinstance(side, Gathered) else side for side in (a, b))
    experts, height, width = offsets.shape[-1] - 1, left.shape[-1], right.shape[-1]
    out = left.new_empty((*offsets.shape[:keep], experts, height, width))
    if left.numel() == 0 or right.numel() == 0:
        return out.zero_()
    rows = (right if isinstance(a, Gathered) else left).shape[-2]
    gathered = next((side for side in (a, b) if isinstance(side, Gathered)), None)
    m = tiling.tile_rows(out.dtype, rows / experts)
    job = "outer" if gathered is None else "left gathered" if gathered is a else "right gathered"
    tiles = tiling.choose(job, out.device, out.dtype, m, width)

    def describe(side: Tensor | Gathered, columns: int) -> tuple[Any, ...]:
        if isinstance(side, Gathered):
            return *operands.rows(side.x), side.sources, side.x.shape[-1]
        block = (tiles.k, columns) if tiles.tma else None
        return *operands.rows(side, block, ragged=True), None, side.shape[-1]

    run(
        outer.outer,
        out.device,
        math.prod(out.shape[:-2]) * cdiv(height, tiles.m) * cdiv(width, tiles.n),
        offsets.contiguous(),
        experts,
        math.prod(offsets.shape[keep:-1]),
        rows,
        *describe(a, tiles.m),
        *describe(b, tiles.n),
        *((gathered.x.shape[-2], gathered.choices) if gathered else (0, 1)),
        out,
        PRECISION=operands.precision(out),
        **tiles.options(),
    )
    return out


def run(kernel: Any, device: torch.device, programs: int, *args: Any, **constants: Any) -> None:
    with on(device):
        kernel[(programs,)](*args, **constants)
