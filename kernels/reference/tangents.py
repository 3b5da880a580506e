"""The tangents of the experts' forward and backward pass. A ``t_`` names one, and ``None`` is zero.

The formulas are written once, over ``Rows``. Here those are runs that stay in the cache; for a
third derivative, ``pure`` passes all the rows as primitives.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from puremoe.kernels.activations import parse
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference import experts
from puremoe.kernels.reference.experts import Experts

Pairs = list[tuple[Tensor, Tensor]]


class Tangent(NamedTuple):
    """A direction in the first six operands. Each has its operand's shape."""

    of: Experts
    t_x: Tensor | None
    t_weights: Tensor
    t_up: Tensor | None
    t_up_bias: Tensor | None  # Only with one of ``t_x`` and ``t_up``.
    t_down: Tensor | None
    t_down_bias: Tensor | None
    pre: Tensor


class Curvature(NamedTuple):
    along: Tangent
    d_y: Tensor
    t_d_y: Tensor | None
    keep: int
    needs: Sequence[int]  # As for the backward pass, but never SQUARES.


class Rows(Protocol):
    """Some rows of a plan, such as ``composed.AllRows``. ``Tangent.pre`` has just those."""

    def of_tokens(self, x: Tensor) -> Tensor: ...
    def of_choices(self, weights: Tensor) -> Tensor: ...  # One column.
    def of_experts(self, bias: Tensor) -> Tensor: ...
    def times(self, rows: Tensor, weight: Tensor) -> Tensor: ...  # As ``grouped_matmul``.


def output_rows(rows: Rows, t: Tangent) -> Tensor:
    """Summed for each token, these are the output's tangent."""
    a, (scale, t_scale), (hidden, t_hidden) = t.of, _scales(rows, t), _units(rows, t, 1)[0]
    t_scaled = _sum_of_products((t_scale, hidden), (scale, t_hidden))
    terms = present((t_scaled, a.down), (scale * hidden, t.t_down))
    biases = present((t_scale, a.down_bias), (scale, t.t_down_bias))
    return reduce(add, [_times(rows, terms), *(w * rows.of_experts(x) for w, x in biases)])


def gradient_rows(rows: Rows, c: Curvature) -> list[Callable[[], Any]]:
    """For each of the six gradients, what its tangent is summed from.

    That is rows for ``x``, one column for ``weights``, and for the others pairs to take outer
    products of; a bias's second factor is one column.
    """
    t, a = c.along, c.along.of
    (scale, t_scale), ((hidden, t_hidden), *slopes) = _scales(rows, t), _units(rows, t, 2)
    d_out, t_d_out = (None if x is None else rows.of_tokens(x) for x in (c.d_y, c.t_d_y))
    down, t_down, up, t_up = (_transposed(x) for x in (a.down, t.t_down, a.up, t.t_up))
    g = _times(rows, present((d_out, down)))
    t_g = _times(rows, present((t_d_out, down), (d_out, t_down)))
    pulled, t_pulled = scale * g, _sum_of_products((t_scale, g), (scale, t_g))
    join = parse(a.activation).join
    d_pre = join([pulled * slope for slope, _ in slopes])
    t_d_pre = join([_sum_of_products((t_pulled, s), (pulled, t_s)) for s, t_s in slopes])

    def dots() -> Tensor:
        biases = present((t_d_out, a.down_bias), (d_out, t.t_down_bias))
        pairs = present((t_g, hidden), (g, t_hidden))
        pairs += [(cast(x, scale.dtype), rows.of_experts(bias)) for x, bias in biases]
        return sum([(x * y).sum(-1, keepdim=True) for x, y in pairs], torch.zeros_like(scale))

    def of_down() -> Pairs:
        t_scaled = _sum_of_products((t_scale, hidden), (scale, t_hidden))
        return present((d_out, t_scaled), (t_d_out, scale * hidden))

    return [
        lambda: _times(rows, present((t_d_pre, up), (d_pre, t_up))),
        dots,
        lambda: [(y, rows.of_tokens(x)) for y, x in present((t_d_pre, a.x), (d_pre, t.t_x))],
        lambda: [(t_d_pre, scale.new_ones(scale.shape))],
        of_down,
        lambda: present((d_out, t_scale), (t_d_out, scale)),
    ]


def _scales(rows: Rows, t: Tangent) -> tuple[Tensor, Tensor]:
    return rows.of_choices(t.of.weights), rows.of_choices(t.t_weights)


def _units(rows: Rows, t: Tangent, order: int) -> list[tuple[Tensor, Tensor | None]]:
    """The hidden units and, to the second order, their slopes; each with its tangent."""
    a, f = t.of, parse(t.of.activation)
    found, count = f.at(t.pre, order), 1 + (order - 1) * f.parts
    terms = [(rows.of_tokens(x), up) for x, up in present((t.t_x, a.up), (a.x, t.t_up))]
    if (t_pre := _times(rows, terms)) is None:
        return [(x, None) for x in found[:count]]
    moved = f.split(t_pre if t.t_up_bias is None else t_pre + rows.of_experts(t.t_up_bias))
    return [
        (x, _sum_of_products(*zip(found[1 + i * f.parts :], moved, strict=False)))
        for i, x in enumerate(found[:count])
    ]


def _transposed(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.mT


def present(*pairs: tuple[Any, Any]) -> list[tuple[Any, Any]]:
    return [(a, b) for a, b in pairs if a is not None and b is not None]


def _sum_of_products(*pairs: tuple[Any, Any]) -> Tensor:
    return reduce(add, [a * b for a, b in present(*pairs)])


def _times(rows: Rows, terms: Pairs) -> Any:
    products = [cast(rows.times(cast(x, w.dtype), w), wide(w.dtype)) for x, w in terms]
    return reduce(add, products) if products else None


class _InRun:
    def __init__(self, run: experts.Run, t: Tangent, assignments: Tensor) -> None:
        self.run, self.t = run, t._replace(pre=t.pre.flatten(0, -2)[run.rows])
        self.assignments = assignments[run.rows]
        self.tokens = self.assignments // t.of.weights.shape[-1]

    def of_tokens(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2).index_select(0, self.tokens)

    def of_choices(self, weights: Tensor) -> Tensor:
        return weights.flatten()[self.assignments, None]

    def of_experts(self, bias: Tensor) -> Tensor:
        return self.times(bias.new_ones(len(self.tokens), 1), bias[..., None])

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self.run.matmul(rows, experts.matrices(weight.mT))


def _in_runs(t: Tangent) -> Any:
    a, assignments = t.of, experts.by_row(t.of.weights, t.of.sources)[0]
    return (_InRun(x, t, assignments) for x in experts.runs(a.offsets, a.sources.shape[-1], a.up))


def tangent(t: Tangent) -> Tensor:
    x = t.of.x
    t_y = x.new_zeros((*x.shape[:-1], t.of.down.shape[-2]), dtype=wide(x.dtype))
    for rows in _in_runs(t):
        experts.add_rows(t_y, rows.tokens, output_rows(rows, rows.t))
    return cast(t_y, x.dtype)


def curvature(c: Curvature) -> list[Tensor]:
    a = c.along.of
    totals: list[Any] = [
        x.new_zeros(x.shape, dtype=wide(x.dtype)) if i < 2 else experts.Sum(a, x, c.keep)
        for i, x in enumerate(a[:6])
        if c.needs[i] and x is not None
    ]
    wanted = [i for i, need in enumerate(c.needs) if need]
    for rows in _in_runs(c.along):
        found = gradient_rows(rows, c._replace(along=rows.t))
        for i, total in zip(wanted, totals, strict=True):
            if i == 0:
                experts.add_rows(total, rows.tokens, found[i]())
            elif i == 1:
                total.view(-1).index_copy_(0, rows.assignments, found[i]()[:, 0])
            for left, right in found[i]() if i > 1 else ():
                total.add(rows.run, *((right, left) if i % 2 else (left, right)))
    return [
        x.result() if i > 1 else cast(x, (a.x, a.weights)[i].dtype)
        for i, x in zip(wanted, totals, strict=True)
    ]
