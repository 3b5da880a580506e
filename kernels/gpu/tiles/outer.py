"""The weight gradient. One program sums all of a tile's rows in order, so the bits repeat."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.blocks import (
    accumulator,
    halves,
    multiply_add,
    next_rows,
    store,
)
from puremoe.kernels.gpu.tiles.schedule import group_rows, in_bands


@triton.jit(do_not_specialize=["experts", "summed", "rows", "tokens"])
def outer(
    offsets: tensor,
    experts: tensor,
    summed: tensor,
    rows: tensor,
    pairs: tl.tuple,
    height: tensor,
    width: tensor,
    tokens: tensor,
    choices: tensor,
    out: tensor,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """``out[e] = a[rows of e].T @ b[rows of e]``, over the pairs, and ``summed`` batches."""
    down, across = tl.cdiv(height, M), tl.cdiv(width, N)
    matrix = tl.program_id(0) // (down * across)
    row, column = in_bands(tl.program_id(0) % (down * across), down, across)
    m, n = row * M, column * N
    total = accumulator(out, M, N)
    for i in range(summed):
        batch = matrix // experts * summed + i
        start, end = group_rows(offsets, batch * experts + matrix % experts, experts, rows)
        for term in tl.static_range(len(pairs)):
            for k in range(0, end - start, K):
                span = start, end, k, batch, tokens, choices
                left = next_rows(pairs[term][0], span, m, height, K, M)
                right = next_rows(pairs[term][1], span, n, width, K, N)
                total = multiply_add(left.T, right, total, PRECISION)
    out += matrix.to(tl.int64) * height * width
    outs, ins = m + tl.arange(0, M), n + tl.arange(0, N // 2)
    first, second = halves(total)
    store(out, width, outs, outs < height, ins, width, first)
    store(out, width, outs, outs < height, ins + N // 2, width, second)
