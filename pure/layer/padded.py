"""Experts across ranks, with a capacity: every expert's slots travel, whether filled or not.

No shape depends on the routing, so the host never waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels.precision import cast, wide
from puremoe.pure.layer.config import MoEConfig
from puremoe.pure.layer.exchange import Experts, Peers
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.capacity import as_capacity
from puremoe.pure.routers.dispatch import Plan

_FEW_SLOTS = 2**16  # Up to this, a fixed number is used as it is, and the hosts need no message.


def apply(
    peers: Peers,
    run: Experts,
    x: Tensor,
    experts: Tensor,
    plan: Plan,
    weights: Tensor,
    config: MoEConfig,
) -> Tensor:
    """The weighted sum of each token's ``experts``, of which ``plan`` says which are kept."""
    chunks, (tokens, k) = peers.layout.chunks, experts.shape
    capacity = as_capacity("moe", config.capacity or 0)
    if capacity.slots is not None and capacity.slots <= _FEW_SLOTS and not capacity.group_size:
        slots = capacity.slots
    else:  # A rank with more tokens has more slots.
        slots = capacity.groups(tokens) * capacity.fillable(tokens, config.gate_outputs, k)
        slots = max(peers.group.lengths(slots))
        plan = plan._replace(offsets=peers.group.same_length(plan.offsets, tokens))
    if slots * config.num_experts >= 2**31:
        raise ValueError(
            f"moe: {config.num_experts} experts with {slots} slots pass 2^31 rows, all of which "
            "would travel; lower the capacity, or use None"
        )
    width = -(-slots // chunks)
    places = torch.arange(chunks * width, device=x.device).view(chunks, 1, width)
    targets, sources = _in_slots(plan, experts, places)

    weights = cast(weights, wide(x.dtype))
    before, after = (weights, None) if config.weighting == "before" else (None, weights)
    rows = gather_p(x, before, targets, sources)
    pieces = rows.unflatten(0, (chunks, peers.owners, peers.experts * width)).unbind()
    filled = peers.send(peers.to_sharers(plan.sizes.view(peers.owners, peers.experts)))()

    # All chunks set out at once. Each is computed as it arrives, and sent back behind the others.
    arrivals = [peers.send(peers.to_sharers(piece)) for piece in pieces]
    returns = [
        peers.send(_serve(run, arrive(), place < filled[..., None]))
        for arrive, place in zip(arrivals, places, strict=True)
    ]
    results = [_sum_shares(peers, arrive()) for arrive in returns]
    rows = (torch.cat(results) if chunks > 1 else results[0]).flatten(0, 1)
    return combine_p(
        rows, after if after is None else cast(after, wide(rows.dtype)), targets, sources
    )


def _in_slots(plan: Plan, experts: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The plan's targets and sources, once its rows lie in a buffer ``[chunks, E, width]``."""
    starts, width = plan.offsets[:-1].long(), max(places.shape[-1], 1)
    experts = experts.where(plan.kept, 0)
    slot = plan.targets - starts[experts]
    targets = (slot // width * len(starts) + experts) * width + slot % width
    spare = len(plan.sources)
    rows = (starts[:, None] + places).where(places < plan.sizes[:, None], spare)
    sources = F.pad(plan.sources, (0, 1), value=-1)[rows.flatten()]
    return targets.where(plan.kept, -1).int(), sources


def _serve(run: Experts, pieces: Tensor, filled: Tensor) -> Tensor:
    """This rank's experts on each sender's slots. Those not ``filled [n, experts, width]`` idle."""
    count, rows = filled.shape[1], pieces.flatten(0, 1)
    experts = torch.arange(count, device=rows.device)[:, None].expand(filled.shape)
    plan = Plan(*sort_p(experts.reshape(-1, 1), filled.flatten()[:, None], count, len(rows)))
    ones = torch.ones((len(rows), 1), dtype=wide(rows.dtype), device=rows.device)
    return run(rows, plan, ones).unflatten(0, pieces.shape[:2])


def _sum_shares(peers: Peers, pieces: Tensor) -> Tensor:
    if peers.sharers == 1:
        return pieces
    return pieces.unflatten(0, (peers.owners, peers.sharers)).sum(1, dtype=pieces.dtype)
