"""Which dtype to compute in."""

from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def wide(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype for sums and for routing: float32, unless one of ``dtypes`` is float64."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, without the trip through every active transform when nothing changes."""
    return x if x.dtype == dtype else x.to(dtype)


def widest(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def double_device(device: torch.device) -> torch.device:
    """Where to compute on behalf of ``device`` when only float64 will do."""
    return device if widest(device) == torch.float64 else torch.device("cpu")


def double(x: Any) -> Any:
    """A tensor in float64, on its ``double_device``. A number already is."""
    if not isinstance(x, Tensor):
        return x
    return (x if widest(x.device) == torch.float64 else x.cpu()).double()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What ``torch.autocast`` casts to on the device of ``x``, if it is on there."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last is slow.
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def autocast(x: Tensor) -> Tensor:
    """``x`` as ``torch.autocast`` would pass it to a matrix product."""
    dtype = autocast_dtype(x)
    return x if dtype is None or x.dtype not in FLOATS[1:] else cast(x, dtype)
