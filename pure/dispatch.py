"""The layer's parts: plan where each assignment goes, copy tokens there, and sum them back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure.capacity import Capacity, as_capacity, queue_slots
from puremoe.pure.checks import Checker
from puremoe.pure.permute import combine_p, gather_p
from puremoe.pure.routing import Routing, checked
from puremoe.pure.sort import sort_p


class Plan(NamedTuple):
    """Where assignments lie among ``R`` rows, sorted by expert and with the spare ones last.

    Attributes:
        targets: ``[T, K]``, each assignment's row, or -1 if it was dropped.
        sources: ``[R]``, each row's assignment ``t * K + k``, or -1 if it is spare.
        offsets: ``[E + 1]``, the row at which each expert starts.
    """

    targets: Tensor
    sources: Tensor
    offsets: Tensor

    @property
    def sizes(self) -> Tensor:
        """``[E]``, how many rows each expert has."""
        return self.offsets[..., 1:] - self.offsets[..., :-1]

    @property
    def kept(self) -> Tensor:
        """``[T, K]``, which assignments have a row."""
        return self.targets >= 0


def plan(
    routing: Routing, *, capacity: Capacity | int | None = None, key: Tensor | None = None
) -> Plan:
    """Give each kept assignment a row. ``R`` is ``T * K``, or fewer if the capacity allows no more.

    An expert id that is out of range raises, or on a GPU fails a device-side assertion.

    Args:
        routing: A router's result.
        capacity: A ``Capacity``, a number of slots for each expert, or ``None`` to drop nothing.
        key: For a capacity whose priority is a lottery.

    >>> plan(TopK(1)(torch.eye(3)[[2, 0, 2]])).sizes
    tensor([1, 0, 2], dtype=torch.int32)
    """
    return bounded_plan(checked("plan", routing), capacity, key)


def bounded_plan(
    routing: Routing, capacity: Capacity | int | None, key: Tensor | None, slots: int | None = None
) -> Plan:
    """``plan`` for a checked routing, in which no expert is known to keep more than ``slots``."""
    experts, kept, count = routing.experts, routing.kept, routing.logits.shape[-1]
    tokens, k = math.prod(experts.shape[:-1]), experts.shape[-1]
    if tokens * k >= 2**31:
        raise ValueError(f"plan: {tokens} tokens with {k} choices pass 2^31; split the batch")
    rows = tokens * k if slots is None else min(tokens * k, count * slots)
    if capacity is not None:
        capacity = as_capacity("plan", capacity).sized_for(experts)
        kept = queue_slots(routing, capacity, key=key) >= 0
        rows = min(rows, capacity.groups(tokens) * count * capacity.fillable(tokens, count, k))
    targets, sources, offsets = sort_p(as_matrix(experts), as_matrix(kept), count, rows)
    return Plan(with_axes(targets, experts), sources, offsets)


def dispatch(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Copy each token to the rows of its assignments.

    Args:
        x: ``[T, D]``.
        plan: From ``plan``.
        weights: ``[T, K]``, to weigh the tokens before their experts instead of after.

    Returns:
        ``[R, D]``. Spare rows are zero.
    """
    scale = _scale("dispatch", "x", x, plan, weights, plan.targets.shape[:-1])
    return gather_p(as_matrix(x), scale, as_matrix(plan.targets), plan.sources)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    """Sum each token's rows, in at least float32. A dropped assignment adds exactly zero.

    Args:
        rows: ``[R, D]``. Spare rows are never read.
        plan: From ``plan``.
        weights: ``[T, K]``, or ``None`` for a plain sum.

    Returns:
        ``[T, D]``.
    """
    scale = _scale("combine", "rows", rows, plan, weights, plan.sources.shape)
    return with_axes(combine_p(rows, scale, as_matrix(plan.targets), plan.sources), plan.targets)


def as_matrix(x: Tensor) -> Tensor:
    """``x`` with exactly one token axis."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_axes(x: Tensor, like: Tensor) -> Tensor:
    """Undo ``as_matrix(like)`` on ``x``."""
    return x if like.ndim == 2 else x.reshape((*like.shape[:-1], *x.shape[1:]))


def _scale(
    caller: str, name: str, x: Tensor, plan: Plan, weights: Tensor | None, leading: tuple[int, ...]
) -> Tensor | None:
    """Check the arguments, and give the weights as the kernels take them."""
    check = Checker(caller)
    check.floating(name, x, (*leading, "D"))
    for field, indices in ("targets", plan.targets), ("sources", plan.sources):
        check.tensor(f"plan.{field}", indices)
        check.same_device(f"plan.{field}", indices, name, x)
        if indices.dtype != torch.int32 or plan.sources.ndim != 1:
            seen = f"{indices.dtype} {list(indices.shape)}"
            raise check.fail(f"plan.{field} is {seen}; pass one plan, as pm.plan made it")
    if weights is None:
        return None
    check.floating("weights", weights, plan.targets.shape)
    check.same_device("weights", weights, name, x)
    return as_matrix(cast(weights, wide(x.dtype)))
