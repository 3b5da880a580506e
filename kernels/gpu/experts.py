"""The fused expert layer; the twin of ``reference.experts``.

Tokens are gathered inside the products and the activation is an epilogue, so only the input and
the pre-activation outlive the forward pass.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels.activations import GATED
from puremoe.kernels.gpu import operands, permute, tiling
from puremoe.kernels.gpu.launch import cdiv
from puremoe.kernels.gpu.matmul import Gathered, Schedule, grouped_outer
from puremoe.kernels.gpu.tiles import products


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
    pre = x.new_empty((*sources.shape, up.shape[-2] if save else 0))
    if sources.numel() == 0:
        return x.new_zeros((*x.shape[:-1], down.shape[-2])), pre
    sources, width = sources.contiguous(), down.shape[-1]
    schedule = Schedule.of(offsets, sources.shape[-1], x.dtype)
    tiles = tiling.choose("activate", x.device, x.dtype, schedule.m, up.shape[-2])
    if activation in GATED:
        tiles = tiles._replace(n=tiles.n // 2)  # A gate and an up column make one hidden unit.
    hidden = x.new_empty((*sources.shape, width))
    schedule.launch(
        products.activate,
        tiles,
        _operand(x, _dispatched("activate", x, up.shape[-2], targets, sources), tiles),
        up,
        width,
        sources,
        *targets.shape[-2:],
        None if bias is None else _for_each_group(bias, offsets),
        pre if save else None,
        hidden,
        **_constants(activation),
    )
    return permute.combine(schedule.matmul(hidden, down), weights, targets, sources), pre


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
    pre: Tensor,
    activation: str,
    keep: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    if sources.numel() == 0:
        kept = (*x.shape[:keep], *up.shape[-3:-1])
        shapes = (*kept, x.shape[-1]), kept, (*kept[:-1], *down.shape[-2:])
        zeros = x.new_zeros(x.shape), weights.new_zeros(weights.shape), *map(x.new_zeros, shapes)
        return [grad for grad, need in zip(zeros, needs, strict=True) if need]
    dy, sources, offsets = dy.contiguous(), sources.contiguous(), offsets.contiguous()
    schedule = Schedule.of(offsets, sources.shape[-1], x.dtype)
    d_out = _dispatched("outer", dy, down.shape[-1], targets, sources)
    d_pre, scaled_hidden, d_weights = _pull_back(
        schedule, dy, d_out, weights, down, sources, pre, activation
    )
    dx = d_up = d_bias = d_down = None
    if needs[4]:
        d_down = grouped_outer(d_out, scaled_hidden, offsets, keep)
    del d_out, scaled_hidden
    if needs[0]:
        dx = permute.combine(schedule.matmul(d_pre, up.mT), None, targets, sources)
    if needs[2]:
        rows = _dispatched("outer", x, up.shape[-2], targets, sources)
        d_up = grouped_outer(d_pre, rows, offsets, keep)
    if needs[3]:
        d_bias = grouped_outer(d_pre, x.new_ones((*sources.shape, 1)), offsets, keep).squeeze(-1)
    grads = dx, d_weights if needs[1] else None, d_up, d_bias, d_down
    return [grad for grad in grads if grad is not None]


def _pull_back(
    schedule: Schedule,
    dy: Tensor,
    d_out: Tensor | Gathered,
    weights: Tensor,
    down: Tensor,
    sources: Tensor,
    pre: Tensor,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    width = down.shape[-1]
    tiles = tiling.choose("pull_back", dy.device, dy.dtype, schedule.m, width)
    d_pre, scaled_hidden = pre.new_empty(pre.shape), pre.new_empty((*sources.shape, width))
    shares = weights.new_zeros((cdiv(width, tiles.n), *weights.shape))
    schedule.launch(
        products.pull_back,
        tiles,
        _operand(dy, d_out, tiles),
        down.mT,
        width,
        sources,
        *weights.shape[-2:],
        weights.numel(),
        weights.contiguous(),
        pre.contiguous(),
        d_pre,
        scaled_hidden,
        shares,
        PIECE=tiles.piece,
        **_constants(activation),
    )
    return d_pre, scaled_hidden, shares.sum(0)


def _dispatched(
    job: str, x: Tensor, width: int, targets: Tensor, sources: Tensor
) -> Tensor | Gathered:
    if tiling.copies_rows(job, width):
        return permute.gather(x, None, targets, sources)
    return Gathered(x, sources, targets.shape[-1])


def _operand(x: Tensor, rows: Tensor | Gathered, tiles: tiling.Tiling) -> tuple[Any, int | None]:
    """The dispatched rows if the copy engine can read them, and otherwise the tokens to gather."""
    if tiles.tma and isinstance(rows, Tensor):
        operand, stride = operands.rows(rows, (tiles.m, tiles.k))
        if stride is None:
            return operand, None
    return operands.rows(x)


def _constants(activation: str) -> dict[str, Any]:
    return {"CURVE": GATED.get(activation, activation), "GATED": activation in GATED}


def _for_each_group(bias: Tensor, offsets: Tensor) -> Tensor:
    shared = [1] * (offsets.ndim + 1 - bias.ndim)
    spread = bias.reshape(*bias.shape[:-2], *shared, *bias.shape[-2:])
    return spread.expand(*offsets.shape[:-1], -1, -1).contiguous()
