"""The tiles of ``csrc/strip.cuh``: 16 rows of a weight, times a strip of ``ROWS`` rows."""

from puremoe.kernels.runtime.launch import cdiv

ROWS = 8
WARPS = 8  # In a block.
_RUN = 256  # The least of a sum that is worth a warp.


def split(depth: int) -> int:
    """How many warps share sums of this length: a power of two."""
    return min(WARPS, 1 << (cdiv(depth, _RUN).bit_length() - 1))
