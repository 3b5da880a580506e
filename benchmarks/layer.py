"""Time the layer beside its peers: ``python -m benchmarks.layer [SHAPE ...]``."""

import argparse
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import peers
from benchmarks.measuring import (
    LARGE,
    SMALL,
    Problem,
    Shape,
    Step,
    captured,
    milliseconds,
    print_table,
)

GPU_SHAPES = {**LARGE, "small": SMALL}
PRODUCTS = "up", "down", "pull back", "down's gradient", "input's gradient", "up's gradient"
PRODUCT_KERNELS = "product", "activate", "plain", "pull_back", "outer"  # Hopper's, and Triton's.


class Figures(NamedTuple):
    times: dict[str, float]  # In a CUDA graph, so that no host holds any back.
    eager: dict[str, float]
    memory: dict[str, str]
    kernels: dict[str, Any]


def on_gpu(shape: Shape) -> Figures:
    problem = Problem(shape)
    layers = {"puremoe": problem.puremoe}
    if find_spec("sonicmoe"):
        from benchmarks import sonic

        layers["SonicMoE"] = sonic.layer
    layers["baseline"] = peers.compiled_baseline()
    steps = {"floor": peers.floor(problem.params, problem.x, problem.k)}
    steps |= {name: problem.step(layer) for name, layer in layers.items()}
    for step in steps.values():  # Compile first, so that no round starts on a cooled card.
        step()
    memory = {name: "{} / {}".format(*problem.memory(layer)) for name, layer in layers.items()}
    kernels = kernel_times(steps["puremoe"], steps["floor"])
    eager = milliseconds(steps, rounds=24) if shape == SMALL else {}  # Every order of four.
    times = milliseconds({name: captured(step) for name, step in steps.items()}, rounds=24)
    return Figures(times, eager, memory, kernels)


def kernel_times(step: Step, floor: Step, runs: int = 5) -> dict[str, Any]:
    """Each product beside the floor's, and the other kernels by their job."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(runs):
            step()
            floor()
        torch.cuda.synchronize()
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    events = [event for event in events if event.device_time and "Memset" not in event.name]
    # A kernel that starts early only waits until the previous one ends.
    ends = [0, *(event.time_range.end for event in events)]
    spans = [
        min(e.device_time, e.time_range.end - end) for e, end in zip(events, ends, strict=False)
    ]
    each = len(events) // runs
    means = [(events[i].name, sum(spans[i::each]) / runs / 1e3) for i in range(each)]
    ours, floors = means[: -len(PRODUCTS)], means[-len(PRODUCTS) :]
    products = [ms for name, ms in ours if name in PRODUCT_KERNELS]
    moving = sum(ms for name, ms in ours if name in ("gather", "combine"))
    pairs = zip(PRODUCTS, products, floors, strict=True)
    return {
        **{job: f"{ms:.2f} / {least:.2f}" for job, ms, (_, least) in pairs},
        "copy, combine": moving,
        "router": sum(ms for _, ms in ours) - sum(products) - moving,
    }


def beside_the_floor(times: dict[str, float]) -> dict[str, str]:
    cells = {name: f"{ms:.2f} ({ms / times['floor']:.2f})" for name, ms in times.items()}
    return cells | {"floor": f"{times['floor']:.2f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*")
    args = parser.parse_args()
    print(torch.cuda.get_device_name())
    found = {name: on_gpu(GPU_SHAPES[name]) for name in args.shapes or GPU_SHAPES}
    print_table({"ms (floors)": name, **beside_the_floor(f.times)} for name, f in found.items())
    print_table({"ms, eager": name, **f.eager} for name, f in found.items() if f.eager)
    print_table({"MiB saved / peak": name, **f.memory} for name, f in found.items())
    print_table({"ms / floor": name, **f.kernels} for name, f in found.items())


if __name__ == "__main__":
    main()
