"""The experts' two passes, composed of the five bilinear operations.

Given primitives, they have derivatives of any order. Given kernels, they serve wherever a kind of
weight has nothing fused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.activations import parse
from puremoe.kernels.precision import cast
from puremoe.kernels.reference.experts import Backward, Experts

Gradients = Sequence[Callable[[], Tensor]]  # Each is computed only if it is needed.


class Bilinear(NamedTuple):
    """With the arguments of those in ``permute`` and ``matmul``."""

    gather: Callable[..., Tensor]
    combine: Callable[..., Tensor]
    row_dot: Callable[..., Tensor]
    matmul: Callable[..., Tensor]
    outer: Callable[..., Tensor]


class AllRows:
    """The operations, on the plan of ``a``. A spare row gets zeros, and gives nothing."""

    def __init__(self, ops: Bilinear, a: Experts) -> None:
        self.ops, self.a, self.plan, self.offsets = ops, a, (a.targets, a.sources), a.offsets

    def of_tokens(self, x: Tensor) -> Tensor:
        return self.ops.gather(x, None, *self.plan)

    def of_choices(self, weights: Tensor) -> Tensor:
        return self.ops.gather(ones(weights.shape[:-1], weights), weights, *self.plan)

    def of_experts(self, bias: Tensor) -> Tensor:
        return self.times(ones(self.a.sources.shape, bias), bias[..., None])

    def to_tokens(self, rows: Tensor, scale: Tensor | None = None) -> Tensor:
        return cast(self.ops.combine(rows, scale, *self.plan), self.a.x.dtype)

    def to_choices(self, column: Tensor) -> Tensor:
        return self.ops.row_dot(ones(self.a.weights.shape[:-1], column), column, *self.plan)

    def times(self, rows: Tensor, weight: Any) -> Tensor:
        return self.ops.matmul(cast(rows, self.a.x.dtype), weight, self.offsets)

    def outer(self, a: Tensor, b: Tensor, keep: int) -> Tensor:
        return self.ops.outer(cast(a, self.a.x.dtype), cast(b, self.a.x.dtype), self.offsets, keep)

    def biased(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return rows if bias is None else rows + self.of_experts(bias)


class Matrix:
    """A weight's three products. Other kinds of weight override them."""

    def __init__(self, rows: AllRows, weight: Any) -> None:
        self.rows, self.weight = rows, weight

    def forward(self, x: Tensor) -> Tensor:
        return self.rows.times(x, self.weight)

    def backward(self, g: Tensor) -> Tensor:
        return self.rows.times(g, self.weight.mT)

    def gradients(self, g: Tensor, x: Tensor, keep: int) -> Gradients:
        """That of the weight, and then those of any further parameters."""
        return [lambda: self.rows.outer(g, x, keep)]


def forward(up: Matrix, down: Matrix) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activations."""
    rows, a, pre = up.rows, up.rows.a, pre_activations(up)
    hidden = cast(parse(a.activation).at(pre)[0], pre.dtype)
    return rows.to_tokens(rows.biased(down.forward(hidden), a.down_bias), a.weights), pre


def pre_activations(up: Matrix) -> Tensor:
    """Whatever is to be differentiated needs these anew: the saved ones are constants."""
    return up.rows.biased(up.forward(up.rows.of_tokens(up.rows.a.x)), up.rows.a.up_bias)


def backward(up: Matrix, down: Matrix, b: Backward) -> list[Tensor]:
    """``b.needs`` goes on to the further parameters of ``up``, and then of ``down``."""
    rows, a, f = up.rows, b.of, parse(b.of.activation)
    (hidden, *slopes), scale, d_out = (
        f.at(b.pre, 1),
        rows.of_choices(a.weights),
        rows.of_tokens(b.d_y),
    )
    d_hidden = cast(down.backward(d_out), hidden.dtype)
    d_pre = cast(f.join([scale * d_hidden * slope for slope in slopes]), a.x.dtype)
    d_up, *of_up = up.gradients(d_pre, rows.of_tokens(a.x), b.keep)
    d_down, *of_down = down.gradients(d_out, cast(scale * hidden, a.x.dtype), b.keep)

    def d_weights() -> Tensor:
        dots = (d_hidden * hidden).sum(-1, keepdim=True)
        if a.down_bias is not None:
            dots = dots + (cast(d_out, dots.dtype) * rows.of_experts(a.down_bias)).sum(-1, True)
        return rows.to_choices(dots)

    grads = (
        *(lambda: rows.to_tokens(up.backward(d_pre)), d_weights),
        *(d_up, lambda: rows.outer(d_pre, torch.ones_like(scale), b.keep).squeeze(-1)),
        *(d_down, lambda: rows.outer(d_out, scale, b.keep).squeeze(-1), *of_up, *of_down),
    )
    return [grad() for grad, need in zip(grads, b.needs, strict=True) if need]


def ones(shape: Sequence[int], like: Tensor) -> Tensor:
    """One column."""
    return torch.ones((*shape, 1), dtype=like.dtype, device=like.device)
