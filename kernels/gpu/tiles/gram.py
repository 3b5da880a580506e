"""The twin of ``gram.squares``. One program takes all of a group's rows, so the bits repeat."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.blocks import accumulator, multiply_add, next_rows
from puremoe.kernels.gpu.tiles.schedule import group_rows


@triton.jit(do_not_specialize=["experts", "rows", "tokens"])
def squares(
    offsets: tensor,
    spans: tensor,
    experts: tensor,
    rows: tensor,
    a: tl.tuple,
    height: tensor,
    b: tl.tuple,
    width: tensor,
    tokens: tensor,
    choices: tensor,
    out: tensor,
    PRECISION: constexpr,
    M: constexpr,
    K: constexpr,
) -> None:
    """The operands are those of ``outer``. ``spans``, if given, cut one batch's rows instead."""
    group = tl.program_id(0)
    if spans is None:
        batch = group // experts
        start, end = group_rows(offsets, group, experts, rows)
    else:
        batch = 0
        start, end = tl.load(spans + 2 * group), tl.load(spans + 2 * group + 1)
    total = tl.zeros((M,), tl.float64)
    for i in range(0, end - start, M):
        for j in range(0, i + 1, M):  # Both matrices are symmetric.
            first = start, end, i, batch, tokens, choices
            second = start, end, j, batch, tokens, choices
            left = _tile(a, first, second, height, PRECISION, M, K)
            right = _tile(b, first, second, width, PRECISION, M, K)
            total += tl.where(i == j, 1, 2) * tl.sum(left * right, 1)
    tl.store(out + group, tl.abs(tl.sum(total, 0)))


@triton.jit
def _tile(
    x: tl.tuple,
    first: tl.tuple,
    second: tl.tuple,
    width: tensor,
    PRECISION: constexpr,
    M: constexpr,
    K: constexpr,
) -> tensor:
    total = accumulator(x[0], M, M)
    for k in range(0, width, K):
        left = next_rows(x, first, k, width, M, K)
        right = next_rows(x, second, k, width, M, K)
        total = multiply_add(left, right.T, total, PRECISION)
    return total.to(tl.float64)
