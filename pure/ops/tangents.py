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
from puremoe.kernels.reference.composed import AllRows, Matrix, pre_activations
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.tangents import Curvature, Tangent, gradient_rows, output_rows
from puremoe.pure import internals
from puremoe.pure.ops.bilinear import PRIMITIVES
from puremoe.pure.ops.fused import spread, vjp_through
from puremoe.pure.ops.operands import flat, packer, signature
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


def _differentiable(t: Tangent) -> tuple[AllRows, Tangent]:
    rows = AllRows(PRIMITIVES, t.of)
    return rows, t._replace(pre=pre_activations(Matrix(rows, t.of.up)))


def _unfused_tangent(*args: Any) -> Tensor:
    rows, t = _differentiable(_pack(args))
    return rows.to_tokens(output_rows(rows, t))


def _unfused_curvature(*args: Any) -> list[Tensor]:
    c = _pack_curvature(args)
    rows, along = _differentiable(c.along)

    def total(i: int, found: Any) -> Tensor:
        if i < 2:
            return rows.to_choices(found) if i else rows.to_tokens(found)
        summed = reduce(add, [rows.outer(a, b, c.keep) for a, b in found])
        return summed.squeeze(-1) if i % 2 else summed

    found = gradient_rows(rows, c._replace(along=along))
    return [total(i, f()) for i, f in enumerate(found) if c.needs[i]]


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
