"""Experts across ranks, with nothing dropped.

A token goes once to each rank that has any of its experts, together with its choices and their
weights. That rank runs the whole fused layer on what it receives, and returns one row for each.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.means import count_choices
from puremoe.pure.layer.exchange import Arrival, Peers
from puremoe.pure.ops.permute import combine_p, gather_p, sort_p
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.sharding.mesh import Later


class _Chunk(NamedTuple):
    """A run of tokens that is on its way.

    Attributes:
        plan: The rows that left, sorted by rank.
        table: ``[n, n]``, the rows that each rank sends to each.
        assignments: Room for the assignments that the arriving rows bring for this rank's experts.
    """

    plan: Plan
    table: Tensor
    assignments: int
    rows: Later
    choices: Later


class Dropless:
    """An ``Exchange`` whose messages are as long as the routing makes them."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def dispatch(
        self, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
    ) -> Sequence[Callable[[], Arrival]]:
        peers, group, chunks = self.peers, self.peers.group, self.peers.parallel.chunks
        kept = group.same_length(plan.kept, len(x))
        choices = as_choices(x, experts, kept, weights)
        lengths = [(len(x) + i) // chunks for i in range(chunks)]

        def cut(x: Tensor) -> tuple[Tensor, ...]:
            return x.split(lengths) if chunks > 1 else (x,)

        pairs = zip(cut(experts), cut(kept), strict=True)
        planned = [_plan(peers, *pair) for pair in pairs]
        # [chunk, rows or assignments, sender, receiver]: the host waits for the device only here.
        counts = group.stack(torch.stack([counts for _, counts in planned]))
        tables = group.readable(counts).movedim(0, 2)
        self.sent = [
            _send(peers, leaving, *rest)
            for (leaving, _), *rest in zip(planned, tables, cut(x), cut(choices), strict=True)
        ]
        return [
            partial(receive, peers, chunk.rows, chunk.choices, chunk.assignments)
            for chunk in self.sent
        ]

    def combine(self, results: Sequence[Later]) -> Tensor:
        returns = [
            self.peers.send_rows(result(), chunk.table.T, len(chunk.plan.sources))
            for result, chunk in zip(results, self.sent, strict=True)
        ]
        sums = [
            combine_p(arrive(), None, chunk.plan.targets, chunk.plan.sources)
            for arrive, chunk in zip(returns, self.sent, strict=True)
        ]
        return torch.cat(sums) if len(sums) > 1 else sums[0]


def as_choices(x: Tensor, experts: Tensor, kept: Tensor, weights: Tensor) -> Tensor:
    """The ids ride with the weights, as floats, which saves a message. Zero means no choice."""
    weights = cast(weights, wide(x.dtype))
    return torch.cat([weights, (experts + 1).where(kept, 0).to(weights.dtype)], -1)


def by_rank(peers: Peers, experts: Tensor, kept: Tensor) -> tuple[Plan, Tensor]:
    """A row for each token and rank that needs it; and the rank of each entry of that plan."""
    tokens, k = experts.shape
    owners = (experts // peers.experts).where(kept, -1).sort(-1).values
    is_new = owners != F.pad(owners[:, :-1], (1, 0), value=-1)
    ranks = owners[..., None] * peers.sharers + torch.arange(peers.sharers, device=owners.device)
    needed = is_new[..., None].expand(ranks.shape)
    most = tokens * min(k, peers.owners) * peers.sharers
    ranks = ranks.flatten(1)
    return Plan(*sort_p(ranks, needed.flatten(1), peers.group.size, most)), ranks


def _plan(peers: Peers, experts: Tensor, kept: Tensor) -> tuple[Plan, Tensor]:
    """That plan, and each rank's rows and assignments."""
    assignments = peers.to_sharers(count_choices(experts // peers.experts, kept, peers.owners))
    plan, _ = by_rank(peers, experts, kept)
    return plan, torch.stack([plan.sizes.long(), assignments])


def _send(peers: Peers, plan: Plan, tables: Tensor, x: Tensor, choices: Tensor) -> _Chunk:
    group, (table, assignments) = peers.group, tables
    most = group.size * len(x)
    leaving = group.room(table.sum(1), len(plan.sources))
    arriving = group.room(table.sum(0), most)
    plan = plan._replace(sources=plan.sources[:leaving])

    def send(values: Tensor) -> Later:
        return peers.send_rows(gather_p(values, None, plan.targets, plan.sources), table, arriving)

    room = group.room(assignments.sum(0), most * (choices.shape[-1] // 2))
    return _Chunk(plan, table, room, send(x), send(choices))


def receive(peers: Peers, rows: Later, choices: Later, assignments: int) -> Arrival:
    """The rows that arrive, with a plan for only this rank's experts."""
    weights, ids = choices().chunk(2, -1)
    experts = ids.detach().long() - 1 - peers.group.index() // peers.sharers * peers.experts
    is_here = (experts >= 0) & (experts < peers.experts)
    plan = Plan(*sort_p(experts, is_here, peers.experts, assignments))
    return Arrival(rows(), plan, weights)
