"""How tokens travel to their experts' ranks and back: the interface, and the ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.sharding.collectives import start_exchange
from puremoe.pure.sharding.mesh import Group, Later
from puremoe.pure.sharding.ragged import start_ragged


class Arrival(NamedTuple):
    """A chunk of work for this rank's experts: rows ``[R, D]``, and their weights ``[R, K]``."""

    rows: Tensor
    plan: Plan
    weights: Tensor


class Exchange(Protocol):
    """One round trip. All chunks set out at once, and each is computed while others travel."""

    def dispatch(
        self, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
    ) -> Sequence[Callable[[], Arrival]]:
        """Send the tokens off. Each function waits for one chunk."""

    def combine(self, results: Sequence[Later]) -> Tensor:
        """Send each chunk's result back as soon as it is there, and sum each token's."""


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
    parallel: Parallel

    def to_sharers(self, x: Tensor) -> Tensor:
        """From a row for each owner to a row for each rank."""
        return x[:, None].expand(-1, self.sharers, *x.shape[1:]).flatten(0, 1)

    def send(self, pieces: Tensor) -> Later:
        how = self.parallel
        return start_exchange(self.group, pieces, how.hierarchical, how.chunks > 1)

    def send_rows(self, rows: Tensor, table: Tensor, capacity: int) -> Later:
        how = self.parallel
        return start_ragged(self.group, rows, table, capacity, how.hierarchical, how.chunks > 1)
