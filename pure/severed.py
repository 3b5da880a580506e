"""Results that a reentrant ``torch.utils.checkpoint`` cuts off from autograd.

It runs its function without gradients, and reconnects only the tensors that are returned directly.
A routing inside a tuple, or a loss stored in an attribute, would pass for a constant.
"""

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.assertion import gradient_provided

_CUT_OFF = (
    "moe: a gradient has reached a routing, or a loss on it, that a reentrant checkpoint has cut "
    "off from the router. Use pm.remat, or checkpoint(..., use_reentrant=False)."
)

with torch.inference_mode(False):
    _LEAF = torch.ones((), device="cpu", requires_grad=True)
    _NEVER = torch.zeros((), dtype=torch.bool, device="cpu")


def is_severing() -> bool:
    return not torch.is_grad_enabled() and internals.modes.in_function_forward


def guarded(x: Tensor) -> Tensor:
    """``x``, which raises if a gradient reaches it and the checkpoint has not reconnected it."""
    if not is_severing() or not x.is_floating_point():
        return x
    with torch.enable_grad():
        return gradient_provided((x.detach() * _LEAF).to(x.dtype), _NEVER, _CUT_OFF)
