"""The ranks that a token may be sent to."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.sharding.collectives import start_exchange
from puremoe.pure.sharding.mesh import Group, Later
from puremoe.pure.sharding.ragged import start_ragged

# This rank's experts: (rows [R, D], plan, weights [R, K]) -> each row's weighted sum [R, D].
Experts = Callable[[Tensor, Plan, Tensor], Tensor]


class Peers(NamedTuple):
    """A grid of ``owners`` by ``sharers`` ranks, which is ``group``.

    Attributes:
        owners: How many runs the experts are cut into.
        sharers: How many ranks hold a part of each run's hidden units, and so all need its tokens.
        experts: The experts in a run.
    """

    group: Group
    owners: int
    sharers: int
    experts: int
    layout: Parallel

    def to_sharers(self, x: Tensor) -> Tensor:
        """From a row for each owner to a row for each rank."""
        return x[:, None].expand(-1, self.sharers, *x.shape[1:]).flatten(0, 1)

    def send(self, pieces: Tensor) -> Later:
        layout = self.layout
        return start_exchange(self.group, pieces, layout.hierarchical, layout.chunks > 1)

    def send_rows(self, rows: Tensor, table: Tensor, capacity: int) -> Later:
        layout = self.layout
        return start_ragged(
            self.group, rows, table, capacity, layout.hierarchical, layout.chunks > 1
        )
