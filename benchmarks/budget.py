"""What a budget for each rank drops, beside a capacity for each expert that sends as many rows.

    python -m benchmarks.budget

The ranks are simulated, and the tokens random. Some experts are made more popular than others by a
normal bias on their logits, whose own spread is 1.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from benchmarks.measuring import print_table

TOKENS, DIM = 2048, 256


def dropped(config: pm.MoEConfig, layout: pm.Parallel, ranks: int, skew: float) -> str:
    router, bias, tokens = pm.split(pm.key(0), 3)
    count = config.num_experts
    gate = {
        "weight": pm.normal(router, (count, DIM)) / DIM**0.5,
        "bias": skew * pm.normal(bias, count),
    }

    def share(x: Tensor) -> Tensor:
        return pm.routing_stats(pm.route({"router": gate}, x, config, axis=layout)).dropped_fraction

    mapped = pm.shard_map(share, pm.simulated_mesh(ep=ranks), in_specs=pm.P("ep"), out_specs=pm.P())
    return f"{mapped(pm.normal(tokens, (ranks * TOKENS, DIM))):.1%}"


def rows() -> Iterator[dict[str, Any]]:
    for experts, k, ranks, budget in (128, 8, 8, 0.75), (128, 8, 32, 0.25), (64, 2, 8, 0.25):
        config = pm.MoEConfig(DIM, 1, experts, pm.TopK(k), gate=pm.LinearGate(bias=True))
        capped = replace(config, capacity=int(budget * TOKENS * ranks / experts))
        for skew in 0.0, 0.2:
            yield {
                "Experts": f"{k} of {experts}",
                "Ranks": ranks,
                "`budget`": budget,
                "Bias": skew,
                "Dropped": dropped(config, pm.Parallel("ep", budget=budget), ranks, skew),
                "With a capacity": dropped(capped, pm.Parallel("ep"), ranks, skew),
            }


if __name__ == "__main__":
    print(f"torch {torch.__version__}; {TOKENS} tokens a rank")
    print_table(rows())
