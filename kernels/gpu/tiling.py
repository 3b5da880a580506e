"""Tile shapes, by rule from the problem and the GPU. Nothing is tuned at run time."""

from typing import Any, NamedTuple

import torch

from puremoe.kernels.gpu.program import Card


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 1  # Programs on each multiprocessor.
    flatten: bool = False  # Load the next tile while finishing this one.
    tma: bool = False  # Load through Hopper's copy engine where the layout allows.
    piece: int = 32  # Columns that the backward ending works on at a time.

    def options(self) -> dict[str, Any]:
        shape = {"M": self.m, "N": self.n, "K": self.k}
        registers = 128 if self.warps * self.resident == 16 else None  # Or two would not fit.
        return {**shape, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


_HOPPER = {
    "plain": Tiling(128, 256, 64, warps=8, stages=4, flatten=True, tma=True),
    "activate": Tiling(128, 256, 64, warps=8, stages=3, tma=True),
    "gather and activate": Tiling(128, 256, 64, warps=8, stages=4, tma=True),
    "pull back": Tiling(128, 256, 64, warps=8, stages=3, flatten=True, tma=True),
    # The ending moves as many bytes as the loop, so two programs take turns.
    "gather and pull back": Tiling(128, 128, 64, warps=8, stages=3, resident=2, tma=True, piece=16),
    "outer": Tiling(128, 256, 64, warps=8, stages=3, tma=True),
    # Fetching the indices takes three of the stages, and the gathered side is the narrow one.
    "outer, gather left": Tiling(128, 256, 64, warps=8, stages=7, tma=True),
    "outer, gather right": Tiling(256, 128, 64, warps=8, stages=7, tma=True),
}


def tile_rows(dtype: torch.dtype, mean_rows: float) -> int:
    """The height of a tile of rows, for groups of about ``mean_rows``."""
    return 128 if dtype.itemsize < 8 and mean_rows > 64 else 64


def choose(job: str, card: Card, dtype: torch.dtype, m: int, width: int) -> Tiling:
    """The tiling for a job whose row tiles are ``m`` high and whose result is ``width`` wide."""
    if dtype.itemsize == 8:
        return Tiling(64, 64, 16, warps=4, stages=2, resident=2)
    if dtype.itemsize == 4:
        return Tiling(m, 128, 16, warps=8, stages=3)
    if card.capability[0] != 9:  # Within the 99 KiB of the smallest Ampere cards.
        return Tiling(m, 128, 32, warps=4, stages=4, resident=2)
    if m < 128 or width <= 128:
        return Tiling(m, 128, 64, warps=4, stages=3, resident=2, tma=True)
    return _HOPPER[job]


def copies_rows(job: str, width: int) -> bool:
    """Whether to dispatch into memory for a product that is ``width`` wide, or gather inside it.

    Gathering slows each column of tiles, and a copy costs the same however many there are.
    """
    return width > (2048 if job == "activate" else 512)
