"""Rows times their expert's weight, with three epilogues: store, activate, and pull back.

The programs are persistent: each takes every so-manyth tile of the schedule. ``[M, N]`` is a tile,
and ``K`` the depth of a step. A product is the sum of its ``terms``, each of which has rows as
``blocks.next_rows`` takes them, a weight, its strides, and the rows' width. For each, ``sharing``
has ``sharers`` and ``stacks``: batch ``b`` uses the weights ``b // sharers % stacks``.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.activations import load_parts, neighbours, store_parts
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

_COUNTS = ["sharing", "experts", "tokens", "all_rows"]  # These never recompile.


@triton.jit
def _product(
    terms: tl.tuple,
    sharing: tl.tuple,
    counts: tl.tuple,
    tile: tl.tuple,
    firsts: tl.tuple,
    height: tensor,
    PRECISION: constexpr,
    N: constexpr,
    K: constexpr,
) -> tl.tuple:
    """A block of the result from each of one or two ``firsts`` of the weights' ``height`` rows."""
    experts, tokens, choices = counts
    rows, live, group = tile
    first = accumulator(terms[0][1], rows.shape[0], N)
    second = first
    for i in tl.static_range(len(terms)):
        picked, depth = rows, terms[i][3]
        if len(terms[i][0]) == 2:
            picked = token_of(terms[i][0][1], rows, live, group // experts, tokens, choices)
        stack = group // experts // sharing[i][0] % sharing[i][1]
        for k in range(0, depth, K):
            block = load(terms[i][0][0], depth, picked, live, k + tl.arange(0, K), depth)
            at = stack, group % experts, firsts[0], k
            matrix = load_weight(terms[i][1], terms[i][2], at, height, depth, N, K)
            if len(firsts) == 2:
                at = stack, group % experts, firsts[1], k
                other = load_weight(terms[i][1], terms[i][2], at, height, depth, N, K)
            first = multiply_add(block, matrix, first, PRECISION)
            if len(firsts) == 2:
                second = multiply_add(block, other, second, PRECISION)
    return first, second


@triton.jit
def _biased(total: tensor, bias: tensor, group: tensor, n: tensor, width: tensor) -> tensor:
    if bias is not None:
        columns = n + tl.arange(0, total.shape[1])
        total += tl.load(bias + group.to(tl.int64) * width + columns, columns < width, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=_COUNTS)
def plain(
    table: tensor,
    terms: tl.tuple,
    sharing: tl.tuple,
    experts: tensor,
    tokens: tensor,
    choices: tensor,
    width: tensor,
    bias: tensor,
    out: tensor,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """``out = product + bias``."""
    height, across, counts = tl.load(table), tl.cdiv(width, N), (experts, tokens, choices)
    for index in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, index, height, across)
        rows, n = start + tl.arange(0, M), column * N
        tile = rows, rows < end, group
        total = _product(terms, sharing, counts, tile, (n,), width, PRECISION, N, K)[0]
        columns = n + tl.arange(0, N // 2)
        left, right = halves(_biased(total, bias, group, n, width))
        store(out, width, rows, rows < end, columns, width, left)
        store(out, width, rows, rows < end, columns + N // 2, width, right)


@triton.jit(do_not_specialize=_COUNTS)
def activate(
    table: tensor,
    terms: tl.tuple,
    sharing: tl.tuple,
    experts: tensor,
    tokens: tensor,
    choices: tensor,
    width: tensor,
    bias: tensor,
    pre: tensor,
    hidden: tensor,
    constants: tl.tuple,
    FORMULA: constexpr,
    PARTS: constexpr,
    ALTERNATES: constexpr,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    """``pre = product + bias`` and ``hidden = activate(pre)``, ``width`` units wide."""
    height, across, counts = tl.load(table), tl.cdiv(width, N), (experts, tokens, choices)
    full = PARTS * width
    for index in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, index, height, across)
        rows, n = start + tl.arange(0, M), column * N
        tile = rows, rows < end, group
        if PARTS == 2 and not ALTERNATES:
            sums = _product(terms, sharing, counts, tile, (n, width + n), full, PRECISION, N, K)
            gate = _biased(sums[0], bias, group, n, full)
            parts = gate, _biased(sums[1], bias, group, width + n, full)
        else:
            firsts = (PARTS * n,)
            sums = _product(terms, sharing, counts, tile, firsts, full, PRECISION, PARTS * N, K)
            total = _biased(sums[0], bias, group, PARTS * n, full)
            parts = neighbours(total) if ALTERNATES else (total,)
        if pre is not None:
            store_parts(pre, (rows, rows < end, n, width), parts, ALTERNATES)
        # The backward pass sees them rounded, and must find them on the same side of a step.
        rounded = ()
        for i in tl.static_range(PARTS):
            rounded += (parts[i].to(hidden.dtype.element_ty).to(parts[i].dtype),)
        columns = n + tl.arange(0, N)
        store(hidden, width, rows, rows < end, columns, width, FORMULA(rounded, constants)[0])


@triton.jit(do_not_specialize=_COUNTS)
def pull_back(
    table: tensor,
    terms: tl.tuple,
    sharing: tl.tuple,
    experts: tensor,
    tokens: tensor,
    choices: tensor,
    width: tensor,
    sources: tensor,
    all_rows: tensor,
    scales: tensor,
    pre: tensor,
    d_pre: tensor,
    scaled_hidden: tensor,
    d_scales: tensor,
    constants: tl.tuple,
    FORMULA: constexpr,
    PARTS: constexpr,
    ALTERNATES: constexpr,
    PRECISION: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
    PIECE: constexpr,
) -> None:
    """Everything that depends on the product, the hidden units' cotangent, so it is never written.

    The routing weight's gradient is that product's dot with the hidden units, which are recomputed
    from ``pre``. Each column of tiles writes its share to its own row of ``d_scales``.
    """
    height, across, counts = tl.load(table), tl.cdiv(width, N), (experts, tokens, choices)
    for index in tl.range(tl.program_id(0), height * across, tl.num_programs(0)):
        start, end, group, column = locate(table, index, height, across)
        rows, n = start + tl.arange(0, M), column * N
        tile = rows, rows < end, group
        total = _product(terms, sharing, counts, tile, (n,), width, PRECISION, N, K)[0]
        assignment = group // experts * tokens * choices + tl.load(sources + rows, rows < end, 0)
        scale = tl.load(scales + assignment, rows < end, other=0.0)[:, None]
        given, at = (scale, pre, d_pre, scaled_hidden, constants), (rows, rows < end, n, width)
        dots = _finish(total, given, at, FORMULA, PARTS, ALTERNATES, PIECE)
        tl.store(d_scales + column.to(tl.int64) * all_rows + rows, dots, rows < end)


@triton.jit
def _finish(
    d_hidden: tensor,
    given: tl.tuple,
    at: tl.tuple,
    FORMULA: constexpr,
    PARTS: constexpr,
    ALTERNATES: constexpr,
    PIECE: constexpr,
) -> tensor:
    N: constexpr = d_hidden.shape[1]
    rows, live, n, width = at
    if N > PIECE:
        left, right = halves(d_hidden)
        dots = _finish(left, given, at, FORMULA, PARTS, ALTERNATES, PIECE)
        further = rows, live, n + N // 2, width
        dots += _finish(right, given, further, FORMULA, PARTS, ALTERNATES, PIECE)
    else:
        scale, pre, d_pre, scaled_hidden, constants = given
        unit = FORMULA(load_parts(pre, at, N, PARTS, ALTERNATES), constants)
        pulled, columns = (), n + tl.arange(0, N)
        for i in tl.static_range(PARTS):
            pulled += (d_hidden * scale * unit[1 + i],)
        store_parts(d_pre, at, pulled, ALTERNATES)
        store(scaled_hidden, width, rows, live, columns, width, unit[0] * scale)
        # Past the last unit there are zeros, of which an activation may make NaN.
        dots = tl.sum(tl.where((columns < width)[None, :], d_hidden * unit[0], 0), 1)
    return dots
