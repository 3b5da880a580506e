"""Time the layer beside its peers: ``python -m benchmarks.layer [SHAPE ...] [--chart FILE]``."""

import argparse
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import peers
from benchmarks.measuring import LARGE, SMALL, Problem, Shape, Step, milliseconds, print_table

GPU_SHAPES = {**LARGE, "small": SMALL}
PRODUCTS = "up", "down", "pull back", "down's gradient", "input's gradient", "up's gradient"
PRODUCT_KERNELS = "product", "activate", "plain", "pull_back", "outer"  # Hopper's, and Triton's.


class Figures(NamedTuple):
    times: dict[str, float]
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
    if shape == SMALL:  # Where the host sets the pace, compiling need not help.
        steps["baseline, eager"] = problem.step(peers.baseline)
    for step in steps.values():  # Compile first, so that no round starts on a cooled card.
        step()
    times = milliseconds(steps, rounds=24)  # Every order of four.
    memory = {name: "{} / {}".format(*problem.memory(layer)) for name, layer in layers.items()}
    return Figures(times, memory, kernel_times(steps["puremoe"], steps["floor"]))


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


def draw(times: dict[str, dict[str, float]], card: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    colours = {"puremoe": "#1f6feb", "SonicMoE": "#e8913a", "baseline": "#9aa4af"}
    names = [name for name in colours if all(name in row for row in times.values())]
    for i, name in enumerate(names):
        places = [place + (i - (len(names) - 1) / 2) * 0.27 for place in range(len(times))]
        speeds = [100 * row["floor"] / row[name] for row in times.values()]
        label = "compiled grouped_mm" if name == "baseline" else name
        bars = axes.bar(places, speeds, 0.25, label=label, color=colours[name])
        axes.bar_label(bars, [f"{row[name]:.1f} ms" for row in times.values()], fontsize=7.5)
    axes.set_xticks(range(len(times)), list(times))
    axes.set(ylim=(0, 108), ylabel="Speed, % of the bare products'")
    axes.set_title(f"The layer's forward and backward pass, bfloat16, {card}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left", fontsize=9)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--chart", metavar="FILE", help="draw the large shapes' GPU times")
    args = parser.parse_args()
    print(card := torch.cuda.get_device_name())
    found = {name: on_gpu(GPU_SHAPES[name]) for name in args.shapes or GPU_SHAPES}
    print_table({"ms (floors)": name, **beside_the_floor(f.times)} for name, f in found.items())
    print_table({"MiB saved / peak": name, **f.memory} for name, f in found.items())
    print_table({"ms / floor": name, **f.kernels} for name, f in found.items())
    if args.chart:
        draw({name: f.times for name, f in found.items() if name in LARGE}, card, args.chart)


if __name__ == "__main__":
    main()
