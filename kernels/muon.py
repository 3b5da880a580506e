"""Muon's kernels, for tensors in any layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.multi_tensor import dense
from puremoe.kernels.precision import cast
from puremoe.kernels.reference.muon import iteration_dtype


def momentum(
    g: Tensor, mu: Tensor, factors: Tensor, skip: Tensor | None, nesterov: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """As ``reference.muon.advanced``."""
    results = mu.new_empty(mu.shape), mu.new_empty(mu.shape, dtype=dtype)
    backend.load("muon", g.device).momentum(g, mu, factors, skip, nesterov, *results)
    return results


def momentum_in_place(
    g: Tensor, mu: Tensor, factors: Tensor, skip: Tensor | None, nesterov: bool, dtype: torch.dtype
) -> Tensor:
    """Write the first result of ``momentum`` over ``mu``, and give the second."""
    mean, ahead = dense(mu), mu.new_empty(mu.shape, dtype=dtype)
    backend.load("muon", g.device).momentum(g, mean, factors, skip, nesterov, mean, ahead)
    if mean is not mu:
        mu.copy_(mean)
    torch.autograd.graph.increment_version(mu)
    return ahead


def orthogonalise(
    x: Tensor, eps: Tensor, coefficients: Sequence[float], dtype: torch.dtype | None
) -> Tensor:
    """For an iteration in bfloat16, ``x`` is rounded first: it may as well come in that dtype."""
    dtype = iteration_dtype(eps, dtype)
    operand = cast(x, dtype) if dtype == torch.bfloat16 else x
    result = backend.load("muon", x.device).orthogonalise(operand, eps, coefficients, dtype)
    return cast(result, x.dtype).contiguous()
