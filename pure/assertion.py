"""Checking a value under any transform, without making the host wait for a GPU."""

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.primitive import Operation, batch_in_front, primitive


def require(holds: Tensor, message: str) -> None:
    """``ValueError`` unless the plain tensor ``holds`` is all true; on a GPU, an assertion."""
    if holds.is_cuda:
        internals.assert_on_device(holds.all() if holds.ndim else holds, message)
    elif not holds.is_meta and not holds.all():
        raise ValueError(message)


def _kernel(x: Tensor, holds: Tensor, message: str) -> Tensor:
    require(holds, message)
    return x.clone(memory_format=torch.contiguous_format)


# Returns the integers ``x``. A compiler would drop a check whose result is not used.
provided_p: Operation = primitive(
    "provided(Tensor x, Tensor holds, str message) -> Tensor",
    kernel=_kernel,
    fake=lambda x, holds, message: x.new_empty(x.shape),
    batch=batch_in_front(lambda: provided_p),
)
