"""The layer's parts: plan where each assignment goes, copy tokens there, and sum them back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure.checks import Checker
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.capacity import Capacity, as_capacity, queue_slots, within_capacity
from puremoe.pure.routers.routing import Routing, assignments, checked, each_field
from puremoe.pure.severed import guarded, is_severing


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
    routing: Routing,
    *,
    capacity: Capacity | int | None = None,
    key: Tensor | None = None,
    num_experts: int | None = None,
) -> Plan:
    """Give each kept assignment a row. ``R`` is ``T * K``, or fewer if the capacity allows no more.

    An expert id that is out of range raises, or on a GPU fails a device-side assertion.

    Args:
        routing: A router's result.
        capacity: A ``Capacity``, a number of slots for each expert, or ``None`` to drop nothing.
        key: For a capacity whose priority is a lottery.
        num_experts: For a routing that has no logits.

    >>> plan(TopK(1)(torch.eye(3)[[2, 0, 2]])).sizes
    tensor([1, 0, 2], dtype=torch.int32)
    """
    experts, _, kept = assignments("plan", routing)
    if routing.logits is None and num_experts is None:
        raise ValueError("plan: routing.logits is None, so pass num_experts")
    if num_experts is None:
        count = checked("plan", routing).logits.shape[-1]
    else:
        Checker("plan").count("num_experts", count := num_experts)
    tokens, k = math.prod(experts.shape[:-1]), experts.shape[-1]
    rows = tokens * k
    if capacity is not None:
        capacity = as_capacity("plan", capacity).sized_for(experts)
        if capacity.priority == "position":
            kept = within_capacity(as_matrix(experts), as_matrix(kept), capacity, count)
        else:
            kept = queue_slots(routing, capacity, key=key) >= 0
        rows = min(rows, count * capacity.in_all_groups(tokens, count, k))
    found = sorted_plan(as_matrix(experts), as_matrix(kept), count, rows)
    return found._replace(targets=with_axes(found.targets, experts))


def sorted_plan(experts: Tensor, kept: Tensor, count: int, rows: int) -> Plan:
    """The plan for ``experts [T, K]`` among ``count``. What exceeds the ``rows`` is dropped."""
    check_size(*experts.shape)
    return Plan(*sort_p(experts, kept, count, rows))


def check_size(tokens: int, k: int) -> None:
    if tokens * k >= 2**31:
        raise ValueError(f"plan: {tokens} tokens with {k} choices pass 2^31; split the batch")


def dispatch(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Copy each token to the rows of its assignments.

    Args:
        x: ``[T, D]``, or ``[T, K, D]`` with a row for each choice.
        plan: From ``plan``.
        weights: ``[T, K]``, to weigh the tokens before their experts instead of after.

    Returns:
        ``[R, D]``. Spare rows are zero.
    """
    is_per_choice = isinstance(x, Tensor) and x.ndim > plan.targets.ndim
    leading = plan.targets.shape if is_per_choice else plan.targets.shape[:-1]
    scale, targets = _scale("dispatch", "x", x, plan, weights, leading), as_matrix(plan.targets)
    if is_per_choice:  # Each choice is then a token that has one.
        targets = targets.reshape(targets.numel(), 1)
        scale = None if scale is None else scale.reshape(targets.shape)
    return gather_p(as_matrix(x), scale, targets, plan.sources)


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


def as_vector(mask: Tensor) -> Tensor:
    """The same for a value that has only token axes."""
    return mask if mask.ndim == 1 else mask.reshape(mask.numel())


def with_axes(x: Tensor, like: Tensor) -> Tensor:
    """Undo ``as_matrix(like)`` on ``x``."""
    return x if like.ndim == 2 else x.reshape((*like.shape[:-1], *x.shape[1:]))


def shaped_like(routing: Routing, x: Tensor) -> Routing:
    """``routing`` for the caller, with the token axes of ``x``."""
    if x.ndim == 2 and not is_severing():
        return routing
    return each_field(lambda field: guarded(with_axes(field, x)), routing)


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
