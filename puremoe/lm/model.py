"""The model: pre-norm attention with rotary positions, and an MoE layer in every block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import puremoe as pm

Params = dict[str, Any]

# Every router that is causal: no token's experts depend on a later token.
ROUTERS: dict[str, Callable[[int], pm.TopK]] = {
    "top-k": pm.TopK,
    "noisy": lambda k: pm.TopK(k, noise=0.1, jitter=0.01),
    "sigmoid": lambda k: pm.TopK(k, score="sigmoid"),
    "biased": lambda k: pm.TopK(k, score="sigmoid"),  # Balanced by a bias instead of a loss.
    "grouped": lambda k: pm.TopK(k, score="sigmoid", groups=4, keep_groups=2),
    "hash": pm.TopK,  # These two hold data, so ``_block`` makes them.
    "replay": pm.TopK,
}


@dataclass(frozen=True)
class Model:
    dim: int
    hidden: int
    layers: int
    heads: int
    experts: int
    top_k: int
    router: str | Callable[..., pm.Routing] = "top-k"  # A name in ROUTERS, or your own.
    remat: bool = False
    moe: Callable[..., tuple[Tensor, pm.Routing]] = pm.moe
    axis: pm.Parallel | None = None

    def __post_init__(self) -> None:
        if self.dim % (2 * self.heads):
            raise ValueError(f"--dim {self.dim} must be a multiple of twice --heads {self.heads}")
        self.config(training=True)

    def config(self, training: bool) -> pm.MoEConfig:
        named = "top-k" if self.router == "noisy" and not training else self.router
        router = ROUTERS[named](self.top_k) if isinstance(named, str) else named
        return pm.MoEConfig(self.dim, self.hidden, self.experts, router)

    @property
    def parameters(self) -> int:
        block = 4 * self.dim + self.experts * (1 + 3 * self.hidden)
        return self.dim * (2 * 256 + self.layers * block)

    def least_memory(self, tokens: int, ranks: int) -> int:
        """Bytes that each rank cannot do without, to train on so many tokens at once in all."""
        # A weight, its gradient and two moments. Ranks divide those, but each builds the model.
        weights = max(16 * self.parameters // ranks, 4 * self.parameters)
        kept = 4 * self.dim + 2 * self.top_k * self.hidden * (not self.remat) + 4 * self.experts
        return weights + tokens // ranks * (4 * 256 + self.layers * kept)


def init(key: Tensor, model: Model) -> tuple[Params, list[Params]]:
    """The parameters, and for each block what its router remembers."""

    def matrix(key: Tensor, outputs: int, scale: float) -> Tensor:
        return pm.normal(key, (outputs, model.dim)) * scale / math.sqrt(model.dim)

    def block(key: Tensor) -> Params:
        qkv, out, moe = pm.split(key, 3)
        return {
            "qkv": matrix(qkv, 3 * model.dim, 1),
            "out": matrix(out, model.dim, 1 / math.sqrt(2 * model.layers)),
            "moe": pm.init_moe(moe, model.config(training=True)),
        }

    embed, head, *keys = pm.split(key, 2 + model.layers)
    blocks = [block(key) for key in keys]
    memory = [
        {
            "bias": torch.zeros(model.experts, device=key.device),
            "first_gate": block["moe"]["router"]["weight"].clone(),
        }
        for block in blocks
    ]
    embedding = pm.normal(embed, (256, model.dim))
    return {"embed": embedding, "blocks": blocks, "head": matrix(head, 256, 0.1)}, memory


def specs(model: Model) -> Params:
    """How the parameters lie on a mesh: only the experts are divided."""
    layer = pm.moe_specs(model.config(training=True), model.axis) if model.axis else pm.P()
    block = {"qkv": pm.P(), "out": pm.P(), "moe": layer}
    return {"embed": pm.P(), "blocks": [block] * model.layers, "head": pm.P()}


def apply(
    params: Params, memory: list[Params], tokens: Tensor, model: Model, key: Tensor | None = None
) -> tuple[Tensor, list[pm.Routing]]:
    """Next-byte logits for ``tokens [B, S]``, and each block's routing. A key means training."""
    x, routings = F.embedding(tokens, params["embed"]), []
    turns = _turns(tokens.shape[-1], model.dim // model.heads, tokens.device)
    keys = [None] * model.layers if key is None else pm.split(key, model.layers)
    for layer, (block, remembered) in enumerate(zip(params["blocks"], memory, strict=True)):

        def run(*args: Any, layer: int = layer) -> tuple[Tensor, pm.Routing]:
            return _block(*args, model=model, layer=layer)

        run_block = pm.remat(run) if model.remat else run
        x, routing = run_block(block, remembered, x, tokens, turns, keys[layer])
        routings.append(routing)
    return F.linear(_norm(x), params["head"]).float(), routings


def _block(
    params: Params,
    memory: Params,
    x: Tensor,
    tokens: Tensor,
    turns: tuple[Tensor, Tensor],
    key: Tensor | None,
    *,
    model: Model,
    layer: int,
) -> tuple[Tensor, pm.Routing]:
    qkv = F.linear(_norm(x), params["qkv"]).unflatten(-1, (3, model.heads, -1))
    q, k, v = (part.transpose(-2, -3) for part in qkv.unbind(-3))
    mixed = F.scaled_dot_product_attention(_rotate(q, turns), _rotate(k, turns), v, is_causal=True)
    x = x + F.linear(mixed.transpose(-2, -3).flatten(-2), params["out"])

    normed, config = _norm(x), model.config(training=key is not None)
    options: dict[str, Any] = {"key": key, **({"axis": model.axis} if model.axis else {})}
    if model.router == "biased":
        options["bias"] = memory["bias"]
    elif model.router == "hash":
        options["router"] = pm.Hash(tokens, model.top_k, seed=layer)
    elif model.router == "replay":  # The choices stay those of the gate as it was initialised.
        options["router"] = pm.Replay(pm.TopK(model.top_k)(normed @ memory["first_gate"].T))
    y, routing = model.moe(params["moe"], normed, config, **options)
    return x + y, routing


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _turns(length: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    speeds = 10_000.0 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * speeds
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)


def _rotate(x: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in turns)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
