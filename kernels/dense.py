"""An ordinary product with a chosen result dtype, and its gradients.

Autocast would round the operands of ``@``, so the gradients are written with any ``product`` that
acts like it: a kernel passes ``matmul``, and a derivative rule one that can be differentiated.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide

Product = Callable[[Tensor, Tensor], Tensor]

_BLOCK = 256


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """``x @ weight.mT``, never rounded below ``dtype``; the weight's batch axes are ``x``'s first.

    Autocast does not touch it, because the product names its output.
    """
    out = result = x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype)
    if out.numel() == 0:
        return out
    a, b = x, weight.mT
    if x.ndim > 2:
        a = x.flatten(weight.ndim - 2, -2)
        if b.ndim > 3:
            a, b = a.flatten(0, -3), b.flatten(0, -3)
        result = out.view(*a.shape[:-1], -1)
    product = torch.mm if b.ndim == 2 else torch.bmm
    if x.dtype == weight.dtype != dtype and _widens(x.device):
        product(a, b, dtype, out=result)  # Tensor cores sum in float32: no wide copy is needed.
    else:
        product(cast(a, dtype), cast(b, dtype), out=result)
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.mT, a.dtype)


def common_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """What a wide result's cotangent is rounded to: the operands' dtype, like every cotangent."""
    return x.dtype if x.dtype == weight.dtype else wide(x.dtype, weight.dtype)


def input_gradient(product: Product, g: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    dx = cast(product(_tokens(g, weight.ndim - 2), cast(weight, g.dtype)), dtype)
    return dx if dx.ndim == g.ndim else dx.reshape(*g.shape[:-1], weight.shape[-1])


def weight_gradient(
    product: Product, g: Tensor, x: Tensor, keep: int, dtype: torch.dtype
) -> Tensor:
    """Summed over the tokens, and over all but the first ``keep`` batch axes."""
    return cast(over_tokens(product, _tokens(g, keep), _tokens(cast(x, g.dtype), keep)), dtype)


def over_tokens(product: Product, a: Tensor, b: Tensor) -> Tensor:
    """``a.mT @ b``, where the sum runs over tokens.

    When cuBLAS 12 and 13 split a long sum, they can silently leave out its last partial block: with
    65,537 tokens and 8 experts, the router's gradient would lose a token. So that block goes alone.
    """
    tokens = a.shape[-2]
    if tokens < _BLOCK or tokens % _BLOCK == 0:
        return product(a.mT, b)
    sizes = [tokens - tokens % _BLOCK, tokens % _BLOCK]
    (a, a_tail), (b, b_tail) = a.split(sizes, -2), b.split(sizes, -2)
    return product(a.mT, b) + product(a_tail.mT, b_tail)


@cache
def _widens(device: torch.device) -> bool:
    """Whether torch gives a float32 product of 16-bit operands there, as it does from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _tokens(x: Tensor, batch_axes: int) -> Tensor:
    return x if x.ndim == batch_axes + 2 else x.flatten(batch_axes, -2)
