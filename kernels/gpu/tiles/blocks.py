"""Loading, multiplying and storing blocks. Every address is computed in 64 bits."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load(
    x: tensor, stride: tensor, rows: tensor, live: tensor, columns: tensor, width: tensor
) -> tensor:
    pointers = x + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(pointers, live[:, None] & (columns < width)[None, :], other=0.0)


@triton.jit
def store(
    x: tensor,
    stride: tensor,
    rows: tensor,
    live: tensor,
    columns: tensor,
    width: tensor,
    block: tensor,
) -> None:
    pointers = x + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(pointers, block.to(x.dtype.element_ty), live[:, None] & (columns < width)[None, :])


@triton.jit
def load_weight(
    weight: tensor,
    strides: tl.tuple,
    at: tl.tuple,
    width: tensor,
    depth: tensor,
    N: constexpr,
    K: constexpr,
) -> tensor:
    """``weight[stack, expert, n : n + N, k : k + K].T``, for ``at = (stack, expert, n, k)``."""
    stack, expert, n, k = at
    outs, ins = n + tl.arange(0, N), k + tl.arange(0, K)
    matrix = weight + stack.to(tl.int64) * strides[0] + expert.to(tl.int64) * strides[1]
    places = outs.to(tl.int64)[None, :] * strides[2] + ins.to(tl.int64)[:, None] * strides[3]
    return tl.load(matrix + places, (outs < width)[None, :] & (ins < depth)[:, None], other=0.0)


@triton.jit
def accumulator(out: tensor, M: constexpr, N: constexpr) -> tensor:
    return tl.zeros((M, N), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def multiply_add(a: tensor, b: tensor, total: tensor, PRECISION: constexpr) -> tensor:
    if PRECISION == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _round_to_tf32(x: tensor) -> tensor:
    """Tensor cores ignore the last 13 bits, which would shrink every product. This adds half."""
    power_of_two = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    return x + power_of_two * 2**-11


@triton.jit
def halves(block: tensor) -> tl.tuple:
    """The left and right columns. Finishing them in turn halves the registers in use."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def token_of(
    sources: tensor, row: tensor, live: tensor, batch: tensor, tokens: tensor, choices: tensor
) -> tensor:
    """The token that each row was dispatched from, numbered across batches."""
    return batch * tokens + tl.load(sources + row, live, other=0) // choices


@triton.jit
def next_rows(
    x: tl.tuple,
    span: tl.tuple,
    column: tensor,
    width: tensor,
    K: constexpr,
    N: constexpr,
) -> tensor:
    """The next ``K`` rows of a group, and zeros past its end: what lies there may be NaN.

    ``x`` holds the rows; or tokens, and the sources by which rows are gathered from them.
    """
    start, end, k, batch, tokens, choices = span
    rows = start + k + tl.arange(0, K)
    live = rows < end
    if len(x) == 2:
        rows = token_of(x[1], rows, live, batch, tokens, choices)
    return load(x[0], width, rows, live, column + tl.arange(0, N), width)
