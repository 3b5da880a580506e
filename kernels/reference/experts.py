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

from puremoe.kernels.activations import ACTIVATIONS, GATED, activate
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.matmul import Batch, accumulator, add_outer, groups

_RUN_VALUES = 1 << 18

Matrices = Callable[[Batch, int], Tensor]


class _Run(NamedTuple):
    """Neighbouring groups. Their rows are numbered across batches."""

    rows: slice
    sizes: list[int]
    owners: list[tuple[Batch, int]]

    def matmul(self, a: Tensor, matrices: Matrices, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = a.new_empty(len(a), matrices(*self.owners[0]).shape[1])
        for owner, rows, result in self.each(a, out):
            # Naming the output also keeps autocast away: the layer has settled the dtype.
            torch.mm(rows, matrices(*owner), out=result)
        return out

    def add_outer(self, totals: Matrices, a: Tensor, b: Tensor) -> None:
        for owner, left, right in self.each(a, b):
            add_outer(totals(*owner), left, right)

    def each(self, a: Tensor, b: Tensor) -> Iterator[tuple[tuple[Batch, int], Tensor, Tensor]]:
        sizes = self.sizes
        return zip(self.owners, a.split_with_sizes(sizes), b.split_with_sizes(sizes), strict=True)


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
    _, tokens, scales = _by_row(weights, sources)
    inputs, ups, downs = x.flatten(0, -2), _matrices(up.mT), _matrices(down.mT)
    biases = None if bias is None else _matrices(bias[..., None, :])
    for run in _runs(offsets, sources.shape[-1], up):
        token, buffer = tokens[run.rows], saved.flatten(0, -2)[run.rows] if save else None
        pre = run.matmul(inputs.index_select(0, token), ups, buffer)
        if biases:
            for owner, rows in zip(run.owners, pre.split_with_sizes(run.sizes), strict=True):
                rows += biases(*owner)
        out = run.matmul(activate(pre, activation), downs)
        _add_rows(y, token, cast(out, y.dtype).mul_(scales[run.rows]))
    return cast(y, x.dtype), saved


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
    d_ups, d_biases, d_downs = (
        None if total is None else _matrices(total[..., None] if total is d_bias else total)
        for total in (d_up, d_bias, d_down)
    )
    assignments, tokens, scales = _by_row(weights, sources)
    inputs, cotangents, pres = (tensor.flatten(0, -2) for tensor in (x, dy, saved))
    ups, downs = _matrices(up), _matrices(down)
    for run in _runs(offsets, sources.shape[-1], up):
        token, scale, pre = tokens[run.rows], scales[run.rows], cast(pres[run.rows], dtype)
        d_out = cotangents.index_select(0, token)
        d_hidden = cast(run.matmul(d_out, downs), dtype)
        hidden, d_pre = _through_activation(pre, d_hidden * scale, activation)
        if d_weights is not None:
            d_weights.view(-1).index_copy_(0, assignments[run.rows], d_hidden.mul_(hidden).sum(-1))
        if d_downs:
            run.add_outer(d_downs, d_out, cast(hidden.mul_(scale), x.dtype))
        d_pre = cast(d_pre, x.dtype)
        if d_ups:
            run.add_outer(d_ups, d_pre, inputs.index_select(0, token))
        if d_biases:
            run.add_outer(d_biases, d_pre, x.new_ones(len(d_pre), 1))
        if dx is not None:
            _add_rows(dx, token, cast(run.matmul(d_pre, ups), dtype))
    grads = dx, d_weights, d_up, d_bias, d_down
    return [g if g is d_weights else cast(g, x.dtype) for g in grads if g is not None]


def _through_activation(pre: Tensor, g: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The hidden units, and the cotangent of ``pre``, in few passes. This overwrites ``g``."""
    f, gate, d_pre = ACTIVATIONS[GATED.get(activation, activation)], pre, g
    if activation in GATED:
        d_pre = torch.empty_like(pre)
        (gate, up), (d_gate, d_up) = pre.chunk(2, -1), d_pre.chunk(2, -1)
        hidden = f.value(gate)
        torch.mul(g, hidden, out=d_up)
        g, hidden = g.mul_(up), hidden.mul_(up)
    else:
        hidden, d_gate = f.value(pre), g
    if f.backward:
        f.backward(g, gate, grad_input=d_gate)
    else:
        torch.mul(g, f.slope(gate), out=d_gate)
    return hidden, d_pre


def _runs(offsets: Tensor, rows: int, up: Tensor) -> list[_Run]:
    runs: list[_Run] = []
    longest = _RUN_VALUES // max(up.shape[-2:])
    for batch, expert, span in groups(offsets):
        first = rows * int(ravel_multi_index(batch, offsets.shape[:-1])) if batch else 0
        start, stop = first + span.start, first + span.stop
        if not runs or runs[-1].rows.stop != start or stop - runs[-1].rows.start > longest:
            runs.append(_Run(slice(start, start), [], []))
        last = runs[-1] = runs[-1]._replace(rows=slice(runs[-1].rows.start, stop))
        last.sizes.append(stop - start)
        last.owners.append((batch, expert))
    return runs


def _matrices(weight: Tensor) -> Matrices:
    """Looks up a group's matrix in ``weight [..., E, m, n]``."""
    own, unbound = weight.ndim - 3, cache(lambda index: weight[index].unbind())
    return lambda batch, expert: unbound(batch[:own])[expert]


def _by_row(weights: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's assignment, token and routing weight, numbered across batches."""
    *batch, tokens, choices = weights.shape
    assignments = sources.clamp(min=0).long()
    if batch:
        firsts = torch.arange(math.prod(batch), device=sources.device) * (tokens * choices)
        assignments = (assignments + firsts.view(*batch, 1)).flatten()
    return assignments, assignments // choices, weights.flatten()[assignments, None]


def _add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    if total.is_cpu:
        total.flatten(0, -2).index_add_(0, index, rows)
    else:  # There index_add_ uses atomics, whose order varies from run to run.
        total.flatten(0, -2).index_put_((index,), rows, accumulate=True)
