"""Collectives on gloo, beside the raw ``torch.distributed`` calls that they stand for.

    python -m benchmarks.collectives [--ranks 2] [--megabytes 16] [--repeats 200] [--only NAME]

The two take turns, call by call, so that both see the same load on the machine. Each raw call
allocates its result and leaves its input alone, as ours do; the in-place all-reduce is shown too.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import puremoe as pm
from puremoe.kernels.runtime.communication import all_gather_single, reduce_scatter_single

Call = Callable[[], object]


def contenders(x: Tensor) -> dict[str, tuple[Call, Call]]:
    """Ours and the raw call, on a float32 vector ``x``."""
    n, rank = dist.get_world_size(), dist.get_rank()
    piece, scratch = x[: len(x) // n], torch.zeros_like(x)
    counts = torch.full((n,), len(piece))
    ring = [(i, (i + 1) % n) for i in range(n)]

    def ragged() -> None:
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        splits = arriving.tolist()
        dist.all_to_all_single(x.new_empty(sum(splits)), x, splits, counts.tolist())

    def rotate() -> None:
        sending = dist.isend(x, (rank + 1) % n)
        dist.recv(torch.empty_like(x), (rank - 1) % n)
        sending.wait()

    return {
        "psum": (lambda: pm.psum(x, "r"), lambda: dist.all_reduce(x.clone())),
        "psum, raw in place": (lambda: pm.psum(x, "r"), lambda: dist.all_reduce(scratch)),
        "all_gather": (
            lambda: pm.all_gather(piece, "r", dim=0),
            lambda: all_gather_single(torch.empty_like(x), piece),
        ),
        "psum_scatter": (
            lambda: pm.psum_scatter(x, "r", dim=0),
            lambda: reduce_scatter_single(torch.empty_like(piece), x),
        ),
        "all_to_all": (
            lambda: pm.all_to_all(x, "r", split_dim=0, concat_dim=0),
            lambda: dist.all_to_all_single(torch.empty_like(x), x),
        ),
        "ragged_all_to_all": (lambda: pm.ragged_all_to_all(x, counts, "r"), ragged),
        "ppermute": (lambda: pm.ppermute(x, "r", ring), rotate),
    }


def race(calls: tuple[Call, Call], repeats: int, clock: Callable[[], float]) -> list[float]:
    """The median, for each call, of the slowest rank's seconds."""
    seconds = torch.zeros(2, 3 + repeats, dtype=torch.float64)
    for repeat in range(seconds.shape[1]):
        for which in (0, 1) if repeat % 2 else (1, 0):
            dist.barrier()
            start = clock()
            calls[which]()
            seconds[which, repeat] = clock() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(row[3:]) for row in seconds.tolist()]


def measure(options: argparse.Namespace) -> list[str]:
    n = options.ranks
    large = contenders(torch.randn(options.megabytes * 2**18 // n * n))
    small = contenders(torch.randn(n))
    lines = [
        f"torch {torch.__version__}, gloo, {n} ranks, {os.cpu_count()} cores, "
        f"{options.megabytes} MB, median of {options.repeats}",
        f"{'':20}{'ours ms':>9}{'raw ms':>9}{'ratio':>7}{'added host us':>15}",
    ]
    for name in [name for name in large if name.startswith(options.only)]:
        ours, raw = race(large[name], options.repeats, time.perf_counter)
        # The calling thread's CPU time leaves out the wait for other ranks, which would drown it.
        host, raw_host = race(small[name], options.repeats, time.thread_time)
        added = 1e6 * (host - raw_host)
        lines.append(f"{name:20}{1e3 * ours:9.2f}{1e3 * raw:9.2f}{ours / raw:7.2f}{added:15.0f}")
    return lines


def run_rank(rank: int, folder: str, options: argparse.Namespace) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks
    )
    with pm.process_mesh(r=options.ranks) as mesh:
        lines = pm.shard_map(lambda: measure(options), mesh, in_specs=(), out_specs=pm.P())()
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--only", default="", help="the collectives whose names start with this")
    options = parser.parse_args()
    if options.ranks < 2 or options.megabytes < 1 or options.repeats < 1:
        parser.error("it takes at least 2 ranks, 1 megabyte and 1 repeat")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, options), nprocs=options.ranks)


if __name__ == "__main__":
    main()
