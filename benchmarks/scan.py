"""A derivative through a training run, beside the run: ``python -m benchmarks.scan``."""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from benchmarks.measuring import Shape, print_table
from benchmarks.memory import peak_on_cpu

# The layer, and the numbers of steps. The loop that keeps everything takes only the first.
SIZES = {
    "cuda": (Shape(16384, 512, 512, 16, 2), (20, 1000)),
    "cpu": (Shape(1024, 128, 128, 8, 2), (20, 100)),
}
GRAPH = "`scan` in `cuda_graph`"


def unrolled(f: Callable[..., Any], carry: Any, length: int) -> tuple[Any, None]:
    for _ in range(length):
        carry, _ = f(carry, None)
    return carry, None


def training(shape: Shape, device: str, loop: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """The last loss, as a function of the rate."""
    config = pm.MoEConfig(shape.dim, shape.hidden, shape.experts, pm.TopK(shape.k))
    first = pm.init_moe(pm.key(0), config, device=device)
    x, target = pm.normal(pm.key(1), (2, shape.tokens, shape.dim), device=device)

    def loss(params: Any) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return (pm.moe(params, x, config)[0].float() - target).square().mean()

    def run(lr: Tensor) -> Tensor:
        adamw = pm.adamw(lr, eps_root=1e-12)

        def step(carry: Any, _: None) -> Any:
            return adamw.step(carry[0], pm.value_and_grad(loss)(carry[0])[1], carry[1]), None

        return loss(loop(step, (first, adamw.init(first)), length=steps)[0][0])

    return run


def slope_of(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda lr: pm.value_and_grad(run)(lr)[1]


def seconds(f: Callable[[], Any]) -> float:
    start = time.perf_counter()
    float(f())
    return time.perf_counter() - start


def peak_and_seconds(f: Callable[[], Any], device: str) -> tuple[int, float]:
    if device == "cpu":  # The profiler would slow it down.
        return peak_on_cpu(f), seconds(f)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, taken = torch.cuda.memory_allocated(), seconds(f)
    return torch.cuda.max_memory_allocated() - before, taken


def rows(device: str) -> Iterator[dict[str, Any]]:
    (shape, (short, long)), lr = SIZES[device], torch.tensor(1e-3, device=device)
    cases = [("A loop", unrolled, short), ("`scan`", pm.scan, short), ("`scan`", pm.scan, long)]
    cases += [(GRAPH, pm.scan, short)] if device == "cuda" else []
    for name, loop, steps in cases:
        run = training(shape, device, loop, steps)
        wrap: Any = pm.cuda_graph if name == GRAPH else lambda f: f
        alone, slope = (partial(wrap(f), lr) for f in (run, slope_of(run)))
        for _ in range(2 if steps == short else 0):  # The long case finds everything warm.
            float(alone() + slope())
        plain, (peak, both) = seconds(alone), peak_and_seconds(slope, device)
        times = {"The run, s": plain, "Its derivative, s": both, "Ratio": both / plain}
        yield {"": name, "Steps": steps, "Peak MiB": "" if name == GRAPH else peak >> 20, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=SIZES)
    print_table(rows(parser.parse_args().device))


if __name__ == "__main__":
    main()
