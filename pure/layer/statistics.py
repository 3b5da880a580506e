"""Measuring a routing, and steering it by what was measured. Masked tokens never count."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.means import count_choices
from puremoe.pure import tracking
from puremoe.pure.checks import Checker
from puremoe.pure.layer.parallel import Parallel, as_parallel
from puremoe.pure.routers.dispatch import as_matrix
from puremoe.pure.routers.routing import Routing, checked, masked
from puremoe.pure.sharding.collectives import pooled_sum
from puremoe.pure.sharding.mesh import Axis, frames
from puremoe.pure.tracking import Axes
from puremoe.pure.tree import Tree

# The mesh axes whose ranks' tokens count together. None stands for those that moe was given.
Over = Axis | Parallel | None


class RoutingStats(NamedTuple):
    """Tensors that describe a routing.

    Attributes:
        load: ``[E]``, the assignments that each expert kept.
        demand: ``[E]``, the same before any was dropped.
        dropped: How many assignments were dropped,
        dropped_fraction: and their share of all.
        entropy: The mean entropy of a token's distribution over the experts, in nats.
    """

    load: Tensor
    demand: Tensor
    dropped: Tensor
    dropped_fraction: Tensor
    entropy: Tensor


def routing_stats(routing: Routing, *, axis: Over = None) -> RoutingStats:
    """Count a routing's loads and drops, on its device and with no synchronisation.

    On a mesh they are those of all the layer's ranks' tokens; ``axis`` is as in ``balance_loss``.

    >>> routing_stats(TopK(1)(torch.eye(3)[[2, 0, 2]])).load
    tensor([1, 0, 2])
    """
    routing = checked("routing_stats", routing)
    axes = over("routing_stats", routing, axis)
    load, wanted = total((_counts(routing, routing.kept), demand(routing)), axes)
    dropped, probs = (wanted - load).sum(), masked(routing.probs, routing.mask)
    entropies = -(probs * probs.where(probs > 0, 1).log()).sum(-1)
    fraction = dropped.to(probs.dtype) / wanted.sum().clamp(min=1)
    return RoutingStats(load, wanted, dropped, fraction, token_mean(entropies, routing.mask, axes))


def update_bias(
    bias: Tensor, routing: Routing, rate: float | Tensor = 1e-3, *, axis: Over = None
) -> Tensor:
    """Balance without a loss: raise the bias of experts in low demand, and lower the others'.

    Args:
        bias: ``[E]``, as passed to ``moe``. Start from zeros.
        routing: What that call returned.
        rate: The size of the step.
        axis: As in ``balance_loss``. The demand is that of all those ranks, which keep one bias.

    Returns:
        The next bias, in at least float32: 16 bits would round the steps away.

    >>> update_bias(torch.zeros(2), TopK(1)(torch.zeros(3, 2)))
    tensor([-0.0010,  0.0010])
    """
    routing = checked("update_bias", routing)
    Checker("update_bias").floating("bias", bias, routing.logits.shape[-1:])
    Checker("update_bias").same_device("bias", bias, "routing", routing.logits)
    return moved_bias(bias, total(demand(routing), over("update_bias", routing, axis)), rate)


def moved_bias(bias: Tensor, wanted: Tensor, rate: float | Tensor) -> Tensor:
    """The next bias, given how often each expert was chosen."""
    dtype = wide(bias.dtype)
    return cast(bias, dtype) + rate * (wanted.sum() - len(wanted) * wanted).sign().to(dtype)


def update_sparsity(
    coefficient: Tensor,
    routings: Routing | Sequence[Routing],
    k: float,
    factor: float = 1.2,
    *,
    axis: Over = None,
) -> Tensor:
    """Raise the coefficient of ``sparsity_loss`` if tokens chose over ``k`` experts, else lower it.

    Args:
        coefficient: A scalar. Start from ``torch.tensor(1e-8)``.
        routings: Of one layer, or of all that share the coefficient.
        k: The mean number of experts that a token is to choose.
        factor: What the coefficient is multiplied or divided by.
        axis: As in ``balance_loss``.

    >>> update_sparsity(torch.tensor(1.0), ReLU()(torch.ones(3, 4)), k=2)
    tensor(1.2000)
    """
    check = Checker("update_sparsity")
    check.floating("coefficient", coefficient, ())
    check.amount("k", k)
    check.amount("factor", factor)
    if factor < 1:
        raise check.fail(f"factor is {factor}, but must be at least 1")
    layers = [
        checked(check.caller, x)
        for x in ([routings] if isinstance(routings, Routing) else routings)
    ]
    if not layers:
        raise check.fail("routings is empty")
    sums = sum([torch.stack([demand(x).sum(), x.mask.sum()]) for x in layers])
    choices, tokens = total(sums, over(check.caller, layers[0], axis))
    coefficient = cast(coefficient, wide(coefficient.dtype))
    steered = coefficient * factor ** (choices - k * tokens).sign().to(coefficient.dtype)
    # There would be no way back from zero or from infinity.
    return steered.clamp(torch.finfo(steered.dtype).tiny, torch.finfo(steered.dtype).max)


def token_sum(x: Tensor) -> Tensor:
    return as_matrix(x).sum(0)


def token_mean(values: Tensor, mask: Tensor, axes: Axes) -> Tensor:
    summed, count = total((values.where(mask, 0).sum(), mask.sum()), axes)
    return summed / count.clamp(min=1)


def over(caller: str, routing: Routing, axis: Over) -> Axes:
    """The mesh axes whose ranks' tokens count together."""
    given = () if axis is None or axis == () else as_parallel(caller, axis).axes
    if not frames() or axis == ():
        return given
    (known,) = tracking.axes_with([routing.logits], tracking.ROUTED)
    if axis is None:
        return known
    (whole,) = tracking.axes_with([routing.logits], tracking.WHOLE, tracking.VARIES)
    facts = [f'spread along "{name}" too' for name in known if name not in given]
    facts += [f'the same on all ranks of "{name}"' for name in given if name in whole]
    if facts:
        raise ValueError(f"{caller}: axis is {axis!r}, but the routing is {facts[0]}; leave it out")
    return given


def total(x: Tree, axes: Axes) -> Tree:
    return pooled_sum(x, axes) if axes else x


def pooled(axes: Axes, *means: tuple[Tensor, Tensor]) -> list[Tensor]:
    """Means over all ranks, in one message, from each rank's mean and its number of terms."""
    if not axes:
        return [mean for mean, _ in means]
    sums = total([(mean * size.detach(), size.detach()) for mean, size in means], axes)
    return [summed / count.clamp(min=1) for summed, count in sums]


def demand(routing: Routing) -> Tensor:
    """``[E]``, how often each expert was chosen. A kept entry was, whatever ``chosen`` says."""
    return _counts(routing, routing.chosen | routing.kept)


def _counts(routing: Routing, counted: Tensor) -> Tensor:
    counted = as_matrix(counted & routing.mask[..., None])
    return count_choices(as_matrix(routing.experts), counted, routing.logits.shape[-1])
