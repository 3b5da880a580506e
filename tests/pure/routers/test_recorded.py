"""The single-rank recordings of Tutel and ColossalAI."""

from dataclasses import replace

import pytest
from torch.func import grad, vjp

import puremoe as pm
from tests import recordings
from tests.pure.recorded_layers import GATE_ARRAYS, layer_of, params_from, weights_of

LAYERS = "tutel_layer", "colossalai_layer"
# How ranks divide the work, which on one rank changes nothing.
LAYOUT = {
    "tutel_layer": ("parallel_type", "use_2dh", "inequivalent_tokens"),
    "colossalai_layer": ("parallel", "comm_overlap", "hierarchical"),
}


@recordings.cases(*LAYERS, where=lambda options: options["ranks"] == 1)
def test_layer(case, device):
    layer, weights = layer_of(case), weights_of(case, device)
    for name in LAYOUT[case.options["kind"]]:
        case.option(name)
    x, dy, noise, tickets = (
        case.array(name)[0].to(device) if case.has(name) else None
        for name in ("x", "dy", "noise", "lottery")
    )
    assert case.option("tokens") == [len(x)] * case.option("ranks")
    config = replace(layer.config, capacity=layer.capacity if tickets is None else None)

    def run(weights, x):
        return pm.moe(params_from(weights), x, config, router=layer.router(noise, tickets))

    y, pullback, routing = vjp(run, weights, x, has_aux=True)
    stats = pm.routing_stats(routing)
    slots = layer.reported_slots(len(x), int(stats.demand.max()))
    queue = {"capacity": layer.capacity or slots, "tickets": tickets}
    per_rank = {
        "y": y,
        "logits": routing.clean_logits,
        "expert": routing.experts,
        "weight": routing.weights,
        "kept": routing.kept,
        "slot": pm.queue_slots(routing, **queue),
    }
    if case.has("combine"):
        per_rank |= {"combine": pm.dense_dispatch(routing, **queue)[0], "used_capacity": stats.load}

    d_weights, per_rank["grad_x"] = pullback(dy)
    for name, gradient in d_weights.items():
        scale = 1 if name in GATE_ARRAYS else case.option("expert_grad_scale", 1)
        case.check(f"grad_{name}", scale * gradient)
    for prefix, (array, loss) in layer.losses.items():
        per_rank[array] = loss(routing)
        d_weights, per_rank[f"{prefix}_x"] = grad(lambda *a, f=loss: f(run(*a)[1]), (0, 1))(
            weights, x
        )
        for name in d_weights.keys() & GATE_ARRAYS:
            case.check(f"{prefix}_{name}", d_weights[name])
    for name, value in per_rank.items():
        case.check(name, value[None])
    case.check("capacity", slots)
    assert stats.dropped == case.option("dropped")
    case.finish()


@recordings.cases("colossalai_grouped_router")
def test_grouped_router(case, device):
    probs, k = case.array("probs").to(device), case.option("top_k")
    capacity = pm.Capacity(slots=case.option("capacity"), group_size=probs.shape[1])

    def route(probs):
        return pm.TopK(k, normalize=False)(probs.log())._replace(probs=probs)

    def aux(probs):
        return k * pm.balance_loss(route(probs), per_sequence=True)

    case.check("combine", pm.dense_dispatch(route(probs), capacity)[0])
    case.check("aux_loss", aux(probs))
    case.check("auxgrad_probs", grad(aux)(probs))
    assert (~pm.plan(route(probs), capacity=capacity).kept).sum() == case.option("dropped")
    case.finish()


@pytest.mark.reference
def test_every_recording_is_of_a_known_kind():
    kinds = {options["kind"] for _, _, options in recordings.indexed()}
    if not kinds:
        pytest.skip(f"no recordings under {recordings.FOLDER}; set PUREMOE_REFERENCE")
    assert kinds <= {*LAYERS, "colossalai_grouped_router", "adam", "collectives"}
