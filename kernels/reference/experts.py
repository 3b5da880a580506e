"""Dispatch, both products and combine, one expert at a time so that its rows stay in the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels.activations import activate, pull_back
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.matmul import accumulator, add_outer, groups


def forward(
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    bias: Tensor | None,
    down: Tensor,
    targets: Tensor,
    sources: Tensor,
    offsets: Tensor,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the rows' pre-activations (none of their columns unless ``save``)."""
    y = x.new_zeros((*x.shape[:-1], down.shape[-2]), dtype=wide(x.dtype))
    saved = x.new_empty((*sources.shape, up.shape[-2] if save else 0))
    tokens, scales = _by_row(weights, sources)
    for batch, expert, span in groups(offsets):
        e, rows = (*batch[: up.ndim - 3], expert), (*batch, span)
        token = tokens[rows]
        pre = _matmul(x[batch].index_select(0, token), up[e].T, saved[rows] if save else None)
        if bias is not None:
            pre += bias[e]
        out = _matmul(activate(pre, activation), down[e].T)
        _add_rows(y[batch], token, out.to(y.dtype).mul_(scales[rows]))
    return y.to(x.dtype), saved


def backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    bias: Tensor | None,
    down: Tensor,
    targets: Tensor,
    sources: Tensor,
    offsets: Tensor,
    saved: Tensor,
    activation: str,
    keep: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients that are needed, out of those of ``x, weights, up, bias, down``.

    The last three are summed over all but the first ``keep`` batch axes.
    """
    own, dtype = up.ndim - 3, wide(x.dtype)
    dx = x.new_zeros(x.shape, dtype=dtype) if needs[0] else None
    d_weights = weights.new_zeros(weights.shape) if needs[1] else None
    d_up, d_bias, d_down = (
        accumulator(x, (*x.shape[:keep], *p.shape[own:]), summed=x.ndim - 2 > keep)
        if need and p is not None
        else None
        for p, need in zip((up, bias, down), needs[2:], strict=True)
    )
    tokens, scales = _by_row(weights, sources)
    for batch, expert, span in groups(offsets):
        e, kept, rows = (*batch[:own], expert), (*batch[:keep], expert), (*batch, span)
        token, scale, pre = tokens[rows], scales[rows], saved[rows].to(dtype)
        d_out = dy[batch].index_select(0, token)
        hidden, d_hidden = activate(pre, activation), _matmul(d_out, down[e]).to(dtype)
        if d_weights is not None:
            d_weights[batch].view(-1)[sources[rows]] = (d_hidden * hidden).sum(-1)
        if d_down is not None:
            add_outer(d_down[kept], d_out, hidden.mul_(scale).to(x.dtype))
        d_pre = pull_back(d_hidden.mul_(scale), pre, activation).to(x.dtype)
        if d_up is not None:
            add_outer(d_up[kept], d_pre, x[batch].index_select(0, token))
        if d_bias is not None:
            d_bias[kept] += d_pre.sum(0)
        if dx is not None:
            _add_rows(dx[batch], token, _matmul(d_pre, up[e]).to(dtype))
    grads = dx, d_weights, d_up, d_bias, d_down
    return [g if g is d_weights else g.to(x.dtype) for g in grads if g is not None]


def _by_row(weights: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token and routing weight."""
    assignments = sources.clamp(min=0).long()
    return assignments // weights.shape[-1], weights.flatten(-2).gather(-1, assignments)[..., None]


def _matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    # Naming the output keeps autocast away: the dtype was settled at the layer's entry.
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]) if out is None else out)


def _add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    if total.is_cpu:
        total.index_add_(0, index, rows)
    else:  # There index_add_ uses atomics, whose order varies if a token names an expert twice.
        total.index_put_((index,), rows, accumulate=True)
