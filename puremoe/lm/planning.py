"""What a step of ``puremoe train`` with AdamW costs a rank under each layout, from its sizes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import optree

from puremoe.lm.layout import Layout
from puremoe.lm.model import Model, block_shapes, block_specs

_FLOAT = 4  # Bytes of a parameter, and of an entry between two blocks.
_SHOWN = 20


class Job(NamedTuple):
    model: Model
    batch: int
    context: int
    microbatches: int
    on_gpu: bool  # There products are in 16 bits, and the exchange is the static one.


class Devices(NamedTuple):
    """So many, each with these bytes, bytes sent a second, and operations a second."""

    number: int
    memory: float
    bandwidth: float
    speed: float


class _Leaf(NamedTuple):
    """Bytes that a rank holds, that it uses when they are gathered, and how many hold the same."""

    held: float
    used: float
    copies: int


class Estimate:
    """One step of a job, for the average rank."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self.job, self.layout, self.model = job, layout, replace(job.model, layout=layout)
        self.tokens = job.batch * job.context / layout.batch_ranks / job.microbatches
        self.blocks, self.ticks = job.model.layers // layout.pp, job.microbatches + layout.pp - 1
        self.width = 2 if job.on_gpu else _FLOAT
        self.block = list(self._block_leaves())
        ends = 2 * 256 * job.model.dim * _FLOAT
        self.leaves = [*self.block * self.blocks, _Leaf(ends, ends, layout.batch_ranks)]

    @property
    def idle(self) -> float:
        """The share of the time for which a pipeline's rank has no micro-batch."""
        return 1 - self.job.microbatches / self.ticks

    @property
    def sent(self) -> float:
        """Bytes."""
        pp, dim, runs = self.layout.pp, self.model.dim, self.blocks * self.ticks
        # A reduce-scatter of the gradients, and an all-gather of what the optimizer made of them.
        step = sum(2 * leaf.held * (1 - 1 / leaf.copies) for leaf in self.leaves)
        gathers = 3 * sum(leaf.used - leaf.held for leaf in self.block)
        passes = 3 if self.model.recomputes else 2
        row = 2 * dim * self.width + 2 * self.model.top_k * _FLOAT
        exchange = passes * (self.layout.ep - 1) * self.tokens * self._chance * row
        # Each tick's results go on, and the last are summed over the ranks. So are the gradients.
        handed = (self.ticks - 1 + 2 * self.job.microbatches) * (1 - 1 / pp)
        return step + runs * (gathers + exchange) + handed * self.tokens * (2 * dim * _FLOAT + 8)

    @property
    def state(self) -> float:
        """Bytes of the parameters and the two moments."""
        return sum(leaf.held * (1 + 2 / leaf.copies) for leaf in self.leaves)

    @property
    def memory(self) -> float:
        """Bytes at the peak: as the backward pass begins, as it ends, or in the optimizer."""
        held = sum(leaf.held for leaf in self.leaves)
        copied = sum(leaf.held for leaf in self.leaves if leaf.copies > 1)
        is_piped, is_gathered = self.layout.pp > 1, self.layout.fs > 1
        sums = held if self.job.microbatches > 1 else 0
        kept, working = self._activations()
        # A block, its gradient and the next block; or an idle rank's copy and its gradient.
        block = sum(leaf.used for leaf in self.block) * (3 if is_gathered else 2 * is_piped)
        ending = held + (0 if is_piped else sums)
        backward = copied + block + working + max(kept + sums, ending)
        update = held + copied + sum(2 * x.held / x.copies for x in self.leaves if x.copies > 1)
        return self.state + max(backward, update)

    def seconds(self, devices: Devices) -> float:
        """If nothing overlaps."""
        model = self.model
        weights = model.dim * (4 * model.dim + 3 * model.top_k * model.hidden + self.job.context)
        operations = 2 * weights * (4 if model.recomputes else 3) * self.tokens
        return operations * self.blocks * self.ticks / devices.speed + self.sent / devices.bandwidth

    @property
    def _chance(self) -> float:
        """That a token is sent to a given rank, if routing is uniform."""
        experts, k = self.model.experts, self.model.top_k
        elsewhere = experts - experts // self.layout.ep
        misses = math.prod(max(elsewhere - i, 0) / (experts - i) for i in range(min(k, 64)))
        return 1 if self.job.on_gpu else 1 - misses

    def _activations(self) -> tuple[float, float]:
        """Bytes that the forward pass keeps, and that a block or the head needs beside them."""
        model, ep = self.model, self.layout.ep
        between = float(model.dim * _FLOAT)
        rows = ep * self._chance if ep > 1 else 0.0
        assignments = model.top_k * (ep if self.job.on_gpu else 1)
        experts = (rows * model.dim + 2 * assignments * model.hidden) * self.width
        routing = 2 * model.experts * _FLOAT
        inner = 4 * between + 7 * model.dim * self.width + experts + routing
        head = 3 * between + 3 * 256 * _FLOAT
        if self.layout.pp > 1:  # The input and the head are those of all micro-batches at once.
            kept = (self.blocks * self.ticks + 2 * self.job.microbatches) * between
            head *= self.job.microbatches
        else:
            kept = self.blocks * (between + routing if model.recomputes else inner)
        working = inner * model.recomputes + experts + 2 * between
        return self.tokens * kept, self.tokens * max(working, head)

    def _block_leaves(self) -> Iterator[_Leaf]:
        sizes = self.layout._asdict()
        both: Any = block_shapes(self.model), block_specs(self.model)
        for x, spec in zip(*map(optree.tree_leaves, both), strict=True):
            pieces = math.prod(sizes[axis] for axis in spec.axes)
            held = _FLOAT * x.numel() / pieces
            used = held * (self.layout.fs if "fs" in spec.axes else 1)
            yield _Leaf(held, used, self.layout.batch_ranks // pieces)


def estimates(job: Job, devices: Devices) -> list[Estimate]:
    """Of every layout that the sizes allow: those that fit by their time, then the rest by size."""
    model, n = job.model, devices.number
    layouts = [
        Layout(pp, n // (pp * ep * fs), fs, ep)
        for pp in _divisors(math.gcd(n, model.layers))
        for ep in _divisors(math.gcd(n // pp, model.experts))
        for fs in _divisors(n // (pp * ep))
    ]
    sizes = model.layers, model.experts, job.batch, job.microbatches
    found = [Estimate(job, layout) for layout in layouts if not layout.problem(*sizes)]
    if not found:
        raise ValueError(
            f"no layout of {n} devices divides --batch {job.batch} into --microbatches "
            f"{job.microbatches} for each rank; try --batch {n * job.microbatches}"
        )
    return sorted(found, key=lambda x: (max(x.memory, devices.memory), x.seconds(devices)))


def table(job: Job, devices: Devices) -> Iterator[str]:
    """The lines that ``puremoe plan`` prints."""
    found = estimates(job, devices)
    yield f"{job.model.parameters:,} parameters. Estimates for one rank and one step, best first:"
    yield "pipeline   data  shard  expert   memory GiB    sent GiB   idle      seconds"
    for x in found[:_SHOWN]:
        pp, dp, fs, ep = x.layout
        costs = f"{x.memory / 2**30:13,.3f}{x.sent / 2**30:12,.3f}{x.idle:7.0%}"
        verdict = "  does not fit" * (x.memory > devices.memory)
        yield f"{pp:8}{dp:7}{fs:7}{ep:8}{costs}{x.seconds(devices):13,.4f}{verdict}"
    if len(found) > _SHOWN:
        yield f"and {len(found) - _SHOWN:,} more"
    if found[0].memory > devices.memory:
        yield "None fits. Try --remat, more --microbatches or more devices."
    else:
        yield f"For the first, add to puremoe train: {found[0].layout.flags}"


def _divisors(n: int) -> list[int]:
    small = [i for i in range(1, math.isqrt(n) + 1) if n % i == 0]
    return sorted({*small, *(n // i for i in small)})
