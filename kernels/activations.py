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


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x - x * sigmoid)


def _gelu_slope(x: Tensor) -> Tensor:
    density = (-0.5 * x.square()).exp() / math.sqrt(2 * math.pi)
    return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * density


CURVES = {
    "silu": Curve(F.silu, _silu_slope),
    "gelu": Curve(F.gelu, _gelu_slope),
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


def pull_back(d_hidden: Tensor, pre: Tensor, activation: str) -> Tensor:
    """The cotangent of ``pre``, given that of ``activate(pre)``."""
    if activation not in GATED:
        return d_hidden * CURVES[activation].slope(pre)
    gate, up = pre.chunk(2, -1)
    curve = CURVES[GATED[activation]]
    return torch.cat([d_hidden * up * curve.slope(gate), d_hidden * curve.value(gate)], -1)
