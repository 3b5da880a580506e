"""Rows times their expert's weight, with three epilogues: store, activate, and pull back.

The programs are persistent: each takes every so-manyth tile of the schedule. ``[M, N]`` is a tile,
and ``K`` the depth of a step. Batch ``b`` uses the weights ``b // sharers % stacks``.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.activations import value_and_slope
from puremoe.kernels.gpu.tiles.blocks import (
    accumulator,
    halves,
    load,
    load_weight,
    multiply_add,
    store,
    token_of,
)
from puremoe.kernels.gpu.tiles.schedule import locate

_COUNTS = ["experts", "sharers", "stacks", "tokens", "all_rows"]  # These never recompile.


@triton.jit(do_not_specialize=_COUNTS)
def plain(
    table: tensor,
    a: tensor,
    weight: tensor,
    weight_strides: tl.tuple,
    experts: tensor,
    sharers: tensor,
    stacks: tensor,
    width: tensor,
    depth: tensor,
    bias: tensor,
    out: tensor,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """``out = a @ weight.T + bias``."""
    height, across = tl.load(table), tl.cdiv(width, N)
    for tile in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, tile, height, across)
        stack, expert, n = group // experts // sharers % stacks, group % experts, column * N
        rows, total = start + tl.arange(0, M), accumulator(out, M, N)
        for k in range(0, depth, K):
            block = load(a, depth, rows, rows < end, k + tl.arange(0, K), depth)
            at = stack, expert, n, k
            matrix = load_weight(weight, weight_strides, at, width, depth, N, K)
            total = multiply_add(block, matrix, total, PRECISION)
        if bias is not None:
            units = n + tl.arange(0, N)
            total += tl.load(bias + group.to(tl.int64) * width + units, units < width, 0.0)[None, :]
        columns = n + tl.arange(0, N // 2)
        left, right = halves(total)
        store(out, width, rows, rows < end, columns, width, left)
        store(out, width, rows, rows < end, columns + N // 2, width, right)


@triton.jit(do_not_specialize=_COUNTS)
def activate(
    table: tensor,
    x: tensor,
    weight: tensor,
    weight_strides: tl.tuple,
    experts: tensor,
    sharers: tensor,
    stacks: tensor,
    width: tensor,
    depth: tensor,
    sources: tensor,
    tokens: tensor,
    choices: tensor,
    bias: tensor,
    pre: tensor,
    hidden: tensor,
    ACTIVATION: constexpr,
    GATED: constexpr,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """``pre = x[token] @ weight.T + bias`` and ``hidden = activate(pre)``, ``width`` units wide."""
    height, across = tl.load(table), tl.cdiv(width, N)
    full = 2 * width if GATED else width
    for tile in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, tile, height, across)
        stack, expert, n = group // experts // sharers % stacks, group % experts, column * N
        rows = start + tl.arange(0, M)
        token = token_of(sources, rows, rows < end, group // experts, tokens, choices)
        gate, up = accumulator(hidden, M, N), accumulator(hidden, M, N)
        for k in range(0, depth, K):
            block = load(x, depth, token, rows < end, k + tl.arange(0, K), depth)
            at = stack, expert, n, k
            matrix = load_weight(weight, weight_strides, at, full, depth, N, K)
            if GATED:
                at = stack, expert, width + n, k
                other = load_weight(weight, weight_strides, at, full, depth, N, K)
            gate = multiply_add(block, matrix, gate, PRECISION)
            if GATED:
                up = multiply_add(block, other, up, PRECISION)
        columns = n + tl.arange(0, N)
        if bias is not None:
            biases = bias + group.to(tl.int64) * full + columns
            gate += tl.load(biases, columns < width, other=0.0)[None, :]
            if GATED:
                up += tl.load(biases + width, columns < width, other=0.0)[None, :]
        if pre is not None:
            store(pre, full, rows, rows < end, columns, width, gate)
            if GATED:
                store(pre + width, full, rows, rows < end, columns, width, up)
        value, _ = value_and_slope(gate, ACTIVATION)
        store(hidden, width, rows, rows < end, columns, width, value * up if GATED else value)


@triton.jit(do_not_specialize=_COUNTS)
def pull_back(
    table: tensor,
    dy: tensor,
    weight: tensor,
    weight_strides: tl.tuple,
    experts: tensor,
    sharers: tensor,
    stacks: tensor,
    width: tensor,
    depth: tensor,
    sources: tensor,
    tokens: tensor,
    choices: tensor,
    all_rows: tensor,
    scales: tensor,
    pre: tensor,
    d_pre: tensor,
    scaled_hidden: tensor,
    d_scales: tensor,
    ACTIVATION: constexpr,
    GATED: constexpr,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
    PIECE: constexpr,
) -> None:
    """Everything that depends on ``dy[token] @ weight.T``, so that it is never written.

    The routing weight's gradient is that product's dot with the hidden units, which are recomputed
    from ``pre``. Each column of tiles writes its share to its own row of ``d_scales``.
    """
    height, across = tl.load(table), tl.cdiv(width, N)
    for tile in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, tile, height, across)
        stack, expert, n = group // experts // sharers % stacks, group % experts, column * N
        rows = start + tl.arange(0, M)
        token = token_of(sources, rows, rows < end, group // experts, tokens, choices)
        total = accumulator(pre, M, N)
        for k in range(0, depth, K):
            block = load(dy, depth, token, rows < end, k + tl.arange(0, K), depth)
            at = stack, expert, n, k
            matrix = load_weight(weight, weight_strides, at, width, depth, N, K)
            total = multiply_add(block, matrix, total, PRECISION)
        assignment = group // experts * tokens * choices + tl.load(sources + rows, rows < end, 0)
        scale = tl.load(scales + assignment, rows < end, other=0.0)[:, None]
        buffers = pre, d_pre, scaled_hidden
        dots = _finish(total, scale, buffers, rows, rows < end, n, width, ACTIVATION, GATED, PIECE)
        tl.store(d_scales + column.to(tl.int64) * all_rows + rows, dots, rows < end)


@triton.jit
def _finish(
    d_hidden: tensor,
    scale: tensor,
    buffers: tl.tuple,
    rows: tensor,
    live: tensor,
    n: tensor,
    width: tensor,
    ACTIVATION: constexpr,
    GATED: constexpr,
    PIECE: constexpr,
) -> tensor:
    N: constexpr = d_hidden.shape[1]
    if N > PIECE:
        left, right = halves(d_hidden)
        dots = _finish(left, scale, buffers, rows, live, n, width, ACTIVATION, GATED, PIECE)
        dots += _finish(
            right, scale, buffers, rows, live, n + N // 2, width, ACTIVATION, GATED, PIECE
        )
    else:
        pre, d_pre, scaled_hidden = buffers
        full, columns = 2 * width if GATED else width, n + tl.arange(0, N)
        gate = load(pre, full, rows, live, columns, width).to(d_hidden.dtype)
        hidden, slope = value_and_slope(gate, ACTIVATION)
        if GATED:
            up = load(pre + width, full, rows, live, columns, width).to(d_hidden.dtype)
            store(d_pre + width, full, rows, live, columns, width, d_hidden * scale * hidden)
            hidden, slope = hidden * up, slope * up
        store(d_pre, full, rows, live, columns, width, d_hidden * scale * slope)
        store(scaled_hidden, width, rows, live, columns, width, hidden * scale)
        dots = tl.sum(d_hidden * hidden, 1)
    return dots
