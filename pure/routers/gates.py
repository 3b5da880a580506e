"""Gates turn tokens into logits, in at least float32.

A gate is any callable ``(params["router"], x [T, D]) -> [T, E]``. If it has an ``init`` method,
``init_moe`` makes its parameters with that; if not, it gets those of ``LinearGate()``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import cast
from puremoe.pure import keys
from puremoe.pure.checks import Checker, refuse_dtensor
from puremoe.pure.ops.linear import wide_linear
from puremoe.pure.reprs import as_call

Gate = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class LinearGate:
    """Logits ``x @ weight.T``, plus a learned ``bias`` on request."""

    bias: bool = False

    def init(self, key: Tensor, dim: int, outputs: int, dtype: torch.dtype) -> dict[str, Tensor]:
        params = {"weight": keys.fan_in_normal(key, (outputs, dim), dtype)}
        if self.bias:
            params["bias"] = key.new_zeros(outputs, dtype=dtype)
        return params

    def __call__(self, params: dict[str, Tensor], x: Tensor) -> Tensor:
        shapes: dict[str, Any] = {"weight": ("E", x.shape[-1])}
        if self.bias:
            shapes["bias"] = ("E",)
        refuse_dtensor("moe", "x", x)
        Checker("moe").params('params["router"]', params, shapes, x)
        logits = wide_linear(x, params["weight"])
        return logits + params["bias"] if self.bias else logits


@dataclass(frozen=True)
class CosineGate:
    """The cosine between a projection of the token and each expert's key, times a learned scale.

    Args:
        width: The width of the projection.
        scale: The scale at initialisation.
        max_scale: The scale never passes this, which keeps the softmax from saturating.
    """

    width: int = 256
    scale: float = 2.0
    max_scale: float = 100.0

    __repr__ = as_call

    def __post_init__(self) -> None:
        check = Checker("CosineGate")
        check.count("width", self.width)
        if not 0 < self.scale <= self.max_scale:
            raise check.fail(f"scale is {self.scale}, but must be in (0, {self.max_scale}]")

    def init(self, key: Tensor, dim: int, outputs: int, dtype: torch.dtype) -> dict[str, Tensor]:
        first, second = keys.split(key, 2)
        return {
            "projection": keys.fan_in_normal(first, (self.width, dim), dtype),
            "bias": key.new_zeros(self.width, dtype=dtype),
            "keys": 0.01 * keys.normal(second, (outputs, self.width), dtype=dtype),
            "log_scale": key.new_full((), math.log(self.scale), dtype=dtype),
        }

    def __call__(self, params: dict[str, Tensor], x: Tensor) -> Tensor:
        shapes: dict[str, Any] = {
            "projection": (self.width, x.shape[-1]),
            "bias": (self.width,),
            "keys": ("E", self.width),
            "log_scale": (),
        }
        refuse_dtensor("moe", "x", x)
        Checker("moe").params('params["router"]', params, shapes, x)
        query = _unit(wide_linear(x, params["projection"]) + params["bias"])
        cosines = wide_linear(query, _unit(cast(params["keys"], query.dtype)))
        log_scale = cast(params["log_scale"], query.dtype).clamp(max=math.log(self.max_scale))
        return cosines * log_scale.exp()


def _unit(x: Tensor) -> Tensor:
    """Rows of length 1. Padding gives zero rows, where ``normalize`` has NaN second derivatives."""
    squares = x.square().sum(-1, keepdim=True)
    return x / squares.where(squares > 1e-24, 1).sqrt()
