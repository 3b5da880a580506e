"""The optimizer's arithmetic in plain torch. It is also the form that gets differentiated."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import Columns, Table, dtypes


class Rule(NamedTuple):
    """What a step knows before it runs."""

    settings: list[int]  # Each leaf's pair of rate and decay; empty if there is only one pair.
    decoupled: bool
    bias_correction: bool


def update(table: Table, hyper: Tensor, count: Tensor, rule: Rule) -> None:
    rule = rule._replace(settings=table.rows["setting"].tolist())
    outputs = zip(*filter(None, table.outputs), strict=True)
    for leaf, results in zip(outputs, updated(table.inputs, hyper, count, rule), strict=True):
        for x, result in zip(leaf, results, strict=True):
            x.copy_(result)


def sum_squares(table: Table) -> Tensor:
    return summed_squares(table.inputs[0], len(table.batch))


def summed_squares(grads: Sequence[Tensor], batch_axes: int) -> Tensor:
    def one(g: Tensor) -> Tensor:
        # An overflowed gradient counts as a constant, so that skipping its step leaves no NaN.
        g = torch.where(g.isfinite(), g, g.detach()).double()
        return g.square().unsqueeze(-1).flatten(batch_axes).sum(-1)

    return reduce(torch.add, map(one, grads))


def updated(inputs: Columns, hyper: Tensor, count: Tensor, rule: Rule) -> Iterator[list[Tensor]]:
    """For each leaf, its new parameter and whatever state it has.

    ``hyper`` holds b1, b2, eps, the gradients' factor and whether to skip, then a rate and a
    weight decay for each setting. Without ``nu`` the step is SGD's, with b1 as its momentum.
    """
    grads, params, mu, nu, residual = inputs
    wide = torch.float64 if torch.float64 in dtypes(inputs)[1:] else torch.float32
    device = params[0].device
    b1, b2, eps, grad_scale, skip, *pairs = hyper.to(device).unbind(-1)
    t = count.to(device, torch.float64) + 1
    c1, c2 = (1 - b**t if rule.bias_correction else torch.ones_like(b) for b in (b1, b2))
    common = [x.to(wide) for x in (b1, 1 - b1, c1, b2, 1 - b2, c2, eps, grad_scale, skip)]

    for i, (g, p) in enumerate(zip(grads, params, strict=True)):
        at = 2 * rule.settings[i] if rule.settings else 0
        shape = count.shape + (1,) * (p.ndim - count.ndim)
        b1, a1, c1, b2, a2, c2, eps, grad_scale, skip, lr, decay = (
            x.to(wide).reshape(shape) for x in (*common, *pairs[at : at + 2])
        )
        skip = skip != 0
        w = p.to(wide) + residual[i].to(device, wide) if residual else p.to(wide)
        direction = g = torch.where(skip, 0, g.to(wide)) * grad_scale
        if not rule.decoupled:
            direction = g = g + decay * w
        state = []
        if nu:
            m = b1 * mu[i].to(device, wide) + a1 * g
            v = b2 * nu[i].to(device, wide) + a2 * g * g
            direction, state = m / c1 / (root(v) / c2.sqrt() + eps), [m, v]
        elif mu:
            direction = b1 * mu[i].to(device, wide) + g
            state = [direction]
        w = w - lr * (direction + decay * w if rule.decoupled else direction)
        rounded = w.to(p.dtype)
        new = [rounded, *state, w - rounded.to(wide)] if residual else [rounded, *state]
        old = [column[i] for column in inputs[1:] if column]
        yield [
            torch.where(skip.to(x.device), x, y.to(x.device, x.dtype))
            for x, y in zip(old, new, strict=True)
        ]


def root(x: Tensor) -> Tensor:
    """The square root, with derivative zero where it has no finite one: at 0, infinity and NaN."""
    is_regular = (x > 0) & x.isfinite()
    return torch.where(is_regular, torch.where(is_regular, x, 1).sqrt(), x.detach())
