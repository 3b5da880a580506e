"""The fused expert layer; the twin of ``reference.experts``.

Tokens are gathered inside the products and the activation is an epilogue, so only the input and
the pre-activation outlive the forward pass.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels import spent
from puremoe.kernels.gpu import hopper, operands
from puremoe.kernels.gpu.permute import combine_step, gather_step, sum_shares_step
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Weight
from puremoe.kernels.gpu.program import Buffer, Program
from puremoe.kernels.gpu.runner import program


def forward(
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    bias: Tensor | None,
    down: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    *plan, activation, save = rest
    if plan[1].numel() == 0:
        pre = x.new_empty((*plan[1].shape, up.shape[-2] if save else 0))
        return x.new_zeros((*x.shape[:-1], down.shape[-2])), pre
    batch = x.shape[:-2]
    if bias is not None:  # One row for each group.
        spread = bias.reshape(*bias.shape[:-2], *[1] * (x.ndim - bias.ndim), *bias.shape[-2:])
        bias = spread.expand(*batch, -1, -1).contiguous()
    (up, up_sharers), (down, down_sharers) = operands.stack(up, batch), operands.stack(down, batch)
    results = _forward(
        *(up, bias, down),
        *map(Tensor.contiguous, (x, weights, *plan)),
        sharers=(up_sharers, down_sharers),
        activation=activation,
        save=save,
        precision=operands.precision(x),
    )
    return (*results,)


def backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    bias: Tensor | None,
    down: Tensor,
    *rest: Any,
) -> list[Tensor]:
    *plan, pre, activation, keep, needs = rest
    if plan[1].numel() == 0:
        kept = (*x.shape[:keep], *up.shape[-3:-1])
        shapes = (*kept, x.shape[-1]), kept, (*kept[:-1], *down.shape[-2:])
        zeros = x.new_zeros(x.shape), weights.new_zeros(weights.shape), *map(x.new_zeros, shapes)
        return [grad for grad, need in zip(zeros, needs, strict=True) if need]
    batch = x.shape[:-2]
    (up, up_sharers), (down, down_sharers) = (
        operands.stack(w, batch, transposed=True) for w in (up, down)
    )
    grads = _backward(
        *(up, down, x.new_ones((*plan[1].shape, 1)) if needs[3] else None),
        *map(Tensor.contiguous, (dy, x, weights, pre, *plan)),
        sharers=(up_sharers, down_sharers),
        activation=activation,
        keep=keep,
        needs=(*needs,),
        is_spent=spent.claim(pre),
        precision=operands.precision(x),
    )
    if needs[3]:  # The bias's gradient is that of a weight whose input is all ones.
        grads[sum(needs[:3])].squeeze_(-1)
    return grads


@program
def _forward(
    p: Program,
    up: Buffer,
    bias: Buffer | None,
    down: Buffer,
    x: Buffer,
    weights: Buffer,
    *plan: Buffer,
    sharers: tuple[int, int],
    activation: str,
    save: bool,
    precision: str,
) -> list[Buffer]:
    targets, sources, _ = plan
    groups = _groups(p, x, (up, down), [bias], plan, precision)
    pre = groups.empty(up.shape[-2] if save else 0)
    rows = _dispatch(groups, x, plan, up.shape[-2], outer=False)
    hidden = groups.activate(
        rows, Weight.of(up, sharers[0]), bias, pre if save else None, activation
    )
    out = groups.matmul(hidden, Weight.of(down, sharers[1]))
    return [combine_step(p, out, weights, targets, sources), pre]


@program
def _backward(
    p: Program,
    up: Buffer,
    down: Buffer,
    ones: Buffer | None,
    dy: Buffer,
    x: Buffer,
    weights: Buffer,
    pre: Buffer,
    *plan: Buffer,
    sharers: tuple[int, int],
    activation: str,
    keep: int,
    needs: Sequence[bool],
    is_spent: bool,
    precision: str,
) -> list[Buffer]:
    targets, sources, _ = plan
    groups = _groups(p, x, (up, down), [dy, pre], plan, precision, weights)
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
        d_weights = sum_shares_step(p, x, shares, targets, sources)
    if needs[0]:
        d_rows = groups.matmul(d_pre, Weight.of(up, sharers[0]).transposed())
        dx = combine_step(p, d_rows, None, targets, sources)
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
    weights: Buffer | None = None,
) -> Groups:
    args = p, plan[2], plan[1].shape[-1], x.dtype, precision
    if hopper.fits(p, [x, *others], matrices):
        return hopper.HopperGroups(*args, plan=plan, weights=weights)
    return Groups(*args)


def _dispatch(groups: Groups, x: Buffer, plan: Sequence[Buffer], width: int, outer: bool) -> Rows:
    if groups.copies_rows(width, outer):
        return gather_step(groups.program, x, None, *plan[:2])
    return Dispatched(x, plan[1], plan[0].shape[-1])
