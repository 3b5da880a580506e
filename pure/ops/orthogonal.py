"""The Newton-Schulz iteration. Whatever its dtype, its derivatives are taken in the operand's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.newton_schulz import iterated, normalised, orthogonalise
from puremoe.pure import internals
from puremoe.pure.ops.linear import matmul
from puremoe.pure.primitive import Operation, batch_in_front, primitive


def _unfused(x: Tensor, eps: Tensor, coefficients: Sequence[float], _: Any = None) -> Tensor:
    return iterated(normalised(x, eps), coefficients, matmul, _add_product)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return beta * x + alpha * matmul(a, b)


def _vjp(_: Any, g: Tensor, x: Tensor, eps: Tensor, *options: Any) -> Sequence[Tensor]:
    operands = map(internals.without_ended, (x, eps))
    return torch.func.vjp(lambda x, eps: _unfused(x, eps, *options), *operands)[1](g)


orthogonalise_p: Operation = primitive(
    "orthogonalise(Tensor x, Tensor eps, float[] coefficients, ScalarType? dtype) -> Tensor",
    kernel=orthogonalise,
    fake=lambda x, *_: x.new_empty(x.shape),
    batch=batch_in_front(lambda: orthogonalise_p),
    vjp=_vjp,
    unfused=_unfused,
)
