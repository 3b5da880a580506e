"""Muon's momentum, and the Newton-Schulz iteration, whose derivatives ignore its own dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import muon
from puremoe.kernels.reference.muon import advanced, iterated, normalised
from puremoe.pure import internals
from puremoe.pure.ops.linear import matmul
from puremoe.pure.primitive import Operation, batch_in_front, primitive


def _momentum_vjp(_: Any, given: Sequence[Tensor | None], *args: Any) -> Sequence[Tensor]:
    g, mu, factors, *options = map(internals.without_ended, args)

    def used(g: Tensor, mu: Tensor, factors: Tensor) -> list[Tensor]:
        results = advanced(g, mu, factors, *options)
        return [y for y, seed in zip(results, given, strict=True) if seed is not None]

    return torch.func.vjp(used, g, mu, factors)[1]([seed for seed in given if seed is not None])


momentum_p: Operation = primitive(
    "muon_momentum(Tensor g, Tensor mu, Tensor factors, Tensor? skip, bool nesterov, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    kernel=muon.momentum,
    fake=lambda _, mu, *rest: (mu.new_empty(mu.shape), mu.new_empty(mu.shape, dtype=rest[-1])),
    batch=batch_in_front(lambda: momentum_p),
    vjp=_momentum_vjp,
    unfused=advanced,
)


def _unfused(x: Tensor, eps: Tensor, coefficients: Sequence[float], _: Any = None) -> Tensor:
    return iterated(normalised(x, eps), coefficients, matmul, _add_product)


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return beta * x + alpha * matmul(a, b)


def _vjp(_: Any, g: Tensor, x: Tensor, eps: Tensor, *options: Any) -> Sequence[Tensor]:
    operands = map(internals.without_ended, (x, eps))
    return torch.func.vjp(lambda x, eps: _unfused(x, eps, *options), *operands)[1](g)


orthogonalise_p: Operation = primitive(
    "orthogonalise(Tensor x, Tensor eps, float[] coefficients, ScalarType? dtype) -> Tensor",
    kernel=muon.orthogonalise,
    fake=lambda x, *_: x.new_empty(x.shape),
    batch=batch_in_front(lambda: orthogonalise_p),
    vjp=_vjp,
    unfused=_unfused,
)
