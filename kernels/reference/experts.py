"""Dispatch, both products and combine, a run of experts at a time.

A run has few enough rows to stay in the cache. Only the products loop over its experts, so many
small experts cost little Python.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from numpy import ravel_multi_index
from torch import Tensor

from puremoe.kernels import gram
from puremoe.kernels.activations import parse
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.matmul import Batch, accumulator, add_outer, groups, no_squares

_RUN_VALUES = 1 << 18

Matrices = Callable[[Batch, int], Tensor]


class Experts(NamedTuple):
    """The weights' batch axes are the first few of the others'."""

    x: Tensor  # [T, D]
    weights: Tensor  # [T, K], in at least float32.
    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    targets: Tensor
    sources: Tensor
    offsets: Tensor
    activation: str  # For ``activations.parse``.
    save: bool = False  # Whether to return the pre-activations, or none of their columns.


class Backward(NamedTuple):
    of: Experts
    d_y: Tensor
    pre: Tensor
    keep: int
    needs: Sequence[int]  # The gradients of the first six operands; of a matrix, maybe SQUARES.


class Run(NamedTuple):
    """Neighbouring groups. Their rows are numbered across batches."""

    rows: slice
    sizes: list[int]
    owners: list[tuple[Batch, int]]

    def matmul(self, a: Tensor, weight: Matrices, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = a.new_empty(len(a), weight(*self.owners[0]).shape[1])
        for owner, rows, result in self.each(a, out):
            # Naming the output also keeps autocast away: the layer has settled the dtype.
            torch.mm(rows, weight(*owner), out=result)
        return out

    def add_bias(self, a: Tensor, biases: Matrices | None) -> Tensor:
        for owner, rows, _ in self.each(a, a) if biases else ():
            rows += biases(*owner)  # type: ignore[misc]
        return a

    def each(self, a: Tensor, b: Tensor) -> Iterator[tuple[tuple[Batch, int], Tensor, Tensor]]:
        sizes = self.sizes
        return zip(self.owners, a.split_with_sizes(sizes), b.split_with_sizes(sizes), strict=True)


class Sum:
    """The gradient of a matrix or a bias, to which each group adds its ``a.T @ b``."""

    def __init__(self, a: Experts, weight: Tensor, keep: int) -> None:
        x, up = a.x, a.up
        shape, self.dtype = (*x.shape[:keep], *weight.shape[up.ndim - 3 :]), x.dtype
        self.total = accumulator(x, shape, summed=x.ndim - 2 > keep)
        self.of = matrices(self.total if weight.ndim == up.ndim else self.total[..., None, :])

    def add(self, run: Run, a: Tensor, b: Tensor) -> None:
        for owner, left, right in run.each(a, b):
            add_outer(self.of(*owner), left, right)

    def result(self) -> Tensor:
        return cast(self.total, self.dtype)


class _Squares:
    """The sum of that product's squares, for each group."""

    def __init__(self, b: Backward) -> None:
        self.total = no_squares(b.of.offsets)

    def add(self, run: Run, a: Tensor, b: Tensor) -> None:
        for (batch, expert), left, right in run.each(a, b):
            self.total[(*batch, expert)] = gram.squares(left, right)

    def result(self) -> Tensor:
        return self.total


def forward(a: Experts) -> tuple[Tensor, Tensor]:
    """The layer's output, and the rows' pre-activations."""
    x = a.x
    y = x.new_zeros((*x.shape[:-1], a.down.shape[-2]), dtype=wide(x.dtype))
    saved = x.new_empty((*a.sources.shape, a.up.shape[-2] if a.save else 0))
    _, tokens, scales = by_row(a.weights, a.sources)
    inputs, ups, downs = x.flatten(0, -2), matrices(a.up.mT), matrices(a.down.mT)
    up_biases, down_biases = _rows(a.up_bias), _rows(a.down_bias)
    for run in runs(a.offsets, a.sources.shape[-1], a.up):
        token, buffer = tokens[run.rows], saved.flatten(0, -2)[run.rows] if a.save else None
        pre = run.add_bias(run.matmul(inputs.index_select(0, token), ups, buffer), up_biases)
        hidden = cast(parse(a.activation).at(pre)[0], x.dtype)
        out = run.add_bias(run.matmul(hidden, downs), down_biases)
        add_rows(y, token, cast(out, y.dtype).mul_(scales[run.rows]))
    return cast(y, x.dtype), saved


def backward(b: Backward) -> list[Tensor]:
    """The gradients that are needed. A weight's is summed over all but ``keep`` batch axes."""
    a, x = b.of, b.of.x
    dtype, activation = wide(x.dtype), parse(a.activation)
    dx = x.new_zeros(x.shape, dtype=dtype) if b.needs[0] else None
    d_weights = a.weights.new_zeros(a.weights.shape) if b.needs[1] else None
    d_ups, d_up_biases, d_downs, d_down_biases = totals = [
        None
        if p is None or not need
        else _Squares(b)
        if need == gram.SQUARES
        else Sum(a, p, b.keep)
        for p, need in zip(a[2:6], b.needs[2:], strict=True)
    ]
    assignments, tokens, scales = by_row(a.weights, a.sources)
    inputs, cotangents, pres = (tensor.flatten(0, -2) for tensor in (x, b.d_y, b.pre))
    ups, downs = matrices(a.up), matrices(a.down)
    down_biases = None if a.down_bias is None else matrices(cast(a.down_bias, dtype)[..., None])
    for run in runs(a.offsets, a.sources.shape[-1], a.up):
        token, scale = tokens[run.rows], scales[run.rows]
        d_out = cotangents.index_select(0, token)
        d_hidden = cast(run.matmul(d_out, downs), dtype)
        (hidden, *slopes), pulled = activation.at(pres[run.rows], 1), d_hidden * scale
        d_pre = activation.join([pulled * slope for slope in slopes])
        if d_weights is not None:
            dots = d_hidden.mul_(hidden).sum(-1)
            if down_biases:
                dots += run.matmul(cast(d_out, dtype), down_biases)[:, 0]
            d_weights.view(-1).index_copy_(0, assignments[run.rows], dots)
        if d_downs:
            d_downs.add(run, d_out, cast(hidden * scale, x.dtype))
        if d_down_biases:
            d_down_biases.add(run, scale, d_out)
        d_pre = cast(d_pre, x.dtype)
        if d_ups:
            d_ups.add(run, d_pre, inputs.index_select(0, token))
        if d_up_biases:
            d_up_biases.add(run, x.new_ones(len(d_pre), 1), d_pre)
        if dx is not None:
            add_rows(dx, token, cast(run.matmul(d_pre, ups), dtype))
    per_token = None if dx is None else cast(dx, x.dtype), d_weights
    return [*(g for g in per_token if g is not None), *(x.result() for x in totals if x)]


def runs(offsets: Tensor, rows: int, up: Tensor) -> list[Run]:
    found: list[Run] = []
    longest = _RUN_VALUES // max(up.shape[-2:])
    for batch, expert, span in groups(offsets):
        first = rows * int(ravel_multi_index(batch, offsets.shape[:-1])) if batch else 0
        start, stop = first + span.start, first + span.stop
        if not found or found[-1].rows.stop != start or stop - found[-1].rows.start > longest:
            found.append(Run(slice(start, start), [], []))
        last = found[-1] = found[-1]._replace(rows=slice(found[-1].rows.start, stop))
        last.sizes.append(stop - start)
        last.owners.append((batch, expert))
    return found


def matrices(weight: Tensor) -> Matrices:
    """Looks up a group's matrix in ``weight [..., E, m, n]``."""
    own, unbound = weight.ndim - 3, cache(lambda index: weight[index].unbind())
    return lambda batch, expert: unbound(batch[:own])[expert]


def _rows(bias: Tensor | None) -> Matrices | None:
    return None if bias is None else matrices(bias[..., None, :])


def by_row(weights: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's assignment, token and routing weight, numbered across batches."""
    *batch, tokens, choices = weights.shape
    assignments = sources.clamp(min=0).long()
    if batch:
        firsts = torch.arange(math.prod(batch), device=sources.device) * (tokens * choices)
        assignments = (assignments + firsts.view(*batch, 1)).flatten()
    return assignments, assignments // choices, weights.flatten()[assignments, None]


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    if total.is_cpu:
        total.flatten(0, -2).index_add_(0, index, rows)
    else:  # There index_add_ uses atomics, whose order varies from run to run.
        total.flatten(0, -2).index_put_((index,), rows, accumulate=True)
