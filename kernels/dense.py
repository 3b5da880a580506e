"""An ordinary product with a chosen result dtype."""

import torch
from torch import Tensor

from puremoe.kernels.precision import cast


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
    if x.is_cuda and x.dtype == weight.dtype != dtype:
        product(a, b, dtype, out=result)  # Tensor cores sum in float32: no wide copy is needed.
    else:
        product(cast(a, dtype), cast(b, dtype), out=result)
    return out
