"""Checking a value under any transform, without making the host wait for a GPU."""

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.primitive import Operation, batch_in_front, multilinear


def require(holds: Tensor, message: str) -> None:
    """``ValueError`` unless the plain tensor ``holds`` is all true; on a GPU, an assertion."""
    if holds.is_cuda:
        internals.assert_on_device(holds.all() if holds.ndim else holds, message)
    elif not holds.is_meta and not holds.all():
        raise ValueError(message)


def provided(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """``x``, once ``holds`` is all true. A compiler would drop a check with no result."""
    return _provided_p(x, holds, message, True)


def gradient_provided(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """``x``, with that check on its gradient."""
    return _provided_p(x, holds, message, False)


def _kernel(x: Tensor, holds: Tensor, message: str, now: bool) -> Tensor:
    if now:
        require(holds, message)
    return x.clone(memory_format=torch.contiguous_format)


_provided_p: Operation = multilinear(
    "provided(Tensor x, Tensor holds, str message, bool now) -> Tensor",
    kernel=_kernel,
    fake=lambda x, *_: x.new_empty(x.shape),
    batch=batch_in_front(lambda: _provided_p),
    transposes=[lambda g, x, holds, message, now: _provided_p(g, holds, message, True)],
)
