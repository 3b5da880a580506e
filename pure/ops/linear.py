"""The layer's dense products: the gate's, the shared experts' and Soft MoE's."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import dense, gram
from puremoe.kernels.precision import autocast_dtype, cast, wide
from puremoe.pure.primitive import Operation, Tally, fold_batch, primitive


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.mT``."""
    return _linear_p(x, weight, x.dtype)


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The same in at least float32, without keeping a wide copy of ``x`` for the backward pass."""
    return _linear_p(x, weight, wide(x.dtype, weight.dtype))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b``, which autocast does not touch."""
    return _linear_p(a, b.mT, a.dtype)


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    return wide_linear(a, b.mT)


def outer_squares(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the squares of all of ``a.mT @ b``, in float64."""
    return gram.squares(a, b, wide_matmul).sum()


def _batch(
    size: int, in_dims: Sequence[int | None], x: Tensor, weight: Tensor, dtype: torch.dtype
) -> tuple[Tensor, int]:
    folded, at = fold_batch(size, in_dims, (x, weight, dtype), {1: 2})
    return _linear_p(*folded), at


def _vjp(needs: Sequence[Any], g: Tensor, x: Tensor, weight: Tensor, _: Any) -> list[Any]:
    g = cast(g, dense.common_dtype(x, weight))
    if isinstance(needs[1], Tally):
        a, b = (y.flatten(weight.ndim - 2, -2) for y in (g, x))
        if gram.pays(a.shape[-2], *weight.shape[-2:]):
            needs[1].total, needs = outer_squares(a, b), (needs[0], False)
    # The primitive costs the host more, and is needed only to keep autocast out.
    product = torch.matmul if autocast_dtype(g) is None else matmul
    return [
        dense.input_gradient(product, g, weight, x.dtype) if needs[0] else None,
        dense.weight_gradient(product, g, x, weight.ndim - 2, weight.dtype) if needs[1] else None,
    ]


def _jvp(tangents: Sequence[Any], x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = (tangents[0], weight), (x, tangents[1])
    return reduce(
        add, [_linear_p(a, b, dtype) for a, b in pairs if a is not None and b is not None]
    )


_linear_p: Operation = primitive(
    "linear(Tensor x, Tensor weight, ScalarType dtype) -> Tensor",
    kernel=dense.linear,
    fake=lambda x, weight, dtype: x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype),
    batch=_batch,
    vjp=_vjp,
    jvp=_jvp,
)
