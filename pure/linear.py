"""The layer's dense products: the gate's, the shared experts' and the biases'."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import dense
from puremoe.kernels.precision import cast, wide
from puremoe.pure.primitive import Operation, batch_at, primitive

_BLOCK = 256


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.mT``."""
    return _linear_p(x, weight, x.dtype)


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The same in at least float32, without keeping a wide copy of ``x`` for the backward pass."""
    return _linear_p(x, weight, wide(x.dtype, weight.dtype))


def over_tokens(a: Tensor, b: Tensor) -> Tensor:
    """``a.mT @ b``, where the sum runs over tokens.

    When cuBLAS 12 and 13 split a long sum, they can silently leave out its last partial block: with
    65,537 tokens and 8 experts, the router's gradient would lose a token. So that block goes alone.
    """
    tokens = a.shape[-2]
    if tokens < _BLOCK or tokens % _BLOCK == 0:
        return a.mT @ b
    sizes = [tokens - tokens % _BLOCK, tokens % _BLOCK]
    (a, a_tail), (b, b_tail) = a.split(sizes, -2), b.split(sizes, -2)
    return a.mT @ b + a_tail.mT @ b_tail


def _batch(size: int, in_dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    x, weight, dtype = args
    if in_dims[1] is None:
        at = weight.ndim - 2
        return _linear_p(batch_at(x, in_dims[0], size, at), weight, dtype), at
    return _linear_p(batch_at(x, in_dims[0], size), batch_at(weight, in_dims[1], size), dtype), 0


def _vjp(needs: Sequence[bool], g: Tensor, x: Tensor, weight: Tensor, _: Any) -> list[Any]:
    # A wide result's cotangent is rounded to the operands' dtype, like every other cotangent.
    dtype = x.dtype if x.dtype == weight.dtype else wide(x.dtype, weight.dtype)
    g, dx, d_weight = _tokens(cast(g, dtype), weight), None, None
    if needs[0]:
        dx = cast(g @ cast(weight, dtype), x.dtype)
        dx = dx if dx.ndim == x.ndim else dx.reshape(x.shape)
    if needs[1]:
        d_weight = cast(over_tokens(g, _tokens(cast(x, dtype), weight)), weight.dtype)
    return [dx, d_weight]


def _jvp(tangents: Sequence[Any], x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = (tangents[0], weight), (x, tangents[1])
    return reduce(
        add, [_linear_p(a, b, dtype) for a, b in pairs if a is not None and b is not None]
    )


def _tokens(x: Tensor, weight: Tensor) -> Tensor:
    """One matrix of tokens for each matrix of weights."""
    return x if x.ndim == weight.ndim else x.flatten(weight.ndim - 2, -2)


_linear_p: Operation = primitive(
    "linear(Tensor x, Tensor weight, ScalarType dtype) -> Tensor",
    kernel=dense.linear,
    fake=lambda x, weight, dtype: x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype),
    batch=_batch,
    vjp=_vjp,
    jvp=_jvp,
)
