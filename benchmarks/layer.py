"""Time the layer beside its peers: ``python -m benchmarks.layer [SHAPE ...]``."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from benchmarks import peers
from puremoe.pure import tree

GPU_SHAPES = {  # T, D, H, E, K
    "fine": (24576, 1536, 256, 128, 8),
    "qwen3": (16384, 2048, 768, 128, 8),
    "olmoe": (32768, 2048, 1024, 64, 8),
    "mixtral": (8192, 4096, 14336, 8, 2),
    "small": (4096, 512, 512, 16, 2),
}
CPU_SHAPES = {
    "tiny": (128, 32, 64, 8, 2),
    "demo": (2048, 96, 96, 8, 2),
    "many": (2048, 256, 64, 64, 8),
    "small": GPU_SHAPES["small"],
}


def milliseconds(steps: dict[str, Callable[[], Any]], on_gpu: bool) -> dict[str, float]:
    """Medians of 20 runs each. The steps take turns, so that heat and noise fall on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(4):
        for name, step in steps.items():
            step()
            times[name] += _on_gpu(step, 5) if on_gpu else [_on_cpu(step) for _ in range(5)]
    return {name: statistics.median(runs) for name, runs in times.items()}


def _on_gpu(step: Callable[[], Any], runs: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


def _on_cpu(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


def train_step(layer: Callable[..., Tensor], params: Any, x: Tensor, dy: Tensor) -> Any:
    return torch.autograd.grad(layer(params, x), tree.leaves((params, x)), dy)


def memory(layer: Callable[..., Tensor], params: Any, x: Tensor, dy: Tensor) -> str:
    """MiB saved for the backward pass, less the output, and at the peak; both beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = layer(params, x)
    saved = torch.cuda.memory_allocated() - before - y.nbytes
    torch.autograd.grad(y, tree.leaves((params, x)), dy)
    return f"{saved >> 20} / {(torch.cuda.max_memory_allocated() - before) >> 20}"


def measure(shape: tuple[int, ...], on_gpu: bool) -> dict[str, str]:
    tokens, dim, hidden, count, k = shape
    kind = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {"dtype": torch.float32}
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(k))
    params = tree.map(Tensor.requires_grad_, pm.init_moe(pm.key(0), config, **kind))
    x, dy = torch.randn(tokens, dim, **kind, requires_grad=True), torch.randn(tokens, dim, **kind)
    layers = {"puremoe": lambda params, x: pm.moe(params, x, config)[0]}
    if on_gpu:
        compiled = torch.compile(peers.baseline, fullgraph=True, dynamic=False)
        layers["baseline"] = partial(compiled, k=k)
        layers["baseline, eager"] = partial(peers.baseline, k=k)
    else:
        layers["loop"] = partial(peers.loop, k=k)
    steps = {name: partial(train_step, f, params, x, dy) for name, f in layers.items()}
    times = milliseconds({"floor": peers.floor(params, x, k), **steps}, on_gpu)
    row = {f"{name} ms": f"{value:.2f}" for name, value in times.items()}
    for name in ("puremoe", "baseline") if on_gpu else ():
        row[f"{name} MiB saved / peak"] = memory(layers[name], params, x, dy)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not args.cpu
    shapes = GPU_SHAPES if on_gpu else CPU_SHAPES
    print(torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads")
    for i, name in enumerate(args.shapes or shapes):
        row = {"shape": name, **measure(shapes[name], on_gpu)}
        if i == 0:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
