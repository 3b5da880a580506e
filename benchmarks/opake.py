"""Per-example gradients beside Opake's, the other sparse layer that takes ``vmap(grad)``.

pip install --no-deps opake-patches==0.16.1 opake-base==0.16.1
python -m benchmarks.opake
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.measuring import LARGE, SMALL, Layer, Problem, Shape, milliseconds, print_table
from puremoe.pure import tree

# A shape, and how many sequences of what length.
CASES = {"small": (SMALL, 64, 256), "fine": (LARGE["fine"], 16, 1024)}


def load() -> Callable[..., Tensor]:
    """Its kernels' folder as a package of its own, since the packages above import much else."""
    package = sys.modules["opake_kernels"] = ModuleType("opake_kernels")
    package.__path__ = [
        str(Path(x, "api/patches/kernels")) for x in import_module("opake").__path__
    ]
    return import_module("opake_kernels.fused_moe").opake_fused_moe


def row(shape: Shape, sequences: int, length: int) -> dict[str, Any]:
    problem, experts = Problem(shape._replace(tokens=sequences * length)), load()
    params, x = tree.map(Tensor.detach, (problem.params, problem.x.view(sequences, length, -1)))

    def opake(params: Any, x: Tensor, k: int) -> Tensor:
        _, chosen, weights = peers.route(params, x, k)
        return experts(x, params["experts"]["up"], params["experts"]["down"], chosen, weights.to(x))

    def step(layer: Layer) -> Callable[[], Any]:
        each = torch.func.grad(lambda p, x: layer(p, x, problem.k).float().square().mean())
        return partial(torch.vmap(each, (None, 0)), params, x)

    times = milliseconds({"puremoe": step(problem.puremoe), "Opake": step(opake)})
    return {**times, "Times as fast": times["Opake"] / times["puremoe"]}


if __name__ == "__main__":
    print_table({"ms": name, **row(*case)} for name, case in CASES.items())
