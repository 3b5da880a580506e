"""What lies beyond one gradient, over the plain passes: ``python -m benchmarks.derivatives``."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, jvp

import puremoe as pm
from benchmarks.measuring import LARGE, Problem, Shape, Step, milliseconds, print_table
from benchmarks.memory import peak_on_cpu, peak_on_gpu
from puremoe.pure import tree

# Each shape, and how many sequences of what length make the per-example batch.
GPU_SIZES = {name: (LARGE[name], 32, 512) for name in ("fine", "qwen3", "olmoe")}
CPU_SIZES = {"cpu": (Shape(2048, 1024, 384, 16, 2), 16, 128)}


def clamped(gate: Tensor, up: Tensor) -> Tensor:
    """GPT-OSS's gate."""
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def cases(problem: Problem, sequences: int, length: int) -> dict[str, tuple[Step, Step]]:
    """Each case, and the plain pass that it is measured by."""
    params, x, dy = tree.map(Tensor.detach, (problem.params, problem.x, problem.dy))
    tangent = tree.map(torch.randn_like, params)
    batch = [y[: sequences * length].unflatten(0, (sequences, length)) for y in (x, dy)]

    def layer(params: Any) -> Tensor:
        return pm.moe(params, x, problem.config)[0]

    def loss(params: Any, x: Tensor, dy: Tensor, config: pm.MoEConfig = problem.config) -> Tensor:
        return (pm.moe(params, x, config)[0] * dy).sum()

    gradient, own = pm.value_and_grad(loss), replace(problem.config, activation=pm.Gated(clamped))
    both_ways = partial(pm.value_and_grad(loss, argnums=(0, 1)), params, x, dy)
    return {
        "Your own gate": (partial(both_ways, own), both_ways),
        "`jvp`": (partial(jvp, layer, (params,), (tangent,)), partial(layer, params)),
        "`jvp(grad)`": (
            partial(jvp, partial(grad(loss), x=x, dy=dy), (params,), (tangent,)),
            both_ways,
        ),
        "`per_example_grad_norms`": (
            partial(pm.per_example_grad_norms, loss, params, *batch),
            partial(gradient, params, *batch),
        ),
        "`clipped_grad_sum`": (
            partial(pm.clipped_grad_sum, loss, params, *batch, max_norm=1.0),
            partial(gradient, params, *batch),
        ),
    }


def rows(device: str, only: str) -> Iterator[dict[str, Any]]:
    on_gpu = device == "cuda"
    peak = peak_on_gpu if on_gpu else peak_on_cpu
    for name, (shape, *batch) in (GPU_SIZES if on_gpu else CPU_SIZES).items():
        for case, (step, plain) in cases(Problem(shape, device), *batch).items():
            if only in case:
                ms = milliseconds({"case": step, "plain": plain}, on_gpu, rounds=2 if on_gpu else 1)
                ratios = {"Time": ms["case"] / ms["plain"], "Memory": peak(step) / peak(plain)}
                yield {"Shape": name, "Case": case, "ms": ms["case"], **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cpu", "cuda"))
    parser.add_argument("--only", default="", help="the cases whose name has this")
    args = parser.parse_args()
    print_table(rows(args.device, args.only))


if __name__ == "__main__":
    main()
