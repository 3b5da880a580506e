"""Limiting how many tokens an expert takes.

Each expert has a queue: first choices join it, then second choices, and so on. An assignment's
slot is its place in the queue, and it is dropped if that is past the capacity.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.ops.permute import sort_p
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.routing import Routing, checked

_MOST_IDLE = 2**26  # Entries of a dense dispatch, in slots that no routing could fill.


@dataclass(frozen=True)
class Capacity:
    """How many slots each expert has, and who gets them. Give ``factor`` or ``slots``.

    Args:
        factor: Slots are ``floor(K * factor * T / E)``, where ``T`` includes masked tokens.
        slots: A fixed number of slots.
        per_choice: Round each choice's share: ``K * floor(factor * ceil(T / E))``.
        multiple: Round a factor's slots up to a multiple of this,
        minimum: and then raise them to at least this.
        priority: The order of tokens in the queue: ``"position"``, or ``"score"`` for the largest
            top probability first. With ``"lottery"``, which needs a key, each expert keeps a random
            few of its assignments, and those queue by position.
        group_size: Count ``T`` and the slots within each run of so many tokens.
        per_sequence: Count them within each sequence: along the last token axis, however long.

    >>> Capacity(1.25, multiple=4).per_expert(tokens=100, num_experts=8, k=2)
    32
    """

    factor: float | None = None
    _: KW_ONLY
    slots: int | None = None
    per_choice: bool = False
    multiple: int = 1
    minimum: int = 1
    priority: str = "position"
    group_size: int | None = None
    per_sequence: bool = False

    __repr__ = as_call

    def __post_init__(self) -> None:
        check = Checker("Capacity")
        if (self.factor is None) == (self.slots is None):
            raise check.fail(f"factor is {self.factor} and slots {self.slots}; give exactly one")
        if self.slots is None:
            check.amount("factor", self.factor)
        else:
            check.count("slots", self.slots, least=0)
        check.count("multiple", self.multiple)
        check.count("minimum", self.minimum, least=0)
        check.one_of("priority", self.priority, ("position", "score", "lottery"))
        if self.group_size is not None:
            check.count("group_size", self.group_size)
            if self.per_sequence:
                raise check.fail("group_size and per_sequence are both set; keep one")

    def sized_for(self, x: Tensor) -> "Capacity":
        """With ``per_sequence`` turned into the ``group_size`` that it means for ``x [T, n]``."""
        if not self.per_sequence:
            return self
        length = max(x.shape[-2], 1) if x.ndim > 1 else 1
        return replace(self, per_sequence=False, group_size=length)

    def per_expert(self, tokens: int, num_experts: int, k: int) -> int:
        """Each expert's slots in one group, or without groups in a batch of ``tokens``."""
        if self.factor is None:
            return self.slots or 0
        # As a float, the product could overflow.
        factor = self.factor if self.factor < 2**63 else Fraction(int(self.factor))
        return self._rounded(factor, self.group_size or tokens, num_experts, k)

    def fillable(self, tokens: int, num_experts: int, k: int) -> int:
        """``per_expert``, but no more than an expert would need if it got every assignment."""
        tokens = self.group_size or tokens
        if self.factor is None:
            slots = self.slots or 0
        else:
            slots = self._rounded(min(self.factor, num_experts), tokens, num_experts, k)
        return min(slots, tokens * k)

    def in_all_groups(self, tokens: int, num_experts: int, k: int) -> int:
        return self.groups(tokens) * self.fillable(tokens, num_experts, k)

    def groups(self, tokens: int) -> int:
        if self.group_size and tokens % self.group_size:
            raise ValueError(
                f"Capacity: group_size is {self.group_size}, which does not divide {tokens} "
                "tokens; pad the batch and pass a mask"
            )
        return tokens // self.group_size if self.group_size else 1

    def _rounded(self, factor: float | Fraction, tokens: int, num_experts: int, k: int) -> int:
        if self.per_choice:
            slots = k * math.floor(factor * ((tokens + num_experts - 1) // num_experts))
        else:
            slots = math.floor(k * factor * tokens / num_experts)
        return max((slots + self.multiple - 1) // self.multiple * self.multiple, self.minimum)


def as_capacity(caller: str, capacity: Capacity | int) -> Capacity:
    if isinstance(capacity, Capacity):
        return capacity
    if isinstance(capacity, bool) or not isinstance(capacity, int) or capacity < 0:
        raise ValueError(
            f"{caller}: capacity is {capacity!r}; use None, a number of slots that is not "
            "negative, or Capacity(factor)"
        )
    return Capacity(slots=capacity)


def queue_slots(
    routing: Routing,
    capacity: Capacity | int,
    *,
    key: Tensor | None = None,
    tickets: Tensor | None = None,
) -> Tensor:
    """Find each assignment's slot in its expert's queue.

    Args:
        routing: A router's result. What it does not keep takes no slot.
        capacity: A ``Capacity``, or a number of slots.
        key: Draws the tickets of a lottery.
        tickets: ``[T, E]``, in the key's place: each expert keeps the tokens with the largest.

    Returns:
        ``[T, K]``, with -1 for the dropped.

    >>> queue_slots(TopK(1)(torch.zeros(3, 4)), 2).flatten()
    tensor([ 0,  1, -1])
    """
    routing = checked("queue_slots", routing)
    capacity = as_capacity("queue_slots", capacity).sized_for(routing.experts)
    *leading, k = routing.experts.shape
    tokens, count = math.prod(leading), routing.logits.shape[-1]
    groups, size = capacity.groups(tokens), capacity.group_size or tokens
    limit = capacity.fillable(tokens, count, k)
    experts, kept = routing.experts.reshape(groups, size, k), routing.kept.reshape(groups, size, k)

    if capacity.priority == "lottery":
        drawn = _tickets(routing, key, tickets).reshape(groups, size * k)
        singles = groups, size * k, 1  # Every assignment enters alone, whichever choice it is.
        places = _places_by(drawn, experts.reshape(singles), kept.reshape(singles), count)
        kept = kept & (places < limit).reshape(kept.shape)
    elif tickets is not None:
        raise ValueError(f'queue_slots: tickets need priority="lottery", not {capacity.priority!r}')
    if capacity.priority == "score":
        confidence = routing.probs.detach().amax(-1).reshape(groups, size)
        places = _places_by(confidence, experts, kept, count)
    else:
        places = _places(experts, kept, count)
    return places.where(places < limit, -1).reshape(routing.experts.shape)


def dense_dispatch(
    routing: Routing,
    capacity: Capacity | int,
    *,
    key: Tensor | None = None,
    tickets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Spell a routing out as one-hot tensors, for code written with ``einsum``.

    The arguments are those of ``queue_slots``. With groups, slots are numbered within each. Slots
    that the tokens could never fill take memory here, and more than 2^26 such entries are refused.

    Returns:
        The combine weights ``[T, E, C]``, and the boolean dispatch mask of the same shape.
    """
    capacity = as_capacity("dense_dispatch", capacity)
    slots = queue_slots(routing, capacity, key=key, tickets=tickets)
    count, capacity = routing.logits.shape[-1], capacity.sized_for(slots)
    tokens, k = math.prod(slots.shape[:-1]), slots.shape[-1]
    limit, fillable = capacity.per_expert(tokens, count, k), capacity.fillable(tokens, count, k)
    if max(tokens, 1) * count * (limit - fillable) > _MOST_IDLE:
        raise ValueError(
            f"dense_dispatch: {capacity} gives each expert far more slots than the {fillable} that "
            "the tokens can fill, and each would take memory; lower it"
        )
    # Dropped assignments land in one extra cell, which is cut off.
    cells = (routing.experts * limit + slots).where(slots >= 0, count * limit)

    def spread(values: Tensor) -> Tensor:
        blank = values.new_zeros((*slots.shape[:-1], count * limit + 1))
        return blank.scatter(-1, cells, values)[..., :-1].unflatten(-1, (count, limit))

    return spread(routing.weights.where(slots >= 0, 0)), spread(slots >= 0)


def within_capacity(experts: Tensor, kept: Tensor, capacity: Capacity | int, count: int) -> Tensor:
    """Which of the ``kept [T, K]`` get a slot, by position."""
    capacity, (tokens, k) = as_capacity("plan", capacity), experts.shape
    shape = capacity.groups(tokens), capacity.group_size or tokens, k
    places = _places(experts.reshape(shape), kept.reshape(shape), count).reshape(kept.shape)
    return kept & (places < capacity.fillable(tokens, count, k))


def budget_rows(tokens: int, budget: float) -> int:
    return math.ceil(min(budget, 2**31) * tokens)


def within_budget(kept: Tensor, budget: float) -> Tensor:
    """Which of the ``kept [T, K]`` get a row. They queue as for an expert: first choices first."""
    tokens, k = kept.shape
    places = kept.mT.reshape(tokens * k).cumsum(0).reshape(k, tokens).mT
    return kept & (places <= budget_rows(tokens, budget))


def _tickets(routing: Routing, key: Tensor | None, tickets: Tensor | None) -> Tensor:
    shape, device = routing.logits.shape, routing.logits.device
    if tickets is not None:
        Checker("queue_slots").floating("tickets", tickets, shape)
        return tickets.gather(-1, routing.experts.clamp(0, shape[-1] - 1))
    if key is None:
        raise ValueError('Capacity: priority="lottery" needs a key; pass key=...')
    return keys.uniform(key, routing.experts.shape, dtype=torch.float32, device=device)


def _places(experts: Tensor, kept: Tensor, count: int) -> Tensor:
    """Each assignment's place in its queue, or -1; ``[groups, tokens, choices]``."""
    targets, _, offsets = sort_p(experts, kept, count, experts.shape[1] * experts.shape[2])
    starts = offsets.gather(-1, experts.clamp(0, count).flatten(1)).reshape(experts.shape)
    return (targets - starts).where(targets >= 0, -1).long()


def _places_by(priority: Tensor, experts: Tensor, kept: Tensor, count: int) -> Tensor:
    """The same, when tokens join in order of falling ``priority [groups, tokens]``."""
    order = priority.nan_to_num(-math.inf).argsort(dim=-1, descending=True, stable=True)
    order = order[..., None].expand(experts.shape)
    places = _places(experts.gather(1, order), kept.gather(1, order), count)
    return places.scatter(1, order, places)
