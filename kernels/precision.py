"""Which dtype to compute in."""

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def wide(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype for sums and for routing: float32, unless one of ``dtypes`` is float64."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, without the trip through every active transform when nothing changes."""
    return x if x.dtype == dtype else x.to(dtype)


def autocast(x: Tensor) -> Tensor:
    """``x`` as ``torch.autocast`` would pass it to a matrix product."""
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype not in FLOATS[1:]:
        return x
    return cast(x, torch.get_autocast_dtype(kind))


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.mT``, never rounded below float32; the weight's batch axes are ``x``'s first.

    Autocast does not touch it, because every product here names its output.
    """
    dtype = wide(x.dtype, weight.dtype)
    out = x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype)
    if out.numel() == 0:
        return out
    a, b = x.flatten(weight.ndim - 2, -2), weight.mT
    if b.ndim > 3:
        a, b = a.flatten(0, -3), b.flatten(0, -3)
    product, result = torch.mm if b.ndim == 2 else torch.bmm, out.view(*a.shape[:-1], -1)
    if x.is_cuda and x.dtype == weight.dtype != dtype:
        product(a, b, dtype, out=result)  # Tensor cores sum in float32: no wide copy is needed.
    else:
        product(cast(a, dtype), cast(b, dtype), out=result)
    return out
