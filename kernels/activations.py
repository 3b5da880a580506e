"""The activations that are fused into the expert kernels, with their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Curve(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor] | None = None  # Torch's one-pass ``g * slope(x)``.


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x - x * sigmoid)


def _gelu_slope(x: Tensor) -> Tensor:
    density = (-0.5 * x.square()).exp() / math.sqrt(2 * math.pi)
    return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * density


CURVES = {
    "silu": Curve(F.silu, _silu_slope, torch.ops.aten.silu_backward.grad_input),
    "gelu": Curve(F.gelu, _gelu_slope, torch.ops.aten.gelu_backward.grad_input),
    "relu": Curve(F.relu, lambda x: (x > 0).to(x.dtype)),
    "relu2": Curve(lambda x: F.relu(x).square(), lambda x: 2 * F.relu(x)),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
NAMES = (*GATED, *CURVES)


def activate(pre: Tensor, activation: str) -> Tensor:
    """The hidden units for a pre-activation, whose gate half, if it has one, comes first."""
    if activation not in GATED:
        return CURVES[activation].value(pre)
    gate, up = pre.chunk(2, -1)
    return CURVES[GATED[activation]].value(gate) * up


def activate_with_pullback(
    pre: Tensor, activation: str
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """``activate(pre)``, and the function from its cotangent to that of ``pre``."""
    curve = CURVES[GATED.get(activation, activation)]
    if activation not in GATED:
        return curve.value(pre), lambda g: g * curve.slope(pre)
    gate, up = pre.chunk(2, -1)
    opening = curve.value(gate)
    return opening * up, lambda g: torch.cat([g * up * curve.slope(gate), g * opening], -1)
