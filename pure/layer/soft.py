"""Soft MoE, whose experts work on weighted means of a sequence's tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.dense import over_tokens
from puremoe.kernels.precision import cast
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import Call
from puremoe.pure.layer.experts import on_rows, weighted_sum
from puremoe.pure.ops.linear import linear, matmul
from puremoe.pure.ops.permute import sort_p
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.routers.routing import RouterTraits, Routing, masked
from puremoe.pure.routers.top_k import ranked


@dataclass(frozen=True)
class Soft:
    """Soft MoE (Puigcerver et al., 2023): experts work on weighted means of a sequence's tokens.

    It mixes tokens instead of choosing, so it works only as ``moe``'s router. The gate has one
    output for each slot, and a sequence is the last token axis.

    Args:
        slots: Slots for each expert.
    """

    slots: int = 1

    def __post_init__(self) -> None:
        Checker("Soft").count("slots", self.slots)

    @property
    def traits(self) -> RouterTraits:
        return RouterTraits(slots=self.slots)

    def __call__(self, logits: Tensor, **options: Any) -> Routing:
        raise TypeError("Soft: it mixes tokens instead of choosing for them; pass it to moe")


def mix(call: Call, params: Any, x: Tensor, logits: Tensor, length: int) -> tuple[Tensor, Routing]:
    """Soft MoE on sequences of ``length`` tokens. Its routing sums each expert's slots."""
    config, mask = call.config, call.mask
    if call.ranks and call.ranks.budget:
        raise call.check.fail("Soft drops nothing, so it takes no budget for each rank")
    count, slots = config.num_experts, logits.shape[-1] // config.num_experts
    sequences = len(x) // max(length, 1)
    x, logits = masked(x, mask), masked(logits, mask)
    bids = logits if mask is None else logits.where(mask[:, None], torch.finfo(logits.dtype).min)

    def by_sequence(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (sequences, length))

    inputs = over_tokens(matmul, cast(by_sequence(bids).softmax(1), x.dtype), by_sequence(x))
    rows = inputs.unflatten(1, (count, slots)).transpose(0, 1).flatten(0, 2)
    if call.ranks:  # Each slot travels as a token with one choice.
        owners = torch.arange(count, device=x.device).repeat_interleave(sequences * slots)[:, None]
        every = torch.ones_like(owners, dtype=torch.bool)
        plan = Plan(*sort_p(owners, every, count, len(rows)))
        rows = weighted_sum(call, params, rows, owners, plan, every.to(logits.dtype))
    else:
        offsets = torch.arange(count + 1, dtype=torch.int32, device=x.device) * (sequences * slots)
        rows = on_rows(params, rows, offsets, config)
    outputs = rows.unflatten(0, (count, sequences, slots)).transpose(0, 1).flatten(1, 2)
    y = linear(cast(by_sequence(logits.softmax(-1)), rows.dtype), outputs.mT).flatten(0, 1)
    pooled = logits.unflatten(-1, (count, slots)).logsumexp(-1)
    return masked(y, mask), ranked("Soft", pooled, None, mask, None)
