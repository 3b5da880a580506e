"""The Triton kernels' tiles, by rule from the dtype and the width. Nothing is tuned at run time."""

from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import Code


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 2  # Programs on each multiprocessor.
    piece: int = 32  # Columns that the backward epilogue works on at a time.

    def options(self) -> dict[str, Any]:
        shape = {"M": self.m, "N": self.n, "K": self.k}
        registers = 128 if self.warps * self.resident == 16 else None  # Or they would not all fit.
        return {**shape, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


# By the size of a value. All are within the 99 KiB of the smallest Ampere cards.
_TILINGS = {
    2: Tiling(128, 128, 32, warps=4, stages=4),
    4: Tiling(128, 128, 16, warps=4, stages=3, piece=16),
    8: Tiling(64, 64, 16, warps=4, stages=2),
}


# Splitting float32 takes a second set of sums, and so twice the registers.
_SPLIT = Tiling(128, 128, 32, warps=8, stages=3, resident=1)


def along_rows(dtype: torch.dtype, precision: str) -> Tiling:
    return _SPLIT if precision == "bf16x6" else _TILINGS[dtype.itemsize]


def for_formula(tiles: Tiling, formula: Code) -> Tiling:
    """A thread has the code of a step once for each of its values, and some steps are very long."""
    is_long = any(name in ("sin", "cos", "pow") for name, *_ in formula.steps)
    return tiles._replace(n=32) if is_long else tiles


_NARROW = 64  # A result up to this wide takes as long as reading the rows does.


def for_width(tiles: Tiling, dtype: torch.dtype, width: int) -> Tiling:
    if width > _NARROW or dtype.itemsize > 2:
        return tiles
    return tiles._replace(n=_covering(width), k=64, stages=4, resident=3)


def outer(dtype: torch.dtype, precision: str, height: int, width: int) -> Tiling:
    if min(height, width) > (_NARROW if dtype.itemsize == 2 else 16) or dtype.itemsize == 8:
        return along_rows(dtype, precision)
    long = 256 // dtype.itemsize
    m, n = (min(_covering(size), long) for size in (height, width))
    return Tiling(m, n, long, warps=4, stages=3)


def _covering(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def gram(dtype: torch.dtype) -> dict[str, Any]:
    """Its groups are short, or the gradient itself would be the cheaper way."""
    return {"M": 64, "K": 128 // dtype.itemsize, "num_warps": 4, "num_stages": 3}


def copies_rows(width: int) -> bool:
    """Whether to dispatch into memory for a product that is ``width`` wide, or gather inside it.

    Gathering slows each column of tiles, and a copy costs the same however many there are.
    """
    return width > 512
