"""What ``cuda_graph`` and ``remat`` pay for their checks: ``python -m benchmarks.checks``."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import puremoe as pm
from benchmarks.measuring import LARGE, SMALL, Shape, print_table
from puremoe.cli import SIZES
from puremoe.lm import train
from puremoe.lm.model import Model, init
from puremoe.transforms import capture, recompute
from puremoe.transforms.replay import Replay

LAYERS = 4


def graph_row(
    name: str, f: Callable[..., Any], args: Any, donate: tuple[int, ...]
) -> dict[str, Any]:
    """The host's time to see that nothing has changed: torch's settings, and what ``f`` reads."""
    start = time.perf_counter()
    snapshot, devices = Replay(f, args, {}, donate).snapshot, {torch.device("cuda", 0)}
    recording = time.perf_counter() - start

    def check() -> None:
        hash(capture._context(devices))
        assert snapshot.change() is None

    micros = 1e3 * statistics.median(timeit.repeat(check, number=1000, repeat=7))
    values = len(snapshot.bindings.reads) + len(snapshot.contents.reads)
    return {"Function": name, "Values watched": values, "µs": micros, "Recording, s": recording}


def graph_rows() -> Iterator[dict[str, Any]]:
    scale = 2.0
    yield graph_row("`x * scale`", lambda x: x * scale, (torch.ones(8, device="cuda"),), ())

    size = {name: values[1] for name, values in SIZES.items()}
    recipe, key = (
        train.Recipe(0, size.pop("batch"), size.pop("context"), 1e-3),
        pm.key(0, device="cuda"),
    )
    params, memory = init(key, model := Model(**size))
    adam = pm.adamw(pm.cosine_schedule(1e-3, total_steps=100), max_grad_norm=1.0)
    windows = torch.randint(256, (recipe.batch, recipe.context + 1), device="cuda")
    args, step = (
        (params, adam.init(params), memory, windows, key),
        train.make_step(model, recipe, adam),
    )
    step(*args)  # Compiles the kernels.
    yield graph_row("`puremoe train`'s step", step, args, (0, 1))


def remat_row(name: str, shape: Shape, *, graph: bool) -> dict[str, Any]:
    """A training step of residual layers, each under ``remat``, with and without the check."""
    config = pm.MoEConfig(shape.dim, shape.hidden, shape.experts, pm.TopK(shape.k))
    kind: Any = {"device": "cuda", "dtype": torch.bfloat16}
    params = [
        pm.init_moe(key, config, **kind) for key in pm.split(pm.key(0, device="cuda"), LAYERS)
    ]
    adam, x = (
        pm.adamw(1e-5, state_dtype=torch.bfloat16),
        torch.randn(shape.tokens, shape.dim, **kind),
    )
    state, block = adam.init(params), pm.remat(lambda layer, x: x + pm.moe(layer, x, config)[0])

    def loss(params: Any, x: Tensor) -> Tensor:
        for layer in params:
            x = block(layer, x)
        return x.square().mean()

    def step(params: Any, state: Any, x: Tensor) -> Any:
        return adam.step(params, pm.value_and_grad(loss)(params, x)[1], state, donate=True)

    steps = {on: pm.cuda_graph(step, donate=(0, 1)) if graph else step for on in (False, True)}
    times: dict[bool, list[float]] = {False: [], True: []}
    for on in [False, True, True, False] * (50 if shape.dim > 512 else 100):
        with (
            nullcontext() if on else mock.patch.object(recompute, "Witness", lambda *_, **__: None)
        ):
            torch.cuda.synchronize()
            start = time.perf_counter()
            steps[on](params, state, x)
            torch.cuda.synchronize()
            times[on].append(1e3 * (time.perf_counter() - start))
    off, on = (statistics.median(runs) for runs in times.values())
    run = "captured" if graph else "eager"
    return {
        "Layer": name,
        "Run": run,
        "Unchecked, ms": off,
        "Checked, ms": on,
        "Ratio": f"{on / off:.3f}",
    }


def main() -> None:
    print(torch.cuda.get_device_name(), f"with torch {torch.__version__}")
    print_table(graph_rows())
    cases = [(name, LARGE[name], False) for name in ("qwen3", "fine")]
    cases += [("small", SMALL, graph) for graph in (False, True)]
    print_table(remat_row(name, shape, graph=graph) for name, shape, graph in cases)


if __name__ == "__main__":
    main()
