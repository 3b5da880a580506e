"""Tile shapes, by rule from the problem and the GPU. Nothing is tuned at run time."""

from functools import cache
from typing import Any, NamedTuple

import torch

from puremoe.kernels.gpu.launch import properties


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 1  # Programs on each multiprocessor.
    flatten: bool = False  # Load the next tile while finishing this one.
    tma: bool = False  # Load through Hopper's copy engine where the layout allows.
    piece: int = 64

    def options(self) -> dict[str, Any]:
        shape = {"M": self.m, "N": self.n, "K": self.k}
        registers = 128 if self.warps * self.resident == 16 else None
        return {**shape, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}


def tile_rows(dtype: torch.dtype, mean_rows: float) -> int:
    """The height of a tile of rows, for groups of about ``mean_rows``."""
    return 128 if dtype.itemsize < 8 and mean_rows > 64 else 64


@cache
def choose(
    job: str, device: torch.device, dtype: torch.dtype, m: int, width: int, depth: int
) -> Tiling:
    hopper = properties(device).major == 9
    if dtype.itemsize == 8:
        return Tiling(64, 64, 16, 4, 2, resident=2)
    if dtype.itemsize == 4:
        return Tiling(m, 128, 16, 8, 3, resident=1)
    if not hopper or m < 128 or width <= 128:
        return Tiling(m, 128, 32, 4, 3, resident=2, tma=hopper)
    return Tiling(128, 256, 64, 8, 3, tma=True)


def gathers_in_place(width: int) -> bool:
    return width <= 512
