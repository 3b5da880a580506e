"""A Muon step on one layer's experts, beside its peers: ``python -m benchmarks.muon``."""

import argparse
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from benchmarks.measuring import LARGE, Problem, Shape, milliseconds, print_table

CPU_SHAPES = {"cpu": Shape(1, 512, 256, 16, 2)}


def standard(x: Tensor) -> Tensor:
    """Five iterations on a stack of wide matrices, and nothing else of a step."""
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def row(shape: Shape, device: str) -> dict[str, Any]:
    params = {name: p.detach() for name, p in Problem(shape, device).params["experts"].items()}
    grads = {name: torch.randn_like(p) for name, p in params.items()}
    optimizer = pm.muon(1e-3, parts={"up": 2, "down": 1})
    state = optimizer.init(params)
    wide = [grads["up"].view(-1, shape.hidden, shape.dim), grads["down"].mT.contiguous()]
    wide = [x / x.norm(dim=(1, 2), keepdim=True) for x in wide]
    matrices = [x.clone() for stack in wide for x in stack]
    for x in matrices:
        x.grad = torch.randn_like(x)
    steps = {
        "puremoe": lambda: optimizer.step(params, grads, state, donate=True),
        "`bmm` alone": lambda: [*map(standard, wide)],
    }
    if device == "cuda":  # It iterates in bfloat16, which most CPUs emulate.
        steps["torch's Muon"] = torch.optim.Muon(matrices).step
    times = milliseconds(steps, device == "cuda", rounds=2)
    return {**times, "Over `bmm`": times["puremoe"] / times["`bmm` alone"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cpu", "cuda"))
    device = parser.parse_args().device
    shapes = CPU_SHAPES if device == "cpu" else {x: LARGE[x] for x in ("fine", "qwen3", "olmoe")}
    print_table({"ms": name, **row(shape, device)} for name, shape in shapes.items())


if __name__ == "__main__":
    main()
