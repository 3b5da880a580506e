"""Experts across ranks, with no capacity and no shape that depends on the routing.

As in ``dropless``, a token goes once to each rank that needs it. But every peer is sent as many
rows as it could need, or as a budget allows, filled or not. So the host never reads a count.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from puremoe.pure.layer.dropless import as_choices, by_rank, receive
from puremoe.pure.layer.exchange import Arrival, Peers
from puremoe.pure.layer.padded import in_slots
from puremoe.pure.ops.permute import combine_p, gather_p
from puremoe.pure.routers.capacity import budget_rows
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.sharding.mesh import Later


class Static:
    """An ``Exchange`` with a fixed number of rows for each peer."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    def dispatch(
        self, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
    ) -> Sequence[Callable[[], Arrival]]:
        peers, group, chunks = self.peers, self.peers.group, self.peers.parallel.chunks
        kept = group.same_length(plan.kept, len(x))
        rows, budget = len(x), peers.parallel.budget
        if budget is not None:
            rows, kept = budget_rows(rows, budget), admitted(peers, experts, kept, budget)
        rows = max(group.lengths(rows))  # The hosts know that without asking their devices.
        width = -(-rows // chunks)
        places = torch.arange(chunks * width, device=x.device).view(chunks, 1, width)
        self.slots = in_slots(*by_rank(peers, experts, kept), places)
        self.shape = group.size, width
        room = group.size * width * experts.shape[-1]
        # The choices go first, or the first chunk's would queue behind the last chunk's rows.
        pairs = zip(self._send(as_choices(x, experts, kept, weights)), self._send(x), strict=True)
        return [partial(receive, peers, tokens, choices, room) for choices, tokens in pairs]

    def combine(self, results: Sequence[Later]) -> Tensor:
        returns = [self.peers.send(result().unflatten(0, self.shape)) for result in results]
        rows = [_flat(arrive) for arrive in returns]
        return combine_p(torch.cat(rows) if len(rows) > 1 else rows[0], None, *self.slots)

    def _send(self, values: Tensor) -> list[Later]:
        shape = self.peers.parallel.chunks, *self.shape
        pieces = gather_p(values, None, *self.slots).unflatten(0, shape)
        return [partial(_flat, self.peers.send(piece)) for piece in pieces.unbind()]


def admitted(peers: Peers, experts: Tensor, kept: Tensor, budget: float) -> Tensor:
    """Which of the ``kept [T, K]`` get to their rank. A token queues there with its best choice."""
    (tokens, k), owners = kept.shape, torch.arange(peers.owners, device=kept.device)
    wants = ((experts // peers.experts)[..., None] == owners) & kept[..., None]
    queues = (wants & (wants.cumsum(1) == 1)).transpose(0, 1)  # [K, T, owners]
    places = queues.reshape(k * tokens, peers.owners).cumsum(0).reshape(queues.shape)
    has_row = (queues & (places <= budget_rows(tokens, budget))).any(0)
    return (wants & has_row[:, None]).any(-1)


def _flat(arrive: Later) -> Tensor:
    return arrive().flatten(0, 1)
