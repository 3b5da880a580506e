"""Muon's momentum, and the iteration that brings a matrix's singular values near 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from puremoe.kernels import dense
from puremoe.kernels.precision import cast

# ``(x, a, b, beta, alpha)`` gives ``beta * x + alpha * a @ b``.
AddProduct = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def momentum(
    g: Tensor,
    mu: Tensor,
    factors: Tensor,
    skip: Tensor | None,
    nesterov: bool,
    mean: Tensor,
    ahead: Tensor,
) -> None:
    """Write ``advanced`` to the contiguous ``mean``, maybe ``mu``, and ``ahead``."""
    results = advanced(g, mu, factors, skip, nesterov, ahead.dtype)
    ahead.copy_(results[1])
    mean.copy_(results[0])


def advanced(
    g: Tensor, mu: Tensor, factors: Tensor, skip: Tensor | None, nesterov: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients' new running mean, and in ``dtype`` what is to be orthogonalised.

    ``factors [..., 3]`` are the gradient's scale, and the shares of the old mean and the gradient.
    Their leading axes, which ``skip`` has too, are the first of ``g`` and ``mu``.
    """
    shape = *factors.shape[:-1], *[1] * (g.ndim + 1 - factors.ndim)
    scale, old, new = (x.reshape(shape) for x in factors.unbind(-1))
    skip = None if skip is None else skip.reshape(shape)
    # A lerp would take their difference, which can overflow.
    share = new * (cast(g if skip is None else torch.where(skip, 0, g), scale.dtype) * scale)
    mean = share.addcmul(old, cast(mu, scale.dtype))
    ahead, mean = share.addcmul(old, mean) if nesterov else mean, cast(mean, mu.dtype)
    return mean if skip is None else torch.where(skip, mu, mean), cast(ahead, dtype)


def iteration_dtype(eps: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """By default it is bfloat16, except in float64 and on a CPU."""
    return dtype or (eps.dtype if eps.is_cpu or eps.dtype == torch.float64 else torch.bfloat16)


def orthogonalise(
    x: Tensor, eps: Tensor, coefficients: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """``x [..., N, m, n]``, normalised in the dtype of ``eps [...]`` and iterated in ``dtype``."""
    stack = cast(normalised(cast(x, eps.dtype), eps), dtype).flatten(0, -3)
    return iterated(stack, coefficients, dense.matmul, _add_product).reshape(x.shape)


def normalised(x: Tensor, eps: Tensor) -> Tensor:
    """``x`` with norms of at most 1. Inside the root, ``eps`` smooths zero."""
    # In this unit no square overflows, nor do all vanish. The result does not depend on it.
    eps = eps[..., None, None, None]
    unit = x.detach().abs().amax((-2, -1), keepdim=True).maximum(eps.detach().abs())
    unit = unit.where(unit != 0, 1)
    x, eps = x / unit, eps / unit
    squares = x.square().sum((-2, -1), keepdim=True) + eps.square()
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
