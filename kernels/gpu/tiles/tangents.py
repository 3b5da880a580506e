"""All that ``reference.tangents`` does between its products. A ``t_`` names a tangent."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from puremoe.kernels.gpu.tiles.activations import load_parts, store_parts


@triton.jit(do_not_specialize=["rows", "all_rows", "assignments"])
def push_forward(
    sources: tensor,
    rows: tensor,
    all_rows: tensor,
    assignments: tensor,
    width: tensor,
    weights: tensor,
    t_weights: tensor,
    pre: tensor,
    t_pre: tensor,
    d_hidden: tensor,
    t_d_hidden: tensor,
    scaled: tensor,
    t_scaled: tensor,
    d_pre: tensor,
    t_d_pre: tensor,
    t_dots: tensor,
    constants: tl.tuple,
    FORMULA: constexpr,
    PARTS: constexpr,
    ALTERNATES: constexpr,
    M: constexpr,
    N: constexpr,
) -> None:
    """It reads up to ``t_d_hidden``, and writes the rest. An absent tangent is zero."""
    row = tl.program_id(0) * M + tl.arange(0, M)
    source = tl.load(sources + row, row < all_rows, -1)
    live, assignment = source >= 0, row // rows * assignments + source
    scale = tl.load(weights + assignment, live, 0.0)[:, None]
    t_scale = tl.load(t_weights + assignment, live, 0.0)[:, None]
    dots = tl.zeros((M, N), scale.dtype)
    for n in range(0, width, N):
        at = row, live, n, width
        unit = FORMULA(load_parts(pre, at, N, PARTS, ALTERNATES), constants)
        moved = None if t_pre is None else load_parts(t_pre, at, N, PARTS, ALTERNATES)
        t_hidden = _along(moved, unit, 1)
        if scaled is not None:
            store_parts(scaled, at, (scale * unit[0],), False)
        if t_scaled is not None:
            store_parts(t_scaled, at, (t_scale * unit[0] + scale * t_hidden,), False)
        if d_hidden is not None:
            g = load_parts(d_hidden, at, N, 1, False)[0]
            t_g = 0.0 if t_d_hidden is None else load_parts(t_d_hidden, at, N, 1, False)[0]
            pulled, t_pulled = (), ()
            for i in tl.static_range(PARTS):
                t_slope = _along(moved, unit, 1 + PARTS + PARTS * i)
                pulled += (scale * g * unit[1 + i],)
                t_pulled += ((t_scale * g + scale * t_g) * unit[1 + i] + scale * g * t_slope,)
            if d_pre is not None:
                store_parts(d_pre, at, pulled, ALTERNATES)
            store_parts(t_d_pre, at, t_pulled, ALTERNATES)
            is_unit = (n + tl.arange(0, N) < width)[None, :]
            dots += tl.where(is_unit, t_g * unit[0] + g * t_hidden, 0)
    if d_hidden is not None:
        tl.store(t_dots + row, tl.sum(dots, 1), live)


@triton.jit
def _along(moved: tl.tuple, unit: tl.tuple, FIRST: constexpr) -> tensor:
    """The tangent of the result whose slopes start at ``unit[FIRST]``."""
    total = tl.zeros_like(unit[0])
    if moved is not None:
        for i in tl.static_range(len(moved)):
            total += unit[FIRST + i] * moved[i]
    return total
