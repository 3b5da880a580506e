"""How a run's ranks are divided among the four kinds of parallelism."""

import math
from typing import NamedTuple

import puremoe as pm


class Layout(NamedTuple):
    """The sizes of a mesh's axes.

    Attributes:
        pp: Ranks that divide the blocks, as a pipeline.
        dp: Ranks that hold copies.
        fs: Ranks that divide each block's parameters, and gather them to run it.
        ep: Ranks that divide the experts.
    """

    pp: int = 1
    dp: int = 1
    fs: int = 1
    ep: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh. It leaves out ``pp`` and ``fs`` where they have one rank."""
        return {name: n for name, n in self._asdict().items() if n > 1 or name in ("dp", "ep")}

    @property
    def parallel(self) -> pm.Parallel:
        return pm.Parallel("ep", data=("dp", "fs") if self.fs > 1 else "dp")

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def batch_ranks(self) -> int:
        """How many ranks divide a batch. A pipeline's all work on the same part."""
        return self.size // self.pp

    @property
    def flags(self) -> str:
        return f"--pipeline-ranks {self.pp} --shard-ranks {self.fs} --expert-ranks {self.ep}"

    def __str__(self) -> str:
        kinds = {"pp": "pipeline", "dp": "data", "fs": "shard", "ep": "expert"}
        sizes = " x ".join(map(str, self.sizes.values()))
        return f"{sizes} ({' x '.join(kinds[name] for name in self.sizes)})"

    def problem(self, layers: int, experts: int, batch: int, microbatches: int) -> str | None:
        """Why a run of these sizes cannot be laid out so."""
        if layers % self.pp:
            return f"--pipeline-ranks {self.pp} must divide --layers {layers}"
        if experts % self.ep:
            return f"--expert-ranks {self.ep} must divide --experts {experts}"
        if self.size > 1 and batch % (self.batch_ranks * microbatches):
            return (
                f"--batch {batch} must be a multiple of {self.batch_ranks} ranks times "
                f"--microbatches {microbatches}"
            )
        return None


def divide(ranks: int, experts: int, pp: int, fs: int, ep: int | None) -> Layout:
    """The layout that the flags ask for. By default the experts take as many ranks as they can."""
    left = ranks
    for flag, n in ("--pipeline-ranks", pp), ("--shard-ranks", fs), ("--expert-ranks", ep or 1):
        if left % n:
            rest = "" if left == ranks else f", which are what the other flags leave of {ranks}"
            raise ValueError(f"{flag} {n} must divide {left} ranks{rest}")
        left //= n
    ep = ep or math.gcd(left, experts)
    return Layout(pp, ranks // (pp * fs * ep), fs, ep)
