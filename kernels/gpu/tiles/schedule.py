"""Cutting groups of rows into tiles, on the device, since only it knows their sizes.

The table's first entry counts the tiles. Then each has its first row, its group's last row plus
one, and its group. Rows and groups are numbered across batches.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Neighbouring programs cover this many row tiles, so that they share weights as well as rows in L2.
_BAND = constexpr(8)


@triton.jit
def group_rows(offsets: tensor, group: tensor, experts: tensor, rows: tensor) -> tl.tuple:
    """Where a group's rows start and end."""
    batch = group // experts
    return batch * rows + tl.load(offsets + group + batch), batch * rows + tl.load(
        offsets + group + batch + 1
    )


@triton.jit(do_not_specialize=["groups", "experts", "rows"])
def build_table(
    offsets: tensor, table: tensor, groups: tensor, experts: tensor, rows: tensor, M: constexpr
) -> None:
    count = 0
    for first in range(0, groups, 512):
        group = first + tl.arange(0, 512)
        start, end = group_rows(offsets, tl.minimum(group, groups - 1), experts, rows)
        tiles = tl.where(group < groups, tl.cdiv(end - start, M), 0)
        entries = table + 1 + 3 * (count + tl.cumsum(tiles, 0) - tiles)
        for i in range(tl.max(tiles, 0)):
            tl.store(entries + 3 * i, start + i * M, i < tiles)
            tl.store(entries + 3 * i + 1, end, i < tiles)
            tl.store(entries + 3 * i + 2, group, i < tiles)
        count += tl.sum(tiles, 0)
    tl.store(table, count)


@triton.jit
def in_bands(index: tensor, height: tensor, width: tensor) -> tl.tuple:
    """The row and column of the ``index``-th tile of a grid."""
    top = index // (_BAND * width) * _BAND
    band = tl.minimum(height - top, _BAND)
    inside = index - top * width
    return top + inside % band, inside // band


@triton.jit
def locate(table: tensor, index: tensor, height: tensor, width: tensor) -> tl.tuple:
    """A tile's first row, its group's end, its group and its column number."""
    row, column = in_bands(index, height, width)
    entry = table + 1 + 3 * row
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), column
