"""What a rank holds and sends when four gloo ranks train a model, beside what ``plan`` says.

    python -m benchmarks.large [sharded] [pipeline] [plan]

Memory is the heaviest rank's rise in resident memory, from before the parameters are drawn to the
end of the second step. Bytes are the mean rank's in a step, counted at ``torch.distributed``.
"""

import argparse
import ctypes
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from benchmarks.measuring import print_table
from benchmarks.parallel import M_MMAP_THRESHOLD, bytes_sent, peak_bytes
from puremoe.lm import model as lm
from puremoe.lm import planning, train
from puremoe.lm.layout import Layout
from puremoe.pure import tree
from puremoe.transforms.sharding import pipelining

RANKS, MIB = 4, 2**20
JOBS = {
    "weights": planning.Job(lm.Model(256, 256, 8, 4, 8, 2), 16, 64, 1, False),
    "tokens": planning.Job(lm.Model(128, 128, 4, 4, 8, 2), 64, 256, 2, False),
    "both": planning.Job(lm.Model(192, 96, 4, 4, 16, 4, remat=True), 32, 192, 4, False),
}
WARM_UP = planning.Job(lm.Model(8, 8, 4, 2, 4, 2), 8, 4, 1, False)

Row = dict[str, Any]
Step = Callable[[], object]


@cache
def mesh_of(layout: Layout) -> Any:
    return pm.process_mesh(**layout.sizes)


def windows_of(job: planning.Job) -> Tensor:
    return pm.randint(pm.key(1), (job.batch, job.context + 1), 0, 256)


def over_ranks(figure: float, how: Any = dist.ReduceOp.MAX) -> float:
    dist.all_reduce(x := torch.tensor(figure, dtype=torch.float64), how)
    return float(x)


def ours(layout: Layout, job: planning.Job) -> Step:
    recipe = train.Recipe(2, job.batch, job.context, 1e-3, microbatches=job.microbatches)
    adam = pm.adamw(1e-3, max_grad_norm=1.0)
    run, _, step, _ = train.start(job.model, recipe, adam, pm.key(0), mesh_of(layout))
    return partial(step, *run, windows_of(job), pm.key(0))


def all_reduced(job: planning.Job) -> Step:
    """Plain data parallelism: every rank has everything, and the gradients are averaged."""
    (params, memory), adam = lm.init(pm.key(0), job.model), pm.adamw(1e-3, max_grad_norm=1.0)
    mesh, state, windows = mesh_of(Layout(dp=RANKS)), adam.init(params), own_windows(job)

    def step() -> None:
        gradient = pm.value_and_grad(train.loss, has_aux=True)
        grads = gradient(params, memory, windows, None, job.model)[1]
        adam.step(params, mesh.run(lambda: pm.pmean(grads, "dp"), None), state, donate=True)

    return step


class Part(nn.Module):
    """``f(params, *args)`` as a module."""

    def __init__(self, f: Callable[..., Any], params: Any) -> None:
        super().__init__()
        leaves, self.structure = tree.flatten(params)
        self.f, self.leaves = f, nn.ParameterList(leaves)

    def forward(self, *args: Any) -> Any:
        return self.f(tree.unflatten(self.structure, self.leaves), *args)


def fully_sharded(job: planning.Job) -> Step:
    """The same blocks under torch's ``fully_shard`` and ``checkpoint``, with no balance loss."""
    model, windows = job.model, own_windows(job)
    shard = partial(fully_shard, mesh=mesh_of(Layout(dp=RANKS)).device_mesh["dp"])
    turns = lm._turns(job.context, model.dim // model.heads, windows.device)

    def block(params: Any, x: Tensor) -> Tensor:
        batch = lm._Batch(x, windows[:, :-1], None, None)
        return lm._block(params, {}, 0, batch, turns, model=model)[0]

    def loss(ends: Any) -> Tensor:
        logits = F.linear(blocks(F.embedding(windows[:, :-1], ends["embed"])), ends["head"])
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    blocks, recomputed = nn.Sequential(), partial(checkpoint, block, use_reentrant=False)
    for key in pm.split(pm.key(0), model.layers):  # One at a time, so that no rank holds them all.
        params = lm.init(key, replace(model, layers=1))[0]
        blocks.append(shard(Part(recomputed, params.pop("blocks")[0])))
    whole = Part(loss, params)
    whole.blocks = blocks
    adam = torch.optim.AdamW(shard(whole).parameters(), 1e-3)

    def step() -> None:
        whole().backward()
        adam.step()
        adam.zero_grad()

    return step


def own_windows(job: planning.Job) -> Tensor:
    return windows_of(job).chunk(RANKS)[dist.get_rank()]


def measure(build: Callable[[planning.Job], Step], job: planning.Job) -> tuple[float, ...]:
    """MiB at the peak, MiB sent, and seconds for the second step."""
    build(WARM_UP)()
    figures: list[float] = []

    def run() -> None:
        (step := build(job))()
        with bytes_sent() as sent:
            dist.barrier()
            start = time.perf_counter()
            step()
            figures.extend([sum(sent), time.perf_counter() - start])

    peak = over_ranks(peak_bytes(run)) / MIB
    return peak, over_ranks(figures[0], dist.ReduceOp.SUM) / RANKS / MIB, over_ranks(figures[1])


def activations(job: planning.Job) -> float:
    """MiB for a rank's tokens on one device, under ``remat``, with no gradient for any block."""
    model = replace(job.model, remat=True)
    params, memory = lm.init(pm.key(0), model)
    frozen = {"embed": False, "blocks": True, "head": True}
    gradient = pm.value_and_grad(train.loss, has_aux=True, frozen=frozen)
    step = partial(gradient, params, memory, own_windows(job), None, model)
    step()
    return over_ranks(peak_bytes(step)) / MIB


def sharded() -> Iterator[Row]:
    job = JOBS["weights"]
    block = sum(x.nbytes for x in tree.leaves(lm.block_shapes(job.model))) / MIB
    bound = 16 * job.model.parameters / RANKS / MIB + 2 * block + activations(job)
    ways = {
        "Data parallel, all-reduce": all_reduced,
        "`gathered`": partial(ours, Layout(fs=RANKS)),
        "torch's `fully_shard`": fully_sharded,
    }
    found = {name: measure(build, job) for name, build in ways.items()}
    plain = found["Data parallel, all-reduce"][1]
    for name, (peak, sent, seconds) in found.items():
        memory = {"Peak MiB": peak, f"Over {bound:.1f}": peak / bound}
        traffic = {"Sent MiB": sent or "", "Ratio": sent / plain or ""}
        yield {"": name, **memory, **traffic, "Seconds": seconds}


def pipeline() -> Iterator[Row]:
    mesh, (tokens, dim, hidden) = mesh_of(Layout(pp=RANKS)), (256, 64, 4096)
    params = {"up": torch.randn(1, dim, hidden) / 8, "down": torch.randn(1, hidden, dim) / 64}
    inner, held = list[Any](), list[int]()

    def stage(params: Any, x: Tensor) -> Tensor:
        both = (pre := x @ params["up"]), F.gelu(pre)
        inner.extend(weakref.ref(torch.func.debug_unwrap(y).untyped_storage()) for y in both)
        held.append(sum(memory.nbytes() for ref in inner if (memory := ref()) is not None))
        return x + both[1] @ params["down"]

    def step(count: int) -> None:
        run = pm.pipeline(stage, "pp", microbatches=count)
        gradient = pm.value_and_grad(lambda params, x: run(params, x).square().mean())
        specs = {"in_specs": (pm.P("pp"), pm.P()), "out_specs": (pm.P(), pm.P("pp"))}
        mapped = pm.shard_map(gradient, mesh, local=True, check_replicated=False, **specs)
        mapped(params, torch.ones(count * tokens, dim))

    step(1)
    keeping = mock.patch.object(pipelining, "remat", lambda f: f)
    for name, way in ("`pipeline`", nullcontext()), ("Keeping all, as plain autograd", keeping):
        for count in 8, 32:
            held.clear()
            with way:
                peak = over_ranks(peak_bytes(partial(step, count))) / MIB
            most = over_ranks(max(held)) / MIB
            yield {"": name, "Micro-batches": count, "Inner MiB": most, "Peak MiB": peak}


def plan() -> Iterator[Row]:
    for name, job in JOBS.items():
        found = planning.estimates(job, planning.Devices(RANKS, 2**40, 1e9, 1e11))
        for estimate in sorted(found, key=lambda x: x.layout):
            peak, sent, _ = measure(partial(ours, estimate.layout), job)
            yield {
                "Job": name,
                "Pipeline, data, shard, expert": ", ".join(map(str, estimate.layout)),
                "Peak MiB": peak,
                "Planned, over it": estimate.memory / MIB / peak,
                "Sent MiB": sent,
                "Planned, over that": estimate.sent / MIB / sent,
            }


TABLES = {table.__name__: table for table in (sharded, pipeline, plan)}


def run_rank(rank: int, folder: str, tables: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # From this size on, glibc gives freed memory straight back, so what is resident is in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for name in tables:
        (print_table if rank == 0 else list)(TABLES[name]())
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)} (all)")
    tables = parser.parse_args().tables or list(TABLES)
    if unknown := set(tables) - TABLES.keys():
        parser.error(f"there is no table {unknown.pop()}")
    print(f"torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (folder, tables), RANKS, start_method="fork"
        )


if __name__ == "__main__":
    main()
