"""The tangents of the experts' two passes, as primitives. All second derivatives are made of them.

Whatever lies beyond runs the same formulas on the bilinear primitives.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import cast
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.tangents import Curvature, Tangent, gradient_rows, output_rows
from puremoe.pure import internals
from puremoe.pure.ops.affine import affine, ones_for
from puremoe.pure.ops.fused import spread, vjp_through
from puremoe.pure.ops.matmul import matmul_p, outer_p
from puremoe.pure.ops.operands import flat, packer, signature
from puremoe.pure.ops.permute import combine_p, gather_p, row_dot_p
from puremoe.pure.primitive import Operation, fold_batch, primitive

_FIRST = len(Experts._fields)  # The place of the first tangent.
_RANKS = {at + i: rank for at in (2, _FIRST + 2) for i, rank in enumerate((3, 2, 3, 2))}
_pack, _pack_curvature = packer(Tangent), packer(Curvature)


def direction(a: Experts, tangents: Sequence[Any], pre: Tensor) -> Tangent:
    """With the few zeros filled in that spare the kernels their rarest cases."""
    t_x, t_weights, t_up, t_up_bias, *others = tangents
    if t_x is None and t_up is None and t_up_bias is not None:
        t_x = torch.zeros_like(a.x)
    t_weights = torch.zeros_like(a.weights) if t_weights is None else t_weights
    return Tangent._make((a, t_x, t_weights, t_up, t_up_bias, *others, pre))


class _AllRows:
    def __init__(self, a: Experts) -> None:
        self.plan, self.offsets = (a.targets, a.sources), a.offsets
        # The saved ones have no derivatives.
        self.pre = affine(self.of_tokens(a.x), a.up, a.up_bias, a.offsets)

    def of_tokens(self, x: Tensor) -> Tensor:
        return gather_p(x, None, *self.plan)

    def of_choices(self, weights: Tensor) -> Tensor:
        return gather_p(ones_for(weights), weights, *self.plan)

    def of_experts(self, bias: Tensor) -> Tensor:
        return self.times(ones_for(self.pre), bias[..., None])

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return matmul_p(rows, weight, self.offsets)


def _unfused_tangent(*args: Any) -> Tensor:
    t = _pack(args)
    rows = _AllRows(t.of)
    return cast(combine_p(output_rows(rows, t), None, *rows.plan), t.of.x.dtype)


def _unfused_curvature(*args: Any) -> list[Tensor]:
    c = _pack_curvature(args)
    a, rows = c.along.of, _AllRows(c.along.of)

    def total(i: int, found: Any) -> Tensor:
        if i == 0:
            return cast(combine_p(found, None, *rows.plan), a.x.dtype)
        if i == 1:
            return row_dot_p(ones_for(a.weights), found, *rows.plan)
        pairs = [[cast(x, a.x.dtype) for x in pair] for pair in found]
        summed = reduce(add, [outer_p(*pair, a.offsets, c.keep) for pair in pairs])
        return summed.squeeze(-1) if i % 2 else summed

    return [total(i, f()) for i, f in enumerate(gradient_rows(rows, c)) if c.needs[i]]


def _fake_curvature(*args: Any) -> list[Tensor]:
    *_, keep, needs = args
    shapes = [
        (*args[0].shape[:keep], *x.shape[-_RANKS[i] :]) if i > 1 else x.shape
        for i, x in enumerate(args[:6])
        if needs[i]
    ]
    return [*map(Tensor.new_empty, [x for i, x in enumerate(args[:6]) if needs[i]], shapes)]


def _batch_curvature(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    (*folded, keep, needs), at = fold_batch(size, in_dims, args, _RANKS)
    return _curvature_p(*folded, keep + 1, needs), at


_curvature_p: Operation = primitive(
    f"experts_curvature({signature(Curvature)}) -> Tensor[]",
    kernel=lambda *args: backend.load("tangents", args[0].device).curvature(_pack_curvature(args)),
    fake=_fake_curvature,
    batch=_batch_curvature,
    vjp=vjp_through(_unfused_curvature),
    unfused=_unfused_curvature,
)


def curvature_p(c: Curvature) -> list[Tensor]:
    """The tangents of the gradients that ``c.needs``."""
    return _curvature_p(*flat(c))


def tangent_primitive(backward: Callable[[Backward], list[Tensor]]) -> Callable[[Tangent], Tensor]:
    """The output's tangent. It is linear in the direction, with ``backward`` as its transpose."""

    def batch(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        folded, at = fold_batch(size, in_dims, args, _RANKS)
        return op(*folded), at

    def vjp(needs: Sequence[Any], g: Tensor, *args: Any) -> list[Any]:
        t = _pack((*map(internals.without_ended, args),))
        keep, places, grads = t.of.up.ndim - 3, [], []
        for first in 0, _FIRST:
            if not any(wanted := [int(bool(need)) for need in needs[first : first + 6]]):
                continue
            places += [first + i for i in range(6) if wanted[i]]
            if first:
                grads += backward(Backward(t.of, g, t.pre, keep, wanted))
            else:
                grads += curvature_p(Curvature(t, g, None, keep, wanted))
        return spread(grads, places, len(args))

    op = primitive(
        f"experts_tangent({signature(Tangent)}) -> Tensor",
        kernel=lambda *args: backend.load("tangents", args[0].device).tangent(_pack(args)),
        fake=lambda x, *args: x.new_empty((*x.shape[:-1], args[3].shape[-2])),
        batch=batch,
        vjp=vjp,
        unfused=_unfused_tangent,
    )
    return lambda t: op(*flat(t))
