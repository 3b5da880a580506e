"""``combine`` and ``row_dot`` with a bias ``[E, D]`` that stands for all of an expert's rows.

The biases' batch axes are the first few of the tokens', and the tokens' others share them.
"""

import torch
from torch import Tensor

from puremoe.kernels import backend


def token_biases(bias: Tensor, scale: Tensor, *plan: Tensor) -> Tensor:
    """``y[t] = sum(scale[t, k] * bias[expert of t, k] for k)``."""
    combine = backend.load("permute", bias.device).combine
    y = combine(bias, _one_token_axis(scale, bias), *_plan_for(bias, *plan))
    return y.view(*scale.shape[:-1], bias.shape[-1])


def bias_dots(bias: Tensor, x: Tensor, *plan: Tensor) -> Tensor:
    """``dots[t, k] = x[t] @ bias[expert of t, k]``, in at least float32."""
    row_dot = backend.load("permute", bias.device).row_dot
    return row_dot(_one_token_axis(x, bias), bias, *_plan_for(bias, *plan)).view(plan[0].shape)


def _plan_for(bias: Tensor, targets: Tensor, _: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each assignment's expert or -1 as its target, and sources of which only the shape is read."""
    rows = targets.flatten(-2).contiguous()
    experts = torch.searchsorted(offsets.contiguous(), rows, right=True, out_int32=True).sub_(1)
    return _one_token_axis(experts.view(targets.shape), bias), experts.new_empty(bias.shape[:-1])


def _one_token_axis(x: Tensor, bias: Tensor) -> Tensor:
    return x.flatten(bias.ndim - 2, -2)
