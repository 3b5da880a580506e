"""What expert parallelism costs a rank, beside the least that its routing requires.

    python -m benchmarks.parallel [--ranks 1 2 4 8]     bytes sent and peak memory, on gloo
    python -m benchmarks.parallel --overlap             a profile on the GPU, over NCCL

Bytes are counted where they are handed to ``torch.distributed``, in a forward and a backward pass.
The least is one row there and back, in each pass, for each token and other rank that it needs.
"""

import argparse
import ctypes
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import puremoe as pm
from puremoe.kernels.runtime.communication import Channel
from puremoe.pure import tree
from puremoe.pure.layer.config import expert_shapes

COUNTED = pm.MoEConfig(dim=1024, hidden=128, num_experts=32, router=pm.TopK(4)), 1024
PROFILED = pm.MoEConfig(dim=2048, hidden=8192, num_experts=4, router=pm.TopK(2)), 8192

M_MMAP_THRESHOLD = -3

Span = tuple[float, float]


def trainer(mesh: Any, config: pm.MoEConfig, tokens: int, dtype: torch.dtype) -> Callable[..., Any]:
    """One rank's forward and backward pass, on its own tokens. It gives the routing."""
    generator = torch.Generator(mesh.device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=mesh.device)

    params = {"router": {"weight": draw(config.num_experts, config.dim) / config.dim**0.5}}
    generator.manual_seed(1 + dist.get_rank())
    shapes = expert_shapes(config, config.num_experts // mesh.size)
    params["experts"] = {name: draw(*shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    x = draw(tokens, config.dim)
    leaves, dy = [leaf.requires_grad_() for leaf in tree.leaves((params, x))], torch.ones_like(x)

    def step(config: pm.MoEConfig, chunks: int = 1, bias: Tensor | None = None) -> pm.Routing:
        axis = pm.Parallel("ep", chunks=chunks)
        y, routing = mesh.run(lambda: pm.moe(params, x, config, bias=bias, axis=axis), None)
        torch.autograd.grad(y, leaves, dy)
        return routing

    return step


@contextmanager
def bytes_sent() -> Iterator[list[float]]:
    """A list that gets the bytes which each collective sends from this rank to the others."""
    sent, original = list[float](), Channel._call

    def counted(ranks: Channel, collective: Any, *args: Any, **options: Any) -> None:
        n = ranks.size
        if collective is dist.all_to_all_single and len(args) == 4:
            sent.append(sum(args[3]) - args[3][ranks.index])
        elif collective is dist.all_reduce:  # As a ring sends it.
            sent.append(2 * args[0].nbytes * (n - 1) / n)
        else:
            sent.append(max(x.nbytes for x in args) * (n - 1) / n)
        original(ranks, collective, *args, **options)

    with mock.patch.object(Channel, "_call", counted):
        yield sent


def peak_bytes(f: Callable[[], object]) -> int:
    """How far ``f`` lifts the process's resident memory, the backend's buffers included."""

    def high_water() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the mark to the present level.
    before = high_water()
    f()
    return high_water() - before


def least_rows(routing: pm.Routing, ranks: int) -> Tensor:
    """``[n, n]``: how many of each rank's tokens need each rank."""
    owners = (routing.experts // (routing.logits.shape[-1] // ranks)).where(routing.kept, -1)
    table = torch.zeros(ranks, ranks, dtype=torch.int64)
    table[dist.get_rank()] = (owners[..., None] == torch.arange(ranks)).any(1).sum(0)
    dist.all_reduce(table)
    return table


def count(mesh: Any) -> Iterator[str]:
    (config, tokens), n, rank = COUNTED, mesh.size, dist.get_rank()
    # From this size on, glibc gives freed memory straight back, so what is resident is in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    step, row = trainer(mesh, config, tokens, torch.float32), 4 * config.dim
    skew = 0.05 * (torch.arange(config.num_experts) < 4)
    cases = {
        "dropless": (config,),
        "dropless, 4 chunks": (config, 4),
        "dropless, skewed": (config, 1, skew),
        "capacity 1.0": (replace(config, capacity=pm.Capacity(1.0)),),
    }
    for name, args in cases.items():
        with bytes_sent() as sent:
            table = least_rows(step(*args), n)
        here, received = table[rank, rank], table[:, rank].sum()
        least = 2 * row * (table[rank].sum() + received - 2 * here)
        figures = [sum(sent), least, peak_bytes(lambda args=args: step(*args)), row * received]
        every = torch.zeros(n, len(figures), dtype=torch.float64)
        every[rank] = torch.tensor([float(x) for x in figures]) / 2**20
        dist.all_reduce(every)
        total, needed, peak, arrived = every.T
        ratio = f"{(total / needed).max():.3f}" if n > 1 else "-"
        yield (
            f"{n:5}  {name:20}{total.mean():8.2f}{needed.mean():8.2f}{ratio:>12}"
            f"{peak.min():9.1f} -{peak.max():6.1f}{arrived.min():9.1f} -{arrived.max():6.1f}"
        )


def kernels_of(f: Callable[[], object]) -> list[Any]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        dist.all_reduce(torch.zeros(1))  # Profilers are slow to start, so the hosts meet after.
        f()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


def covered(spans: list[Span]) -> float:
    """The time during which at least one of the spans runs."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def overlap(mesh: Any) -> Iterator[str]:
    dropless, tokens = PROFILED
    step = trainer(mesh, dropless, tokens, torch.bfloat16)
    yield f"{torch.cuda.get_device_name()}, {mesh.size} ranks on {torch.cuda.device_count()} GPU(s)"
    yield f"{'':10}{'chunks':>7}{'exchange ms':>13}{'compute ms':>12}{'both ms':>9}  of compute"
    for name, capacity in ("dropless", None), ("capacity", pm.Capacity(1.0)):
        for chunks in 1, 4:
            run = partial(step, replace(dropless, capacity=capacity), chunks)
            run()
            spans: dict[bool, list[Span]] = {True: [], False: []}
            for kernel in kernels_of(run):
                is_exchange = "nccl" in kernel["name"].lower()
                spans[is_exchange].append((kernel["ts"], kernel["ts"] + kernel["dur"]))
            exchange, compute = covered(spans[True]) / 1e3, covered(spans[False]) / 1e3
            both = exchange + compute - covered(spans[True] + spans[False]) / 1e3
            share = f"{both / compute:.0%}" if compute else "the profiler saw no kernel"
            yield f"{name:10}{chunks:7}{exchange:13.1f}{compute:12.1f}{both:9.1f}  {share}"


def run_rank(rank: int, ranks: int, folder: str, on_gpu: bool) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < ranks:  # NCCL lets only different hosts share a GPU.
            os.environ.update(NCCL_HOSTID=f"puremoe-rank-{rank}", NCCL_IB_DISABLE="1")
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    with pm.process_mesh(ep=ranks) as mesh:
        for line in (overlap if on_gpu else count)(mesh):
            if rank == 0:
                print(line, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4, 8))
    parser.add_argument("--overlap", action="store_true")
    options = parser.parse_args()
    if options.overlap and not torch.cuda.is_available():
        parser.error("--overlap needs a GPU")
    config, tokens = PROFILED if options.overlap else COUNTED
    print(
        f"torch {torch.__version__}; {tokens} tokens a rank, D={config.dim}, H={config.hidden}, "
        f"E={config.num_experts}, {config.router}"
    )
    if not options.overlap:
        print(f"{'ranks  MiB a rank':31}sent   least worst ratio      peak memory    rows received")
    for ranks in options.ranks or ([2] if options.overlap else [1, 2, 4, 8]):
        with tempfile.TemporaryDirectory() as folder:
            # Forking imports torch once for all ranks, but CUDA does not survive it.
            method = "spawn" if options.overlap else "fork"
            args = ranks, folder, options.overlap
            torch.multiprocessing.start_processes(run_rank, args, ranks, start_method=method)


if __name__ == "__main__":
    main()
