"""Peak memory of a 16-layer MoE's gradient, beside torch's: ``python -m benchmarks.memory``."""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.pure import tree

LAYERS, EXAMPLES = 16, 256
# D = H, E, and an example's tokens where activations and where parameters take most memory.
GPU_SIZES = 512, 16, 256, 8
CPU_SIZES = 64, 4, 32, 1


def peak_on_gpu(f: Callable[[], Any]) -> int:
    f()  # cuBLAS keeps a workspace from its first call.
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    f()
    return torch.cuda.max_memory_allocated() - before


def peak_on_cpu(f: Callable[[], Any]) -> int:
    """From the profiler's record of every block that torch's allocator gives and takes back."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        f()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def model(config: pm.MoEConfig, wrap: Callable[..., Any] = lambda f: f) -> Callable[..., Tensor]:
    @wrap
    def block(params: Any, x: Tensor) -> Tensor:
        return x + pm.moe(params, F.rms_norm(x, x.shape[-1:]), config)[0]

    def loss(layers: Any, x: Tensor) -> Tensor:
        for params in layers:
            x = block(params, x)
        return x.square().mean()

    return loss


def backward(loss: Callable[..., Tensor], params: Any, x: Tensor) -> None:
    loss(tree.map(lambda p: p.detach().requires_grad_(), params), x).backward()


def tables(config: pm.MoEConfig, long: int, short: int) -> list[tuple[int, dict[str, Any]]]:
    """For each table, an example's tokens and the rows. The first row is the others' peer."""
    loss, lean = model(config), model(config, pm.remat)
    checkpointed = model(config, lambda f: partial(checkpoint, f, use_reentrant=False))
    plain = {
        "`.backward()`": partial(backward, loss),
        "`value_and_grad`": pm.value_and_grad(loss),
        "`torch.func.grad`": torch.func.grad(loss),
        "`accumulate`, 4 micro-batches": pm.accumulate(
            pm.value_and_grad(loss), microbatches=4, in_dims=(None, 0)
        ),
    }
    recomputed = {
        "`.backward()` with `checkpoint`": partial(backward, checkpointed),
        "`value_and_grad` with `remat`": pm.value_and_grad(lean),
        "`torch.func.grad` with `remat`": torch.func.grad(lean),
    }
    per_example = {
        "The batch gradient": partial(backward, loss),
        "`per_example_grad_norms`": partial(pm.per_example_grad_norms, loss),
        "`clipped_grad_sum`": partial(pm.clipped_grad_sum, loss, max_norm=1.0),
    }
    return [(long, plain), (long, recomputed), (short, per_example)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    on_gpu = torch.cuda.is_available() and not parser.parse_args().cpu
    width, experts, *lengths = GPU_SIZES if on_gpu else CPU_SIZES
    kind = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {"dtype": torch.float32}
    config = pm.MoEConfig(width, width, experts, pm.TopK(2))
    params = [pm.init_moe(key, config, **kind) for key in pm.split(pm.key(0), LAYERS)]
    size = sum(p.nbytes for p in tree.leaves(params)) / 2**20
    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"with torch {torch.__version__}")
    print(f"{LAYERS} layers, D = H = {width}, E = {experts}, {size:.1f} MiB of {kind['dtype']}")
    for length, rows in tables(config, *lengths):
        x, peer = torch.randn(EXAMPLES, length, width, **kind), None
        print(
            f"\n| {EXAMPLES} examples, each of length {length} | Peak MiB | Ratio |\n|---|---|---|"
        )
        for name, f in rows.items():
            try:
                peak = (peak_on_gpu if on_gpu else peak_on_cpu)(partial(f, params, x))
            except RuntimeError as error:
                print(f"| {name} | failed: {str(error).splitlines()[0]} | |")
                peer = peer or torch.nan
                continue
            peer = peer or peak
            print(f"| {name} | {peak / 2**20:.1f} | {peak / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
