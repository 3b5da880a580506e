"""The steps of the experts' forward and backward pass.

Tokens are gathered inside the products and the activation is an epilogue, so only the input and
the pre-activation outlive the forward pass.
"""

from collections.abc import Sequence

from puremoe.kernels.gpu import hopper
from puremoe.kernels.gpu.permute import emit_combine, emit_gather, emit_sum_shares
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Weight
from puremoe.kernels.runtime.program import Buffer, Program


def forward(
    p: Program,
    up: Buffer,
    bias: Buffer | None,
    down: Buffer,
    x: Buffer,
    weights: Buffer,
    *plan: Buffer,
    activation: str,
    save: bool,
    sharers: tuple[int, int] = (1, 1),
    precision: str = "ieee",
) -> list[Buffer]:
    targets, sources, _ = plan
    groups = _groups(p, x, (up, down), [bias], plan, precision)
    pre = groups.empty(up.shape[-2] if save else 0)
    rows = _dispatch(groups, x, plan, up.shape[-2], outer=False)
    hidden = groups.activate(
        rows, Weight.of(up, sharers[0]), bias, pre if save else None, activation
    )
    out = groups.matmul(hidden, Weight.of(down, sharers[1]))
    return [emit_combine(p, out, weights, targets, sources), pre]


def backward(
    p: Program,
    up: Buffer,
    down: Buffer,
    ones: Buffer | None,
    dy: Buffer,
    x: Buffer,
    weights: Buffer,
    pre: Buffer,
    *plan: Buffer,
    activation: str,
    needs: Sequence[bool],
    is_spent: bool,
    keep: int = 0,
    spans: Buffer | None = None,
    sharers: tuple[int, int] = (1, 1),
    precision: str = "ieee",
) -> list[Buffer]:
    targets, sources, _ = plan
    groups = _groups(p, x, (up, down), [dy, pre], plan, precision, weights=weights, spans=spans)
    d_out = _dispatch(groups, dy, plan, down.shape[-1], outer=False)
    d_pre = pre if is_spent and groups.pulls_back_in_place else groups.empty(pre.shape[-1])
    hidden, shares = groups.pull_back(
        d_out, Weight.of(down, sharers[1]), weights, pre, d_pre, activation
    )
    dx = d_weights = d_up = d_bias = d_down = None
    if needs[4]:  # First, so that its operands are freed before the others are allocated.
        if isinstance(d_out, Dispatched):
            d_out = _dispatch(groups, dy, plan, down.shape[-1], outer=True)
        d_down = groups.outer(d_out, hidden, keep)
    if needs[1]:
        d_weights = emit_sum_shares(p, x, shares, targets, sources)
    if needs[0]:
        d_rows = groups.matmul(d_pre, Weight.of(up, sharers[0]).transposed())
        dx = emit_combine(p, d_rows, None, targets, sources)
    if needs[2]:
        d_up = groups.outer(d_pre, _dispatch(groups, x, plan, up.shape[-2], outer=True), keep)
    if ones:
        d_bias = groups.outer(d_pre, ones, keep)
    return [grad for grad in (dx, d_weights, d_up, d_bias, d_down) if grad]


def _groups(
    p: Program,
    x: Buffer,
    matrices: Sequence[Buffer],
    others: Sequence[Buffer | None],
    plan: Sequence[Buffer],
    precision: str,
    **for_backward: Buffer | None,
) -> Groups:
    args = p, plan[2], plan[1].shape[-1], x.dtype, precision
    if hopper.fits(p, [x, *others], matrices):
        return hopper.HopperGroups(*args, plan=plan, **for_backward)
    return Groups(*args)


def _dispatch(groups: Groups, x: Buffer, plan: Sequence[Buffer], width: int, outer: bool) -> Rows:
    if groups.copies_rows(width, outer):
        return emit_gather(groups.program, x, None, *plan[:2])
    return Dispatched(x, plan[1], plan[0].shape[-1])
