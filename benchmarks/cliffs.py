"""Look for settings where the GPU layer slows down: ``python -m benchmarks.cliffs [TABLE ...]``."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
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
from puremoe.pure import tree

Rows = Iterator[dict[str, Any]]


def functional() -> Rows:
    """The same scalar loss, differentiated in three ways."""
    for name, shape in {**LARGE, "small": SMALL}.items():
        yield {"ms": name, **_three_ways(Problem(shape))}


def _three_ways(problem: Problem) -> dict[str, float]:
    def loss(params: Any, x: Tensor) -> Tensor:
        return pm.moe(params, x, problem.config)[0].flatten() @ problem.dy.flatten()

    args = tree.map(Tensor.detach, (problem.params, problem.x))
    steps = {
        "autograd": lambda: torch.autograd.grad(loss(problem.params, problem.x), problem.leaves),
        "`pm.value_and_grad`": partial(pm.value_and_grad(loss, argnums=(0, 1)), *args),
        "`torch.func.grad`": partial(torch.func.grad(loss, (0, 1)), *args),
    }
    return milliseconds(steps)


def skew() -> Rows:
    """A constant feature of the tokens biases the router, so that the same code runs."""
    for name, shape in LARGE.items():
        ranks = torch.randperm(shape.experts, device="cuda") + 1.0
        absent = -30.0 * (ranks > shape.experts / 2)
        biases = {"even": 0 * ranks, "Zipf": -ranks.log(), "half empty": absent}
        biases["both"] = absent - ranks.log()
        problems = {load: _biased(Problem(shape), bias) for load, bias in biases.items()}
        times = milliseconds({load: p.step(p.puremoe) for load, p in problems.items()})
        zipf = problems["Zipf"]
        load = pm.routing_stats(pm.moe(zipf.params, zipf.x, zipf.config)[1]).load.float()
        yield {"ms": name, **times, "Zipf's largest load / mean": float(load.max() / load.mean())}


@torch.no_grad()
def _biased(problem: Problem, bias: Tensor) -> Problem:
    problem.x[:, 0], problem.params["router"]["weight"][:, 0] = 1, bias
    return problem


def options() -> Rows:
    """What researchers add to the layer, as a multiple of the time without it."""
    for name, shape in ("small", SMALL), ("fine", LARGE["fine"]), ("qwen3", LARGE["qwen3"]):
        problem = Problem(shape)
        plain, row = problem.step(problem.puremoe), {"Over the plain layer": name}
        for option, step in _with_options(problem, shape).items():
            times = milliseconds(
                {"plain": plain, "with": step}, rounds=60 if name == "small" else 10
            )
            row[option] = f"{times['with'] / times['plain']:.2f}"
        yield row


def _with_options(problem: Problem, shape: Shape) -> dict[str, Step]:
    config, x, one = problem.config, problem.x, torch.ones((), device="cuda")
    grouped = pm.TopK(shape.k, score="sigmoid", scale=2.5, groups=8, keep_groups=4)
    biased = replace(config, expert_bias=True)
    with_biases = pm.init_moe(pm.key(0, device="cuda"), biased, dtype=x.dtype)
    with_biases = tree.map(Tensor.requires_grad_, with_biases)

    def step(config: pm.MoEConfig, params: Any = problem.params, **options: Any) -> Step:
        leaves = tree.leaves((params, x))
        return lambda: torch.autograd.grad(
            pm.moe(params, x, config, **options)[0], leaves, problem.dy
        )

    def with_losses() -> Any:
        y, routing = pm.moe(problem.params, x, config)
        extra = 0.01 * pm.balance_loss(routing) + 0.001 * pm.z_loss(routing)
        return torch.autograd.grad([y, extra], problem.leaves, [problem.dy, one])

    return {
        "A mask": step(config, mask=torch.rand(shape.tokens, device="cuda") > 0.01),
        "Both losses": with_losses,
        "DeepSeek's router": step(
            replace(config, router=grouped), bias=one.new_zeros(shape.experts)
        ),
        "Expert biases": step(biased, with_biases),
        "`ExpertChoice`": step(replace(config, router=pm.ExpertChoice(shape.k))),
    }


def tokens() -> Rows:
    for name, shape in LARGE.items():
        row = {"ms, peak MiB": name}
        for factor in 0.1, 1, 10:
            problem = Problem(shape._replace(tokens=int(shape.tokens * factor)))
            ms = milliseconds({"": problem.step(problem.puremoe)}, rounds=1)[""]
            row[f"{factor} times the tokens"] = f"{ms:.2f}, {problem.memory(problem.puremoe)[1]}"
        yield row


def random_shape(seed: int) -> Shape:
    """Widths are multiples of 8, which the baseline needs."""
    draw = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** draw.random())

    count = between(4, 256)
    widths = 8 * between(32, 512), 8 * between(16, 512)
    return Shape(between(1024, 32768), *widths, count, between(1, min(8, count // 2)))


def shapes() -> Rows:
    for shape in map(random_shape, range(10)):
        problem = Problem(shape)
        layers = {"puremoe": problem.puremoe, "baseline": peers.compiled_baseline()}
        times = milliseconds({name: problem.step(layer) for name, layer in layers.items()})
        yield {"T, D, H, E, K": ", ".join(map(str, shape)), **times}


def graph() -> Rows:
    problem = Problem(SMALL)
    layers = {"puremoe": problem.puremoe, "baseline": peers.compiled_baseline()}
    times = milliseconds({name: captured(problem.step(layer)) for name, layer in layers.items()})
    yield {"µs, captured": "small", **{name: round(1e3 * ms) for name, ms in times.items()}}


@torch.no_grad()
def decoding() -> Rows:
    """Beside the time to read the chosen experts' weights, at the speed of a large copy."""
    source, copy = torch.randn(2, 1 << 28, device="cuda")
    bytes_a_ms = 2 * source.nbytes / milliseconds({"": partial(copy.copy_, source)})[""]
    for name, shape in LARGE.items():
        problem, row = Problem(shape._replace(tokens=64)), {"µs / least": name}
        expert_bytes = sum(weight[0].nbytes for weight in problem.params["experts"].values())
        for count in 1, 2, 4, 8, 16, 32, 64:
            forward = partial(pm.moe, problem.params, problem.x[:count], problem.config)
            least = len(forward()[1].experts.unique()) * expert_bytes / bytes_a_ms
            ms = milliseconds({"": captured(forward)})[""]
            row[f"T = {count}"] = f"{1e3 * ms:.0f} / {1e3 * least:.0f} ({ms / least:.2f})"
        yield row


_FIRST_STEP = """
import time, torch
from benchmarks.measuring import SMALL, Problem
problem = Problem(SMALL)
# Torch starts cuBLAS and autograd.
torch.autograd.grad(problem.x @ problem.x.T[:, :8], problem.x, problem.dy[:, :8])
start = time.perf_counter()
problem.step(problem.puremoe)()
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def first_use() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict.fromkeys(("PUREMOE_CACHE", "TRITON_CACHE_DIR"), folder)
        run = partial(subprocess.check_output, [sys.executable, "-c", _FIRST_STEP], env=env)
        yield {"s": "first step", "cold cache": float(run()), "warm cache": float(run())}


def main() -> None:
    tables = {
        f.__name__: f
        for f in (functional, skew, options, tokens, shapes, graph, decoding, first_use)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    names = parser.parse_args().tables or tables
    print(torch.cuda.get_device_name())
    for name in names:
        print_table(tables[name]())


if __name__ == "__main__":
    main()
