"""Per-example and ensemble gradients beside their peers: ``python -m benchmarks.transforms``."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import puremoe as pm
from benchmarks import peers
from puremoe.pure import tree

# D = H and E; then the batch and the tokens of per-example gradients, and of the ensemble.
GPU_SIZES = 512, 16, (64, 256), (32, 1024)
CPU_SIZES = 64, 16, (8, 256), (4, 1024)
K = 2

Call = Callable[[], Any]


def dense(params: Any, x: Tensor) -> Tensor:
    """Every expert on every token, with weight zero where it was not chosen."""
    logits, chosen, weights = peers.route(params, x, K)
    gates = torch.zeros_like(logits).scatter(-1, chosen, weights).to(x.dtype)
    gate, up = torch.einsum("td,ehd->teh", x, params["experts"]["up"]).chunk(2, -1)
    hidden = F.silu(gate) * up * gates[..., None]
    return torch.einsum("teh,edh->td", hidden, params["experts"]["down"])


def gradients(config: pm.MoEConfig, params: Any, in_dim: int | None) -> dict[str, Any]:
    """Functions of ``x``. They close over the parameters, so that no graph has to copy those."""

    def loss(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda params, x: layer(params, x).float().square().mean()

    def mapped(f: Callable[..., Any]) -> Callable[[Tensor], Any]:
        return partial(torch.vmap(f, (in_dim, 0)), params)

    ours = pm.value_and_grad(loss(lambda params, x: pm.moe(params, x, config)[0]))
    return {
        "puremoe": mapped(lambda params, x: ours(params, x)[1]),
        "dense einsum": mapped(torch.func.grad(loss(dense))),
        "sort and `grouped_mm`": mapped(torch.func.grad(loss(partial(peers.baseline, k=K)))),
    }


def milliseconds(call: Call, on_gpu: bool) -> float:
    """The median of five rounds of four calls, with the host's share."""
    rounds = []
    for _ in range(6):  # The first warms up.
        start = time.perf_counter()
        for _ in range(4):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        rounds.append(1e3 * (time.perf_counter() - start) / 4)
    return statistics.median(rounds[1:])


def keeping(call: Call) -> Call:
    """Hold each result through the next call, which makes ``cuda_graph`` copy it."""
    last = [None]

    def kept() -> None:
        last[0] = call()

    return kept


def distance(actual: Any, expected: Any) -> float:
    pairs = zip(tree.leaves(actual), tree.leaves(expected), strict=True)
    return max(float((a - e).float().norm() / e.float().norm()) for a, e in pairs)


def report(
    case: str, name: str, mode: str, call: Call, reference: Call, on_gpu: bool
) -> float | None:
    """Print one row, with the relative distance from puremoe's eager gradients."""
    try:
        time_ms = milliseconds(keeping(call) if "kept" in mode else call, on_gpu)
        error = distance(call(), reference())
    except Exception as failure:
        cause = str(failure.__cause__ or failure).splitlines()[0][:160]
        print(f"| {case} | {name} | {mode} | failed: {cause} | |", flush=True)
        return None
    print(f"| {case} | {name} | {mode} | {time_ms:.2f} | {error:.0e} |", flush=True)
    return time_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    on_gpu = torch.cuda.is_available() and not parser.parse_args().cpu
    warnings.filterwarnings("ignore", category=UserWarning)  # That vmap loops over a peer.
    width, experts, examples, ensemble = GPU_SIZES if on_gpu else CPU_SIZES
    kind = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {"dtype": torch.float32}
    config = pm.MoEConfig(width, width, experts, pm.TopK(K))
    models = [pm.init_moe(key, config, **kind) for key in pm.split(pm.key(0), ensemble[0])]
    stacked = tree.map(lambda *xs: torch.stack(xs), *models)
    cases = {
        "per-example": (gradients(config, models[0], None), torch.randn(*examples, width, **kind)),
        "ensemble": (gradients(config, stacked, 0), torch.randn(*ensemble, width, **kind)),
    }
    names = ours, *others = list(cases["ensemble"][0])
    # The peers are captured last: a capture that the driver aborts can spoil what follows it.
    rows = [(name, "eager") for name in names]
    if on_gpu:
        rows += [(ours, "captured, result kept"), *((name, "captured") for name in names)]

    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"with torch {torch.__version__}")
    print("| Case | Layer | Mode | ms | Distance |\n|---|---|---|---|---|")
    times = {}
    for name, mode in rows:
        for case, (functions, x) in cases.items():
            f = functions[name] if mode == "eager" else pm.cuda_graph(functions[name])
            calls = partial(f, x), partial(functions[ours], x)
            times[case, name, mode] = report(case, name, mode, *calls, on_gpu)
    for (case, name, mode), time_ms in times.items():
        rivals = [t for other in others if (t := times[case, other, "eager"])]
        if name == ours and time_ms and rivals:
            print(
                f"{case}, {mode}: {min(rivals) / time_ms:.2f} times the better eager peer's speed"
            )


if __name__ == "__main__":
    main()
