"""Rules for a fused forward pass that has a fused backward pass.

``torch.func`` runs every backward pass as if it were to be differentiated again, so the fused one
is a primitive too. Its last argument says which gradients it returns. First derivatives then take
one call each way, and only a derivative of the backward pass runs its unfused form.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import spent
from puremoe.pure import internals
from puremoe.pure.primitive import Rule


def vjp_through(unfused: Rule, count: int) -> Rule:
    """The vjp rule of a backward pass that is a function of its first ``count`` arguments.

    Those that follow are residuals, which ``unfused`` must recompute if they have derivatives.
    """

    def vjp(needs: Sequence[bool], cotangents: Sequence[Tensor | None], *args: Any) -> list[Any]:
        args, given = (*map(internals.without_ended, args),), iter(cotangents)
        used = [was_computed and next(given) is not None for was_computed in args[-1]]
        varied = [i for i in range(count) if needs[i]]

        def backward(*values: Tensor) -> list[Tensor]:
            replaced = dict(zip(varied, values, strict=True))
            return unfused(*(replaced.get(i, arg) for i, arg in enumerate(args[:-1])), used)

        _, pullback, *_ = torch.func.vjp(backward, *(args[i] for i in varied))
        return spread(pullback([g for g in cotangents if g is not None]), needs[:count])

    return vjp


class LastUse:
    """Lets a backward pass write over a residual, which lowers the peak of memory.

    Args:
        residual: As the forward rule received it, before its own level has recorded it.
        is_shared: Whether an inner transform has asked for it too.
    """

    def __init__(self, residual: Tensor, is_shared: bool) -> None:
        self.is_sole = not is_shared and not internals.is_recorded(residual)
        self.is_spent = False

    def offer(self, residual: Tensor, cotangents: Sequence[Any]) -> AbstractContextManager[None]:
        if self.is_spent:  # Autograd would see it too, but not behind saved-tensor hooks.
            raise RuntimeError(
                "moe: a backward pass has already used up this layer's saved values; run the "
                "forward pass again, or pass retain_graph=True the first time"
            )
        # A pass that is traced or recorded saves the residual again, for later.
        self.is_spent = self.is_sole = self.is_sole and not (
            torch.compiler.is_compiling()
            or internals.dispatch_modes() > 0
            or internals.keeps_graph()
            or torch.is_grad_enabled()
            or any(internals.is_recorded(g) for g in cotangents if g is not None)
        )
        return spent.offering(internals.unwrapped(residual) if self.is_sole else None)


def spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Any]:
    """``grads``, with ``None`` in the places of those that were not needed."""
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needs]
