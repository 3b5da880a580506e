"""Time the layer on a CPU: ``python -m benchmarks.cpu [--rounds 12] [TABLE ...]``."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, vmap

from benchmarks import peers
from benchmarks.measuring import SMALL, Problem, Shape, Step, milliseconds, print_table
from puremoe.kernels.cpu import library
from puremoe.pure import tree

SHAPES = Shape(2048, 96, 96, 8, 2), Shape(2048, 256, 64, 64, 8), SMALL
TINY, MODELS = Shape(128, 32, 64, 8, 2), 32
Cases = Iterator[tuple[str, dict[str, Step]]]  # The first step is the one to compare with.


def layer() -> Cases:
    """Forward and backward."""
    for shape in TINY, *SHAPES:
        problem = Problem(shape, "cpu")
        steps = {"floor": peers.floor(problem.params, problem.x, shape.k)}
        steps |= on_both_backends(problem.step(problem.puremoe))
        yield label(shape), steps | {"loop": problem.step(peers.loop)}


def models() -> Cases:
    """The gradients of an ensemble, under vmap."""
    problems = [Problem(TINY, "cpu") for _ in range(MODELS)]
    params, x, dy = tree.map(
        lambda *leaves: torch.stack(leaves).detach(), *[(p.params, p.x, p.dy) for p in problems]
    )

    def loss(params: Any, x: Tensor, dy: Tensor) -> Tensor:
        return (problems[0].puremoe(params, x, TINY.k) * dy).sum()

    every_expert = tree.map(lambda leaf: leaf.flatten(0, 1), params)
    steps = {"floor": peers.floor(every_expert, x.flatten(0, 1), TINY.k)}
    steps |= on_both_backends(lambda: vmap(grad(loss, argnums=(0, 1)))(params, x, dy))
    yield f"{MODELS} of {label(TINY)}", steps


def token() -> Cases:
    """One token, forward."""
    for shape in *SHAPES, Shape(1, 2048, 768, 16, 8):
        problem = Problem(shape._replace(tokens=1), "cpu")
        given = *tree.map(Tensor.detach, (problem.params, problem.x)), shape.k
        steps = {"loop": lambda given=given: peers.one_token(*given)}
        steps |= on_both_backends(lambda f=problem.puremoe, given=given: f(*given))
        yield label(shape._replace(tokens=1)), steps


def dtypes() -> Cases:
    """Forward and backward."""
    for shape in SHAPES:
        names = "float32", "bfloat16", "float16"
        problems = {name: Problem(shape, "cpu", getattr(torch, name)) for name in names}
        yield label(shape), {name: p.step(p.puremoe) for name, p in problems.items()}


def on_both_backends(step: Step) -> dict[str, Step]:
    def in_plain_torch() -> None:
        os.environ["PUREMOE_BACKEND"] = "reference"
        step()
        os.environ["PUREMOE_BACKEND"] = "cpu"

    return {"puremoe": step, "reference": in_plain_torch}


def label(shape: Shape) -> str:
    return ", ".join(f"{size:,}" for size in shape)


def beside_the_first(times: dict[str, float]) -> dict[str, str]:
    (first, unit), *others = times.items()
    return {first: f"{unit:.2f}"} | {name: f"{ms:.2f} ({ms / unit:.2f})" for name, ms in others}


def main() -> None:
    tables = {table.__name__: table for table in (layer, models, token, dtypes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument("--rounds", type=int, default=12, help="of five runs each")
    args = parser.parse_args()
    os.environ["PUREMOE_BACKEND"] = "cpu"
    print(f"{library.best()}, {torch.get_num_threads()} threads; milliseconds (over the first)")
    for table in map(tables.__getitem__, args.tables or tables):
        print(f"\n{table.__doc__}")
        timed = ((case, milliseconds(steps, False, args.rounds)) for case, steps in table())
        print_table({"T, D, H, E, K": case, **beside_the_first(times)} for case, times in timed)


if __name__ == "__main__":
    main()
