"""What ``cuda_graph`` and ``remat`` pay for their checks: ``python -m benchmarks.checks``."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import cycle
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

Training = tuple[Callable[..., Any], tuple[Any, ...]]  # A step, and its arguments.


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

    step, args = model_step(remat=False)
    step(*args)  # Compiles the kernels.
    yield graph_row("`puremoe train`'s step", step, args, (0, 1))


def model_step(*, remat: bool) -> Training:
    """That of ``puremoe train`` on a GPU."""
    size = {name: values[1] for name, values in SIZES.items()}
    recipe = train.Recipe(0, size.pop("batch"), size.pop("context"), 1e-3)
    key, model = pm.key(0, device="cuda"), Model(**size, remat=remat)
    params, memory = init(key, model)
    adam = pm.adamw(pm.cosine_schedule(1e-3, total_steps=100), max_grad_norm=1.0)
    windows = torch.randint(256, (recipe.batch, recipe.context + 1), device="cuda")
    return train.make_step(model, recipe, adam), (params, adam.init(params), memory, windows, key)


def layers_step(shape: Shape) -> Training:
    """That of residual layers, each under ``remat``."""
    config = pm.MoEConfig(shape.dim, shape.hidden, shape.experts, pm.TopK(shape.k))
    kind: Any = {"device": "cuda", "dtype": torch.bfloat16}
    params = [
        pm.init_moe(key, config, **kind) for key in pm.split(pm.key(0, device="cuda"), LAYERS)
    ]
    adam, x = (
        pm.adamw(1e-5, state_dtype=torch.bfloat16),
        torch.randn(shape.tokens, shape.dim, **kind),
    )
    block = pm.remat(lambda layer, x: x + pm.moe(layer, x, config)[0])

    def loss(params: Any, x: Tensor) -> Tensor:
        for layer in params:
            x = block(layer, x)
        return x.square().mean()

    def step(params: Any, state: Any, x: Tensor) -> Any:
        return adam.step(params, pm.value_and_grad(loss)(params, x)[1], state, donate=True)

    return step, (params, adam.init(params), x)


def remat_row(name: str, training: Training, *, graph: bool) -> dict[str, Any]:
    """A step with and without the check, in turns for ten seconds."""
    step, args = training
    steps = {on: pm.cuda_graph(step, donate=(0, 1)) if graph else step for on in (False, True)}
    times: dict[bool, list[float]] = {False: [], True: []}
    for on in cycle([False, True, True, False]):
        if sum(times[False][2:] + times[True][2:]) > 10_000:  # The first runs compile and record.
            break
        with (
            nullcontext() if on else mock.patch.object(recompute, "Witness", lambda *_, **__: None)
        ):
            torch.cuda.synchronize()
            start = time.perf_counter()
            steps[on](*args)
            torch.cuda.synchronize()
            times[on].append(1e3 * (time.perf_counter() - start))
    off, on = (statistics.median(runs) for runs in times.values())
    run = "captured" if graph else "eager"
    return {
        "Step": name,
        "Run": run,
        "Unchecked, ms": off,
        "Checked, ms": on,
        "Ratio": f"{on / off:.3f}",
    }


def remat_rows() -> Iterator[dict[str, Any]]:
    for graph in True, False:
        yield remat_row("`puremoe train --remat`", model_step(remat=True), graph=graph)
    for name in "qwen3", "fine":
        yield remat_row(name, layers_step(LARGE[name]), graph=False)
    for graph in True, False:
        yield remat_row("small", layers_step(SMALL), graph=graph)


def main() -> None:
    print(torch.cuda.get_device_name(), f"with torch {torch.__version__}")
    print_table(graph_rows())
    print_table(remat_rows())


if __name__ == "__main__":
    main()
