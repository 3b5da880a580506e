"""Bringing a matrix's singular values near 1, by a polynomial iteration."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from puremoe.kernels import dense
from puremoe.kernels.precision import cast

# ``(x, a, b, beta, alpha)`` gives ``beta * x + alpha * a @ b``.
AddProduct = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def orthogonalise(
    x: Tensor, eps: Tensor, coefficients: Sequence[float], dtype: torch.dtype | None
) -> Tensor:
    """The kernel. By default it iterates in bfloat16, except in float64 and on a CPU."""
    if dtype is None:
        dtype = x.dtype if x.is_cpu or x.dtype == torch.float64 else torch.bfloat16
    stack = cast(normalised(x, eps), dtype).flatten(0, -3)
    result = iterated(stack, coefficients, dense.matmul, _add_product)
    return cast(result, x.dtype).reshape(x.shape).contiguous()


def normalised(x: Tensor, eps: Tensor) -> Tensor:
    """``x [..., N, m, n]`` with norms of at most 1. Inside the root, ``eps [...]`` smooths zero."""
    squares = x.square().sum((-2, -1), keepdim=True) + eps[..., None, None, None] ** 2
    return x * squares.where(squares != 0, 1).rsqrt()


def iterated(
    x: Tensor, coefficients: Sequence[float], product: dense.Product, add_product: AddProduct
) -> Tensor:
    """For each three ``coefficients``, a singular value s becomes a s + b s^3 + c s^5."""
    is_tall = x.shape[-2] > x.shape[-1]  # The Gram matrix is taken on the shorter side.
    x = x.mT if is_tall else x
    for i in range(0, len(coefficients), 3):
        a, b, c = coefficients[i : i + 3]
        gram = dense.over_tokens(product, x.mT, x.mT)
        x = add_product(x, add_product(gram, gram, gram, b, c), x, a, 1)
    return x.mT if is_tall else x


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    # Naming the output keeps autocast away.
    return torch.baddbmm(x, a, b, beta=beta, alpha=alpha, out=x.new_empty(x.shape))
