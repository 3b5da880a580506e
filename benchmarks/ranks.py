"""A training step on two real ranks, beside another checkout of puremoe.

    python -m benchmarks.ranks ../other-checkout [--device cuda] [--step compiled] [--turns 40]

The step is that of ``puremoe train``; or compiled or captured, that of one layer with a capacity.

Each checkout has its own two processes, and the pairs take turns of a few steps. A figure is the
median step. On a GPU the ranks share one card, and talk by NCCL.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

_STEPS = 3  # In a turn.

# It runs in either checkout, so it uses only what every version has.
_RANK = """
import sys, time
import torch, torch.distributed as dist
import puremoe as pm
from puremoe.cli import SIZES
from puremoe.lm import train
from puremoe.lm.model import Model, init

store, device, kind, rank, dp, steps = *sys.argv[1:4], *map(int, sys.argv[4:])
backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)
size = {name: values[device == "cuda"] for name, values in SIZES.items()}
recipe = train.Recipe(100, size.pop("batch"), size.pop("context"), 1e-3)
key = pm.key(0, device=device)
model, mesh = Model(**size), pm.process_mesh(dp=dp, ep=2 // dp)
spread = pm.Parallel("ep", data="dp")
adam = pm.adamw(pm.cosine_schedule(1e-3, total_steps=100), b2=0.95, max_grad_norm=1.0)
if kind == "train":
    if hasattr(train, "start"):
        run, *rest = train.start(model, recipe, adam, key, mesh)
    else:
        model = Model(**size, axis=spread)
        run, *rest = train._spread(model, recipe, adam, mesh, *init(key, model))
    windows = (256 * pm.uniform(key, (recipe.batch, recipe.context + 1))).long()
    args, step, loss_of = (*run, windows, key), next(filter(callable, rest)), lambda out: out[3][0]
else:
    sizes = model.dim, model.hidden, model.experts
    config = pm.MoEConfig(*sizes, pm.TopK(2), capacity=pm.Capacity(1.25))
    own, axes = pm.moe_specs(config, spread), spread.axes
    params = pm.to_local(pm.init_moe(key, config), mesh, own)
    args = params, adam.init(params), pm.normal(pm.fold_in(key, rank), (512, model.dim))

    def loss(params, x):
        return pm.pmean(pm.moe(params, x, config, axis=spread)[0].square().mean(), axes)

    def one(params, state, x):
        value, grads = pm.value_and_grad(loss)(params, x)
        return *adam.step(params, grads, state, specs=own), value

    specs = own, pm.state_specs(args[1], own)
    layout = {"in_specs": (*specs, pm.P(axes)), "out_specs": (*specs, pm.P())}
    step = pm.shard_map(one, mesh, local=True, check_replicated=False, **layout)
    step = torch.compile(step, fullgraph=True) if kind == "compiled" else pm.cuda_graph(step)
    loss_of = lambda out: out[2]
for _ in sys.stdin:
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        float(loss_of(step(*args)))
        times.append(time.perf_counter() - start)
    print("seconds", *times, flush=True)
"""


def start(
    checkout: Path, store: Path, device: str, kind: str, dp: int
) -> list[subprocess.Popen[str]]:
    def one(rank: int) -> subprocess.Popen[str]:
        path = os.pathsep.join([str(checkout.resolve()), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}
        # NCCL refuses two ranks on one GPU, unless it takes them for ranks on different hosts.
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_HOSTID": f"h{rank}"}
        command = [sys.executable, "-c", _RANK, *map(str, (store, device, kind, rank, dp, _STEPS))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=checkout, env=env, stdin=pipe, stdout=pipe, text=True)

    return [one(0), one(1)]


def turn(ranks: list[subprocess.Popen[str]]) -> list[float]:
    """The slower rank's seconds for each step."""
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    lines = [next(x for x in rank.stdout or () if x.startswith("seconds")) for rank in ranks]
    return [*map(max, *[map(float, line.split()[1:]) for line in lines])]


def compare(checkouts: list[Path], device: str, kind: str, dp: int, turns: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        pairs = [start(x, Path(folder, str(i)), device, kind, dp) for i, x in enumerate(checkouts)]
        for rank in [rank for pair in pairs for rank in pair]:
            running.enter_context(rank)
            running.callback(rank.kill)
        rounds = [[*map(turn, pairs)] for _ in range(1 + turns)][1:]
    return [1e3 * statistics.median(chain(*column)) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("others", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--step", default="train", choices=("train", "compiled", "captured"))
    parser.add_argument("--turns", type=int, default=40)
    args = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *args.others]
    for dp in 1, 2:
        ours, *others = compare(checkouts, args.device, args.step, dp, args.turns)
        beside = ", ".join(f"{ms:.1f} ({ours / ms:.3f})" for ms in others)
        print(f"dp={dp}, ep={2 // dp}: {ours:.1f} ms; the others' ms (and our ratio): {beside}")


if __name__ == "__main__":
    main()
