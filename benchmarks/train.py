"""``puremoe train``'s GPU model, on puremoe and on its peers: ``python -m benchmarks.train``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from benchmarks import peers
from benchmarks.measuring import captured, milliseconds
from puremoe.cli import SIZES
from puremoe.lm import text, train
from puremoe.lm.model import Model, init
from puremoe.pure import tree


@torch.compile(fullgraph=True, dynamic=False)
def _baseline(params: Any, x: Tensor, k: int) -> tuple[Tensor, ...]:
    logits, chosen, weights = peers.route(params, x, k)
    experts = {name: p.bfloat16() for name, p in params["experts"].items()}
    return peers.sorted_experts(experts, x.bfloat16(), chosen, weights), chosen, weights, logits


def baseline_layer(params: Any, x: Tensor, config: Any, **_: Any) -> tuple[Tensor, pm.Routing]:
    y, chosen, weights, logits = _baseline(params, x.flatten(0, 1), config.router.k)
    return y.view(x.shape), pm.Routing(chosen, weights, chosen >= 0, logits)


def ours(model: Model, recipe: train.Recipe, windows: Tensor, *, graph: bool) -> Callable[[], None]:
    key, optimizer = pm.key(0, device="cuda"), pm.adamw(recipe.lr, max_grad_norm=1.0)
    params, memory = init(key, model)
    carried, step = [params, optimizer.init(params)], train.make_step(model, recipe, optimizer)
    step = pm.cuda_graph(step, donate=(0, 1)) if graph else step

    def run() -> None:
        carried[:] = step(*carried, memory, windows, key)[:2]

    return run


def theirs(
    model: Model, recipe: train.Recipe, windows: Tensor, *, graph: bool
) -> Callable[[], None]:
    params, memory = init(pm.key(0, device="cuda"), model)
    leaves = [leaf.requires_grad_() for leaf in tree.leaves(params)]
    optimizer = torch.optim.AdamW(leaves, recipe.lr, fused=True, capturable=graph)
    model = replace(model, moe=baseline_layer)

    def run() -> None:
        optimizer.zero_grad()
        train.loss(params, memory, windows, None, model)[0].backward()
        torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        optimizer.step()

    if not graph:
        return run
    replay = captured(run)
    return lambda keep=run: replay()  # The graph does not own the parameters.


def main() -> None:
    size = {name: values[1] for name, values in SIZES.items()}
    recipe = train.Recipe(0, size.pop("batch"), size.pop("context"), lr=1e-3)
    data, model = text.read([]).cuda(), Model(**size)
    windows = text.random_windows(pm.key(0, device="cuda"), data, recipe.batch, recipe.context)
    print(torch.cuda.get_device_name(), "\n| Layer and optimizer | Run | ms | Tokens a second |")
    print("|---|---|---|---|")
    for graph in False, True:
        for name, make in ("puremoe", ours), ("baseline, torch's fused AdamW", theirs):
            step = make(model, recipe, windows, graph=graph)
            time = milliseconds({name: step}, on_gpu=True)[name]
            speed = 1e3 * recipe.batch * recipe.context / time
            run = "CUDA graph" if graph else "eager"
            print(f"| {name} | {run} | {time:.1f} | {speed:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
