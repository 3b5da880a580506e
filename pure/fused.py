"""Rules for a fused forward pass that has a fused backward pass.

``torch.func`` runs every backward pass as if it were to be differentiated again, so the fused one
is a primitive too. Its last argument says which gradients it returns. First derivatives then take
one call each way, and only a derivative of the backward pass runs its unfused form.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Any]:
    """``grads``, with ``None`` in the places of those that were not needed."""
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needs]
