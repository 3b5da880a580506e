"""The activations that are fused into the expert kernels, with their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor] | None = None  # Torch's one-pass ``g * slope(x)``.


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x - x * sigmoid)


def _gelu_slope(x: Tensor) -> Tensor:
    density = (-0.5 * x.square()).exp() / math.sqrt(2 * math.pi)
    return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * density


ACTIVATIONS = {
    "silu": Activation(F.silu, _silu_slope, torch.ops.aten.silu_backward.grad_input),
    "gelu": Activation(F.gelu, _gelu_slope, torch.ops.aten.gelu_backward.grad_input),
    "relu": Activation(F.relu, lambda x: (x > 0).to(x.dtype)),
    "relu2": Activation(lambda x: F.relu(x).square(), lambda x: 2 * F.relu(x)),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
NAMES = (*GATED, *ACTIVATIONS)


def activate(pre: Tensor, activation: str) -> Tensor:
    """The hidden units for a pre-activation, whose gate half, if it has one, comes first."""
    if activation not in GATED:
        return ACTIVATIONS[activation].value(pre)
    gate, up = pre.chunk(2, -1)
    return ACTIVATIONS[GATED[activation]].value(gate) * up


def activate_with_pullback(
    pre: Tensor, activation: str
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """``activate(pre)``, and the function from its cotangent to that of ``pre``."""
    f = ACTIVATIONS[GATED.get(activation, activation)]
    if activation not in GATED:
        return f.value(pre), lambda g: g * f.slope(pre)
    gate, up = pre.chunk(2, -1)
    opening = f.value(gate)
    return opening * up, lambda g: torch.cat([g * up * f.slope(gate), g * opening], -1)
