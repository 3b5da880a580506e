"""A loss scale that finds the largest value at which float16 gradients do not overflow."""

from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar


class LossScale(NamedTuple):
    """A pytree of two scalars.

    Attributes:
        value: What to multiply the loss by, and to pass to ``step`` as ``loss_scale``; float32.
        streak: Finite steps in a row since ``value`` last changed.
    """

    value: Tensor
    streak: Tensor


def init_loss_scale(
    value: Scalar = 2.0**16, *, device: torch.device | str | None = None
) -> LossScale:
    """The first loss scale. Put it on the parameters' device."""
    check_scalar("init_loss_scale", "value", value)
    if not isinstance(value, Tensor) and value == 0:
        raise ValueError("init_loss_scale: value is 0, but must be positive")
    start = torch.as_tensor(value, dtype=torch.float32, device=device).clone()
    return LossScale(start, torch.zeros_like(start, dtype=torch.int64))


def update_loss_scale(
    scale: LossScale,
    grad_norm: Tensor,
    *,
    interval: int | Tensor = 2000,
    growth: Scalar = 2.0,
    backoff: Scalar = 0.5,
) -> LossScale:
    """Shrink the scale after an overflow, and grow it after ``interval`` steps without one.

    Args:
        scale: The one that the last step used.
        grad_norm: ``state.grad_norm`` after that step. If it is not finite, the step overflowed.
        interval: Finite steps in a row before the scale grows.
        growth: Its factor then.
        backoff: Its factor after an overflow.

    >>> update_loss_scale(init_loss_scale(8.0), torch.tensor(torch.inf)).value
    tensor(4.)
    """
    check_scalar("update_loss_scale", "interval", interval)
    check_scalar("update_loss_scale", "growth", growth)
    check_scalar("update_loss_scale", "backoff", backoff, below=1)
    if not isinstance(grad_norm, Tensor) or not grad_norm.is_floating_point():
        raise TypeError(f"update_loss_scale: grad_norm is {grad_norm!r}; pass state.grad_norm")
    is_finite = grad_norm.isfinite()
    is_due = scale.streak + 1 >= interval
    grown = torch.where(is_due, scale.value * growth, scale.value)
    value = torch.where(is_finite, grown, scale.value * backoff)
    # There would be no way back from zero or from infinity.
    is_usable = (value >= torch.finfo(value.dtype).tiny) & value.isfinite()
    streak = torch.where(is_finite & ~is_due, scale.streak + 1, 0)
    return LossScale(torch.where(is_usable, value, scale.value), streak)
