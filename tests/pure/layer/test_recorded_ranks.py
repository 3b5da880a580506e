"""The recordings of Tutel and ColossalAI on several ranks."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad, vjp

import puremoe as pm
from tests import recordings
from tests.pure.recorded_layers import GATE_ARRAYS, layer_of, params_from, weights_of
from tests.ranks import World, pool


def mesh_and_layout(case):
    """The recording's way of dividing the work. Axes of size 1 cost nothing."""
    ranks, count = case.option("ranks"), case.option("num_experts")
    if case.options["kind"] == "tutel_layer":
        sharers, way = max(ranks // count, 1), case.option("parallel_type")
        copies = {"data": 1, "auto": 1, "model": sharers}.get(way) or int(way.split(":")[1])
        chunks, hierarchical = case.option("overlap_degree"), case.option("use_2dh")
    else:
        sharers = copies = {"EP": 1, "TP": ranks}[case.option("parallel")]
        chunks, hierarchical = 4 if case.option("comm_overlap") else 1, case.option("hierarchical")
    hosts = 2 if hierarchical and ranks // sharers % 2 == 0 else 1
    sizes = {"host": hosts, "gpu": ranks // sharers // hosts, "copy": max(copies, 1)}
    sizes["run"] = sharers // sizes["copy"]
    options = {"gather": "run" if copies else tuple(sizes), "hierarchical": hierarchical}
    return sizes, pm.Parallel(("host", "gpu"), hidden=("copy", "run"), chunks=chunks, **options)


def replay(world, case):
    layer, weights = layer_of(case), weights_of(case, world.device)
    sizes, layout = mesh_and_layout(case)
    mesh, tokens = world.mesh(**sizes), case.option("tokens")
    specs, rows = pm.moe_specs(layer.config, layout), pm.P(layout.axes)
    given = {
        name: case.array(name).to(world.device)
        for name in ("x", "dy", "noise", "lottery")
        if case.has(name)
    }
    # Short ranks are padded and masked, which gives each the capacity of the longest, as in Tutel.
    assert case.option("inequivalent_tokens", False) or len(set(tokens)) == 1
    real = (torch.arange(max(tokens)) < torch.tensor(tokens)[:, None]).to(world.device)
    config = replace(layer.config, capacity=None if "lottery" in given else layer.capacity)

    def on_each_rank(params, given, real):
        given, real = {name: value[0] for name, value in given.items()}, real[0]
        router = layer.router(given.get("noise"), given.get("lottery"))

        def run(params, x):
            return pm.moe(params, x, config, mask=real, router=router, axis=layout)

        y, pullback, routing = vjp(run, params, given["x"], has_aux=True)
        grads = {"grad": pullback(given["dy"])}
        for prefix, (_, loss) in layer.losses.items():
            grads[prefix] = grad(lambda *a, f=loss: f(run(*a)[1]), (0, 1))(params, given["x"])
        mine = y, routing, {prefix: pair[1] for prefix, pair in grads.items()}
        mine = torch.utils._pytree.tree_map(lambda x: x[None], mine)
        return *mine, {prefix: pair[0] for prefix, pair in grads.items()}

    prefixes = "grad", *layer.losses
    out_specs = rows, rows, rows, dict.fromkeys(prefixes, specs)
    params, to_recorded = vjp(params_from, weights)
    mapped = pm.shard_map(on_each_rank, mesh, in_specs=(specs, rows, rows), out_specs=out_specs)
    y, routing, dx, grads = mapped(params, given, real)

    for prefix in prefixes:
        case.check(f"{prefix}_x", dx[prefix])
        ordered = {
            group: {name: grads[prefix][group][name] for name in params[group]} for group in params
        }
        for name, gradient in to_recorded(ordered)[0].items():
            if name in GATE_ARRAYS:
                case.check(f"{prefix}_{name}", gradient)
            elif prefix == "grad":
                case.check(f"grad_{name}", case.option("expert_grad_scale", 1) * gradient)
    case.check("y", y)
    check_routing(case, layer, routing, given.get("lottery", [None] * len(tokens)))
    case.finish()


def check_routing(case, layer, routing, tickets):
    each = [pm.Routing(*fields) for fields in zip(*routing, strict=True)]
    stats, real = [pm.routing_stats(one) for one in each], routing.mask[..., None]
    slots = layer.reported_slots(real.shape[1], max(int(s.demand.max()) for s in stats))
    queues = [{"capacity": layer.capacity or slots, "tickets": drawn} for drawn in tickets]
    pairs = list(zip(each, queues, strict=True))
    case.check("logits", routing.clean_logits.where(real, 0))
    case.check("expert", routing.experts.where(real, -1))
    case.check("weight", routing.weights.where(real, 0))
    case.check("kept", routing.kept)
    case.check("slot", torch.stack([pm.queue_slots(one, **queue) for one, queue in pairs]))
    case.check("capacity", slots)
    for array, loss in layer.losses.values():
        case.check(array, torch.stack([loss(one) for one in each]))
    if case.has("combine"):
        case.check("combine", torch.stack([pm.dense_dispatch(one, **q)[0] for one, q in pairs]))
        case.check("used_capacity", torch.stack([s.load for s in stats]))
    assert sum(s.dropped for s in stats) == case.option("dropped")


@pytest.mark.parametrize("kind", ["simulated", "gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
@recordings.cases("tutel_layer", "colossalai_layer", where=lambda options: options["ranks"] > 1)
def test_layer(case, kind):
    fresh = recordings.Case(case.folder, case.options)
    if kind == "simulated":
        replay(World(kind), fresh)
    else:
        pool(kind, case.options["ranks"]).run(replay, fresh)
