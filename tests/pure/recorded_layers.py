"""Tutel's and ColossalAI's layers, stated with the public API from a recording's options."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

import puremoe as pm

PLAIN = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}
GATED = {"relu": "reglu", "gelu": "geglu", "silu": "swiglu"}


class Layer(NamedTuple):
    config: pm.MoEConfig  # Its router has no noise and it has no capacity: see `router`.
    capacity: pm.Capacity | None
    perturb: Callable  # (logits, recorded noise) -> logits
    losses: dict  # The prefix of a recorded gradient -> (the loss's array, routing -> loss)
    reported_slots: Callable  # (tokens on the fullest rank, longest queue) -> the recorded capacity

    def router(self, noise=None, tickets=None):
        """The router with one rank's recorded draws in place of a key."""

        def route(logits, *, mask=None, bias=None, key=None):
            noisy = logits if noise is None else self.perturb(logits, noise)
            routing = self.config.router(noisy, mask=mask)._replace(clean_logits=logits)
            if tickets is None:
                return routing
            return routing._replace(
                kept=pm.queue_slots(routing, self.capacity, tickets=tickets) >= 0
            )

        return route


def layer_of(case):
    return {"tutel_layer": tutel, "colossalai_layer": colossalai}[case.options["kind"]](case)


def sizes(case):
    return case.option("model_dim"), case.option("hidden"), case.option("num_experts")


def tutel(case):
    dim, hidden, count = sizes(case)
    k, factor = min(case.option("top_k"), count), case.option("capacity_factor")
    gated = {"ffn": False, "gated": True}[case.option("expert_type")]
    gates = {"linear": pm.LinearGate, "cosine": lambda: pm.CosineGate(case.option("proj_dim"))}
    config = pm.MoEConfig(
        dim,
        hidden,
        count,
        pm.TopK(k, normalize=None if case.option("normalize_gate") else False),
        (GATED if gated else {name: name for name in PLAIN})[case.option("activation")],
        gate=gates[case.option("gate")](),
        expert_bias=not gated,
        weighting="after" if case.option("is_postscore") else "before",
    )
    # Tutel pads its buffers to suit the overlap and the ranks that share an expert, and counts the
    # padding as capacity.
    multiple = max(case.option("ranks") // count, 1) * case.option("overlap_degree")
    multiple = -(-multiple // 128) * 128 if multiple > 256 else multiple
    priority = "score" if case.option("batch_prioritized_routing") else "position"
    options = {"per_choice": True, "multiple": multiple, "minimum": 0, "priority": priority}
    capacity = pm.Capacity(abs(factor), **options) if factor else None

    def reported_slots(tokens, longest):
        needed = -(-longest // multiple) * multiple
        limit = capacity.per_expert(tokens, count, k) if factor else needed
        return limit if factor > 0 else min(limit, needed)

    sigma = case.option("gate_noise") / count
    aux = {
        "gshard": lambda routing: pm.balance_loss(routing, choices="first", axis=()),
        "load_importance": lambda routing: pm.load_importance_loss(
            routing, sigma, compare="probs", axis=()
        ),
    }[case.option("aux")]
    losses = {"auxgrad": ("aux_loss", aux)}
    return Layer(config, capacity, lambda z, n: z + sigma * n, losses, reported_slots)


def colossalai(case):
    dim, hidden, count = sizes(case)
    k, training, name = case.option("top_k"), case.option("training"), case.option("activation")
    normalize, gated = case.option("router_norm") and k > 1, case.option("gated")
    if name == "swiglu":
        activation = pm.Gated(lambda a, b, up: a * F.silu(b) * up, parts=3)
    else:
        activation = GATED[name or "relu"] if gated else name or "relu"
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(k, normalize=normalize), activation)
    factors = case.option("capacity_factor_eval"), case.option("capacity_factor_train")
    priority = {"first": "position", "random": "lottery"}[case.option("select_policy")]
    priority = priority if k == 1 else "position"
    capacity = pm.Capacity(
        factors[training], multiple=2, minimum=case.option("min_capacity"), priority=priority
    )
    if not (case.option("drop_tokens") or training or case.option("parallel") is None):
        capacity = None
    perturb = {None: None, "Jitter": torch.mul, "Gaussian": torch.add}[case.option("noisy_policy")]
    perturb = perturb if training else lambda logits, noise: logits
    losses = {
        "auxgrad": (
            "aux_loss",
            lambda routing: k * pm.balance_loss(routing, relative=normalize, axis=()),
        ),
        "zgrad": ("z_loss", lambda routing: pm.z_loss(routing, axis=())),
    }

    def reported_slots(tokens, longest):
        return capacity.per_expert(tokens, count, k) if capacity else longest

    return Layer(config, capacity, perturb, losses, reported_slots)


GATE_ARRAYS = ("gate_w", "proj_w", "proj_b", "sim", "log_scale")
EXPERT_ARRAYS = ("w1", "w_up", "w2", "b1", "b2")


def weights_of(case, device):
    """The recorded parameters, under their recorded names."""
    names = [name for name in GATE_ARRAYS + EXPERT_ARRAYS if case.has(name)]
    return {name: case.array(name).to(device) for name in names}


def params_from(weights):
    """The same in our layout. It is differentiable, so gradients come back in the recorded one."""
    if "gate_w" in weights:
        router = {"weight": weights["gate_w"]}
    else:
        router = {"projection": weights["proj_w"], "bias": weights["proj_b"]}
        router |= {"keys": weights["sim"].T, "log_scale": weights["log_scale"][0]}
    up = torch.cat([weights[name] for name in ("w1", "w_up") if name in weights], -1)
    experts = {"up": up.mT, "down": weights["w2"].mT}
    if "b1" in weights:
        experts |= {"up_bias": weights["b1"], "down_bias": weights["b2"]}
    return {"router": router, "experts": experts}
