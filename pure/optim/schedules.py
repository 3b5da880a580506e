"""Learning rates as functions of the number of steps taken, which starts at 0."""

import math

import torch
from torch import Tensor

from puremoe.kernels.precision import widest
from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar, Schedule


def constant_schedule(lr: Scalar) -> Schedule:
    """``lr`` at every step."""
    check_scalar("constant_schedule", "lr", lr)
    return lambda count: lr * torch.ones_like(_real(count))


def warmup_schedule(peak: Scalar, *, warmup_steps: Scalar) -> Schedule:
    """Rise in equal steps to ``peak``, and stay there. The first step is not wasted on zero.

    >>> warmup_schedule(1.0, warmup_steps=4)(torch.arange(5)).tolist()
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    check_scalar("warmup_schedule", "peak", peak)
    check_scalar("warmup_schedule", "warmup_steps", warmup_steps)
    return lambda count: peak * _share(_real(count) + 1, warmup_steps)


def cosine_schedule(
    peak: Scalar, *, total_steps: Scalar, warmup_steps: Scalar = 0, final: Scalar = 0.0
) -> Schedule:
    """Warm up to ``peak``, then follow half a cosine down to ``final`` at ``total_steps``.

    >>> cosine_schedule(1.0, total_steps=4, warmup_steps=2)(torch.arange(6)).tolist()
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    given = {"peak": peak, "total_steps": total_steps, "warmup_steps": warmup_steps, "final": final}
    for name, value in given.items():
        check_scalar("cosine_schedule", name, value)
    decay_steps = total_steps - warmup_steps
    if not isinstance(decay_steps, Tensor) and decay_steps < 0:
        raise ValueError(
            f"cosine_schedule: warmup_steps is {warmup_steps}, but must be at most total_steps, "
            f"which is {total_steps} and includes them"
        )

    def schedule(count: Tensor) -> Tensor:
        t = _real(count)
        height = 0.5 + 0.5 * torch.cos(math.pi * _share(t - warmup_steps, decay_steps))
        return _share(t + 1, warmup_steps) * (final + (peak - final) * height)

    return schedule


def _real(count: Tensor) -> Tensor:
    count = torch.as_tensor(count)
    return count.to(widest(count.device))


def _share(done: Tensor, steps: Scalar) -> Tensor:
    """How much of a phase is over. One of no length is over after a step."""
    return (done / (steps.clamp(min=1) if isinstance(steps, Tensor) else max(steps, 1))).clamp(0, 1)
