"""The fused experts; the twin of ``reference.experts``."""

from typing import Any

from torch import Tensor

from puremoe.kernels import spent
from puremoe.kernels.gpu import merging, operands
from puremoe.kernels.runtime.runner import program

_forward, _backward = program(merging.forward), program(merging.backward)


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
