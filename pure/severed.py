"""Results that a reentrant ``torch.utils.checkpoint`` cuts off from autograd.

It runs its function without gradients, and reconnects only the tensors that are returned directly.
A routing inside a tuple, or a loss stored in an attribute, would pass for a constant.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from puremoe.pure import internals


def is_severing() -> bool:
    """Whether this is the forward pass of an ``autograd.Function``.

    Unlike ``no_grad``, that switches forward mode off too.
    """
    return not (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or internals.forward_mode_enabled()
        or torch.is_inference_mode_enabled()
        or internals.transforms_active()
    )


def guarded(x: Tensor) -> Tensor:
    """``x``, which raises if a gradient reaches it and the checkpoint has not reconnected it."""
    if not is_severing() or not x.is_floating_point():
        return x
    with torch.enable_grad():
        return _Refuse.apply(x.detach().requires_grad_())


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> NoReturn:
        raise ValueError(
            "moe: a gradient has reached a routing, or a loss on it, that a reentrant checkpoint "
            "has cut off from the router. Use pm.remat, or checkpoint(..., use_reentrant=False)."
        )
