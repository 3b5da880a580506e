"""The layer's test problems, and how a step on them is timed and weighed."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice, pairwise, permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor

import puremoe as pm
from puremoe.pure import tree

Layer = Callable[[Any, Tensor, int], Tensor]  # Of the parameters, the tokens and k.
Step = Callable[[], Any]


class Shape(NamedTuple):
    tokens: int
    dim: int
    hidden: int
    experts: int
    k: int


LARGE = {
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3": Shape(16384, 2048, 768, 128, 8),
    "olmoe": Shape(32768, 2048, 1024, 64, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}
SMALL = Shape(4096, 512, 512, 16, 2)


class Problem:
    """Random weights, tokens and cotangent: by default bfloat16 on a GPU, float32 on a CPU."""

    def __init__(
        self, shape: Shape, device: str = "cuda", dtype: torch.dtype | None = None
    ) -> None:
        tokens, dim, hidden, count, self.k = shape
        dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)

        def draw(*size: int, scale: float = 1) -> Tensor:
            return torch.randn(size, device=device, dtype=dtype).mul_(scale).requires_grad_()

        self.config = pm.MoEConfig(dim, hidden, count, pm.TopK(self.k))
        self.params = {
            "router": {"weight": draw(count, dim, scale=dim**-0.5)},
            "experts": {
                "up": draw(count, 2 * hidden, dim, scale=dim**-0.5),
                "down": draw(count, dim, hidden, scale=hidden**-0.5),
            },
        }
        self.x, self.dy = draw(tokens, dim), draw(tokens, dim).detach()
        self.leaves = tree.leaves((self.params, self.x))

    def puremoe(self, params: Any, x: Tensor, k: int) -> Tensor:
        return pm.moe(params, x, self.config)[0]

    def step(self, layer: Layer) -> Step:
        """The forward and the backward pass."""
        return lambda: torch.autograd.grad(layer(self.params, self.x, self.k), self.leaves, self.dy)

    def memory(self, layer: Layer) -> tuple[int, int]:
        """MiB saved for the backward pass, less the output, and at the peak; beyond the inputs."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = layer(self.params, self.x, self.k)
        saved = torch.cuda.memory_allocated() - before - y.nbytes
        torch.autograd.grad(y, self.leaves, self.dy)
        return saved >> 20, (torch.cuda.max_memory_allocated() - before) >> 20


def milliseconds(steps: dict[str, Step], on_gpu: bool = True, rounds: int = 4) -> dict[str, float]:
    """Medians of five runs a round.

    The steps take turns, so that noise falls on all. Each round has another of their orders,
    because a card at its power limit runs slower after a demanding step than after a light one.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    orders = [*permutations(steps.items())]
    random.Random(0).shuffle(orders)
    for order in islice(cycle(orders), rounds):
        for name, step in order:
            step()
            times[name] += _on_gpu(step, 5) if on_gpu else [_on_cpu(step) for _ in range(5)]
    return {name: statistics.median(runs) for name, runs in times.items()}


def captured(step: Step) -> Step:
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    return lambda _=step: graph.replay()  # The graph reads tensors that only ``step`` keeps alive.


def print_table(rows: Iterable[dict[str, Any]]) -> None:
    """As Markdown, each row as soon as it is ready."""
    for i, row in enumerate(rows):
        if i == 0:
            print("\n|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print("|", " | ".join(cells), "|", flush=True)


def _on_gpu(step: Step, runs: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


def _on_cpu(step: Step) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)
