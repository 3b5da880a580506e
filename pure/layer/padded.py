"""Experts across ranks, with a capacity: every expert's slots travel, whether filled or not.

No shape depends on the routing, so the host never waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels.precision import cast, wide
from puremoe.pure.layer.config import MoEConfig
from puremoe.pure.layer.exchange import Arrival, Peers
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.capacity import as_capacity
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.sharding.mesh import Later

_FEW_SLOTS = 2**16  # Up to this, a fixed number is used as it is, and the hosts need no message.


class Padded:
    """An ``Exchange`` of buffers that have a fixed size."""

    def __init__(self, peers: Peers, config: MoEConfig) -> None:
        self.peers, self.config = peers, config

    def dispatch(
        self, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
    ) -> Sequence[Callable[[], Arrival]]:
        peers, config = self.peers, self.config
        chunks, (tokens, k) = peers.parallel.chunks, experts.shape
        capacity = as_capacity("moe", config.capacity or 0)
        if capacity.slots is not None and capacity.slots <= _FEW_SLOTS and not capacity.group_size:
            slots = capacity.slots
        else:  # A rank with more tokens has more slots.
            slots = max(peers.group.lengths(capacity.in_all_groups(tokens, config.gate_outputs, k)))
            plan = plan._replace(offsets=peers.group.same_length(plan.offsets, tokens))
        if slots * config.num_experts >= 2**31:
            raise ValueError(
                f"moe: {config.num_experts} experts with {slots} slots pass 2^31 rows, all of "
                "which would travel; lower the capacity, or use None"
            )
        width = -(-slots // chunks)
        places = torch.arange(chunks * width, device=x.device).view(chunks, 1, width)
        self.plan, self.piece = in_slots(plan, experts, places), peers.experts * width

        weights = cast(weights, wide(x.dtype))
        before = weights if config.weighting == "before" else None
        self.after = weights if before is None else None
        pieces = gather_p(x, before, *self.plan).unflatten(0, (chunks, peers.owners, self.piece))
        filled = peers.send(peers.to_sharers(plan.sizes.view(peers.owners, peers.experts)))()
        return [
            partial(_receive, peers.send(peers.to_sharers(piece)), place < filled[..., None])
            for piece, place in zip(pieces.unbind(), places, strict=True)
        ]

    def combine(self, results: Sequence[Later]) -> Tensor:
        peers, shape = self.peers, (self.peers.group.size, self.piece)
        returns = [peers.send(result().unflatten(0, shape)) for result in results]
        sums = [_sum_shares(peers, arrive()) for arrive in returns]
        rows = (torch.cat(sums) if len(sums) > 1 else sums[0]).flatten(0, 1)
        weights = None if self.after is None else cast(self.after, wide(rows.dtype))
        return combine_p(rows, weights, *self.plan)


def in_slots(plan: Plan, experts: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The plan's targets and sources, once its rows lie in a buffer ``[chunks, E, width]``."""
    starts, width = plan.offsets[:-1].long(), max(places.shape[-1], 1)
    experts = experts.where(plan.kept, 0)
    slot = plan.targets - starts[experts]
    targets = (slot // width * len(starts) + experts) * width + slot % width
    spare = len(plan.sources)
    rows = (starts[:, None] + places).where(places < plan.sizes[:, None], spare)
    sources = F.pad(plan.sources, (0, 1), value=-1)[rows.flatten()]
    return targets.where(plan.kept, -1).int(), sources


def _receive(pieces: Later, filled: Tensor) -> Arrival:
    """Each sender's slots. Those that are not ``filled [n, experts, width]`` get no row."""
    count, rows = filled.shape[1], pieces().flatten(0, 1)
    experts = torch.arange(count, device=rows.device)[:, None].expand(filled.shape)
    plan = Plan(*sort_p(experts.reshape(-1, 1), filled.flatten()[:, None], count, len(rows)))
    ones = torch.ones((len(rows), 1), dtype=wide(rows.dtype), device=rows.device)
    return Arrival(rows, plan, ones)


def _sum_shares(peers: Peers, pieces: Tensor) -> Tensor:
    if peers.sharers == 1:
        return pieces
    return pieces.unflatten(0, (peers.owners, peers.sharers)).sum(1, dtype=pieces.dtype)
