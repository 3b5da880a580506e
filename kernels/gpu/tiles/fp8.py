"""Rounding to E4M3, as ``reference.fp8`` defines it. Codes are stored two to a 16-bit value."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.blocks import load, store
from puremoe.kernels.gpu.tiles.schedule import group_rows


@triton.jit
def _as_codes(pairs: tensor) -> tensor:
    return pairs.to(tl.pointer_type(tl.float8e4nv))


@triton.jit
def _inverse(scale: tensor) -> tensor:
    """Of a power of two, exactly. That of infinity is NaN, since codes would saturate."""
    inverse = ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return inverse + 0 * scale


@triton.jit(do_not_specialize=["count"])
def by_row(
    x: tensor,
    count: tensor,
    width: tensor,
    codes: tensor,
    scales: tensor,
    M: constexpr,
    N: constexpr,
) -> None:
    """Only what lies past the first ``N`` columns is read twice."""
    rows = tl.program_id(0) * M + tl.arange(0, M)
    first = load(x, width, rows, rows < count, tl.arange(0, N), width)
    largest = tl.maximum(tl.max(tl.abs(first.to(tl.float32)), 1), 2.0**-118)
    for n in range(N, width, N):
        block = load(x, width, rows, rows < count, n + tl.arange(0, N), width)
        largest = tl.maximum(largest, tl.max(tl.abs(block.to(tl.float32)), 1))
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent.
    exponent = (largest.to(tl.int32, bitcast=True) + ((1 << 21) - 1)) >> 23
    scale = _power_of_two(exponent - 8)
    scale = tl.where(largest < float("inf"), scale, float("inf"))
    tl.store(scales + rows, scale, rows < count)
    scaled = first * _inverse(scale)[:, None]
    store(_as_codes(codes), width, rows, rows < count, tl.arange(0, N), width, scaled)
    for n in range(N, width, N):
        columns = n + tl.arange(0, N)
        block = load(x, width, rows, rows < count, columns, width) * _inverse(scale)[:, None]
        store(_as_codes(codes), width, rows, rows < count, columns, width, block)


@triton.jit(do_not_specialize=["experts", "sharers"])
def transpose_weights(
    weights: tensor,
    scales: tensor,
    experts: tensor,
    sharers: tensor,
    height: tensor,
    width: tensor,
    codes: tensor,
    M: constexpr,
    N: constexpr,
) -> None:
    """``scales`` has an entry for each group, of which the first batch to use a matrix serves."""
    across = tl.cdiv(width, N)
    tiles = tl.cdiv(height, M) * across
    matrix, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rows, columns = tile // across * M + tl.arange(0, M), tile % across * N + tl.arange(0, N)
    first = matrix.to(tl.int64) * height * width
    scale = tl.load(scales + matrix // experts * sharers * experts + matrix % experts)
    block = load(weights + first, width, rows, rows < height, columns, width) * _inverse(scale)
    store(_as_codes(codes) + first, height, columns, columns < width, rows, height, block.T)


@triton.jit
def _exponents(scales: tl.tuple, row: tensor, live: tensor) -> tensor:
    """Of the product of a row's two scales, plus 254."""
    left = tl.load(scales[0] + row, live, 0.0).to(tl.int32, bitcast=True)
    right = tl.load(scales[1] + row, live, 0.0).to(tl.int32, bitcast=True)
    return (left >> 23) + (right >> 23)


@triton.jit
def _power_of_two(exponent_plus_127: tensor) -> tensor:
    return (exponent_plus_127 << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["experts", "summed", "rows"])
def level(
    scales: tl.tuple,
    offsets: tensor,
    experts: tensor,
    summed: tensor,
    rows: tensor,
    factors: tl.tuple,
    largest: tl.tuple,
    M: constexpr,
) -> None:
    """For a gradient's two operands: what each row's codes are multiplied by, and the sum."""
    matrix, found = tl.program_id(0), tl.full((M,), 2, tl.int32)
    for sweep in tl.static_range(2):
        most = tl.max(found, 0)
        for i in range(summed):
            batch = matrix // experts * summed + i
            start, end = group_rows(offsets, batch * experts + matrix % experts, experts, rows)
            for first in range(start, end, M):
                row = first + tl.arange(0, M)
                exponents = _exponents(scales, row, row < end)
                if sweep == 0:
                    found = tl.maximum(found, exponents)
                else:
                    short = tl.minimum(most - exponents, 48)
                    tl.store(factors[0] + row, _power_of_two(127 - short // 2), row < end)
                    tl.store(factors[1] + row, _power_of_two(127 - (short + 1) // 2), row < end)
    tl.store(largest[0] + matrix, _power_of_two(most // 2))
    tl.store(largest[1] + matrix, _power_of_two((most + 1) // 2))


@triton.jit(do_not_specialize=["count"])
def take(scales: tensor, picks: tensor, count: tensor, out: tensor, M: constexpr) -> None:
    i = tl.program_id(0) * M + tl.arange(0, M)
    tl.store(out + i, tl.load(scales + tl.load(picks + i, i < count, 0)), i < count)
