"""Routers whose choice for a token depends on the rest of the batch, which other ranks hold."""

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.pure.routing import Router, Routing, checked, each_field, masked
from puremoe.pure.sharding.mesh import Group


def across_ranks(router: Router, group: Group) -> Router:
    """``router``, choosing for this rank's tokens as it would on one device that had them all."""

    def route(
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        tokens, device = len(logits), logits.device
        lengths = group.lengths(tokens)
        real = torch.ones(tokens, dtype=torch.bool, device=device) if mask is None else mask
        real = group.same_length(real, tokens)

        def joined(x: Tensor) -> Tensor:
            rows = group.gather(F.pad(x, (0, 0, 0, max(lengths) - tokens))).unbind()
            return torch.cat([row[:n] for row, n in zip(rows, lengths, strict=True)])

        # The mask travels as a last column, since ranks need not agree on whether there is one.
        both = joined(torch.cat([masked(logits, real), real[:, None].to(logits.dtype)], -1))
        whole = router(both[:, :-1], mask=both[:, -1] > 0, bias=bias, key=key)
        whole = checked("moe", whole, both[:, :-1])
        if len(whole.logits) != len(both):
            raise ValueError(
                f"moe: the router was given all ranks' {len(both)} tokens, and routed "
                f"{len(whole.logits)}. If it holds this rank's own data, give it "
                "traits = RouterTraits(per_token=True)."
            )
        index = group.index()
        start = index * tokens if min(lengths) == max(lengths) else sum(lengths[: int(index)])
        mine = start + torch.arange(tokens, device=device)
        return each_field(lambda field: field.index_select(0, mine), whole)

    return route
