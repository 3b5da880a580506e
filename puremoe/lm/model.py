"""The model: pre-norm attention with rotary positions, and an MoE layer in every block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.nn import functional as F

import puremoe as pm
from puremoe.lm.layout import Layout

Params = dict[str, Any]
Turns = tuple[Tensor, Tensor]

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
    layout: Layout | None = None  # That of the running mesh, if there is one.
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.dim % (2 * self.heads):
            raise ValueError(f"--dim {self.dim} must be a multiple of twice --heads {self.heads}")
        self.config(training=True)

    def config(self, training: bool) -> pm.MoEConfig:
        named = "top-k" if self.router == "noisy" and not training else self.router
        router = ROUTERS[named](self.top_k) if isinstance(named, str) else named
        return pm.MoEConfig(self.dim, self.hidden, self.experts, router, precision=self.precision)

    @property
    def ranks(self) -> Layout:
        return self.layout or Layout()

    @property
    def axis(self) -> pm.Parallel | None:
        return self.layout.parallel if self.layout else None

    @property
    def parameters(self) -> int:
        block = 4 * self.dim + self.experts * (1 + 3 * self.hidden)
        return self.dim * (2 * 256 + self.layers * block)

    @property
    def recomputes(self) -> bool:
        """Whether the backward pass runs each block again."""
        return self.remat or self.ranks.pp > 1 or self.ranks.fs > 1

    def least_memory(self, tokens: int) -> int:
        """Bytes that each rank cannot do without, to train on so many tokens at once in all."""
        # A weight, its gradient and two moments. Ranks divide the moments even of their copies.
        ranks = self.ranks
        weights = 8 * (ranks.dp + 1) * self.parameters // ranks.size
        inner = 0 if self.recomputes else 2 * self.top_k * self.hidden
        kept = 4 * self.dim + inner + 4 * self.experts
        return weights + tokens // ranks.size * (4 * 256 + self.layers * kept)


def init(key: Tensor, model: Model) -> tuple[Params, list[Params]]:
    """The parameters, and for each block what its router remembers.

    With a layout it runs inside ``shard_map``, and draws only this rank's part of the parameters.
    """
    cuts = block_specs(model)

    def matrix(key: Tensor, outputs: int, scale: float, spec: pm.P) -> Tensor:
        piece = pm.piece_of((outputs, model.dim), spec)
        return pm.normal(key, piece) * scale / math.sqrt(model.dim)

    def block(key: Tensor) -> Params:
        qkv, out, moe = pm.split(key, 3)
        return {
            "qkv": matrix(qkv, 3 * model.dim, 1, cuts["qkv"]),
            "out": matrix(out, model.dim, 1 / math.sqrt(2 * model.layers), cuts["out"]),
            "moe": pm.init_moe(moe, model.config(training=True), specs=cuts["moe"]),
        }

    keys, is_piped = pm.split(key, 2 + model.layers), model.ranks.pp > 1
    blocks = [block(key) for key in (pm.shard(keys[2:], "pp", dim=0) if is_piped else keys[2:])]
    gates = [block["moe"]["router"] for block in blocks]
    if model.ranks.fs > 1:
        gates = pm.gathered(list, [cuts["moe"]["router"]] * len(gates), "fs")(gates)
    first = torch.stack([gate["weight"] for gate in gates])
    memory = [
        {"bias": torch.zeros(model.experts, device=key.device), "first_gate": gate.clone()}
        for gate in (pm.unshard(first, "pp", dim=0) if is_piped else first)
    ]
    return {
        "embed": pm.normal(keys[0], (256, model.dim)),
        "blocks": _stacked(blocks) if is_piped else blocks,
        "head": matrix(keys[1], 256, 0.1, pm.P()),
    }, memory


def specs(model: Model) -> Params:
    """The spec of each parameter. A pipeline's blocks are stacked, and others are a list."""
    blocks: Any = [block_specs(model)] * model.layers
    if model.ranks.pp > 1:
        blocks = optree.tree_map(lambda spec: pm.P("pp", *spec.dims), blocks[0])
    return {"embed": pm.P(), "blocks": blocks, "head": pm.P()}


def block_shapes(model: Model) -> Params:
    """One block's whole parameters, with no memory."""
    dim, hidden, experts = model.dim, model.hidden, model.experts
    blank = partial(torch.empty, device="meta")
    moe = {
        "router": {"weight": blank(experts, dim)},
        "experts": {"up": blank(experts, 2 * hidden, dim), "down": blank(experts, dim, hidden)},
    }
    return {"qkv": blank(3 * dim, dim), "out": blank(dim, dim), "moe": moe}


def block_specs(model: Model) -> Params:
    moe = model.axis and {"router": None, "experts": pm.P("ep")}
    mesh, given = pm.simulated_mesh(**model.ranks.sizes), {"qkv": None, "out": None, "moe": moe}
    axis = "fs" if model.ranks.fs > 1 else ()
    return pm.shard_specs(block_shapes(model), mesh, axis, specs=given)


def apply(
    params: Params,
    memory: list[Params],
    tokens: Tensor,
    model: Model,
    key: Tensor | None = None,
    *,
    real: Tensor | None = None,
    measure: Callable[[pm.Routing], Any] = lambda routing: routing,
) -> tuple[Tensor, list[Any]]:
    """Next-byte logits for ``tokens [B, S]``, and each block's routing.

    Args:
        key: It means training. A pipeline takes one for each micro-batch.
        real: ``[B]``, False for a sequence that only fills up the batch.
        measure: What to give of each routing. A pipeline gives its mean over the micro-batches.
    """
    turns = _turns(tokens.shape[-1], model.dim // model.heads, tokens.device)
    batch = _Batch(F.embedding(tokens, params["embed"]), tokens, real, key)
    run = _in_a_pipeline if model.ranks.pp > 1 else _in_turn
    x, measured = run(params["blocks"], memory, batch, turns, model, measure)
    return F.linear(_norm(x), params["head"]).float(), measured


class _Batch(NamedTuple):
    x: Tensor
    tokens: Tensor
    real: Tensor | None
    key: Tensor | None


def _in_turn(
    blocks: Any, memory: Any, batch: _Batch, turns: Turns, model: Model, measure: Any
) -> tuple[Tensor, list[Any]]:
    run = _on_shards(model, order=blocks)
    if model.remat and model.ranks.fs == 1:  # Or it is recomputed already.
        run = pm.remat(run)
    keys = [None] * model.layers if batch.key is None else pm.split(batch.key, model.layers)
    x, measured = batch.x, []
    for layer, (block, remembered) in enumerate(zip(blocks, memory, strict=True)):
        x, routing = run(block, remembered, layer, batch._replace(x=x, key=keys[layer]), turns)
        measured.append(measure(routing))
    return x, measured


def _in_a_pipeline(
    blocks: Any, memory: Any, batch: _Batch, turns: Turns, model: Model, measure: Any
) -> tuple[Tensor, list[Any]]:
    run = _on_shards(model, recompute=False)

    def stage(own: Any, batch: _Batch, turns: Turns) -> tuple[_Batch, Any]:
        (block, remembered, layer), key = own, batch.key
        if key is not None:
            key = pm.split(key[0], model.layers).index_select(0, layer[None])[0]
        x, routing = run(block, remembered, layer, batch._replace(key=key), turns)
        return batch._replace(x=x), measure(routing)

    # Without training, micro-batches change no result, and only keep the ranks busy.
    count = math.gcd(len(batch.x), 4 * model.ranks.pp) if batch.key is None else len(batch.key)
    numbers = torch.arange(model.layers, device=batch.x.device)
    own = blocks, *pm.shard((_stacked(memory), numbers), "pp", dim=0)
    batch, measured = pm.pipeline(stage, "pp", microbatches=count, has_aux=True)(own, batch, turns)
    means, structure = optree.tree_flatten(optree.tree_map(lambda x: x.sum(1) / count, measured))
    return batch.x, [structure.unflatten([x[i] for x in means]) for i in range(model.layers)]


def _on_shards(model: Model, **options: Any) -> Callable[..., tuple[Tensor, pm.Routing]]:
    """A block, as a function of what this rank holds of its parameters."""
    run = partial(_block, model=model)
    return pm.gathered(run, block_specs(model), "fs", **options) if model.ranks.fs > 1 else run


def _stacked(trees: list[Any]) -> Any:
    return optree.tree_map(lambda *leaves: torch.stack(leaves), *trees)


def _block(
    params: Params,
    memory: Params,
    layer: Any,
    batch: _Batch,
    turns: Turns,
    *,
    model: Model,
) -> tuple[Tensor, pm.Routing]:
    x, tokens, real, key = batch
    qkv = F.linear(_norm(x), params["qkv"]).unflatten(-1, (3, model.heads, -1))
    q, k, v = (part.transpose(-2, -3) for part in qkv.unbind(-3))
    mixed = F.scaled_dot_product_attention(_rotate(q, turns), _rotate(k, turns), v, is_causal=True)
    x = x + F.linear(mixed.transpose(-2, -3).flatten(-2), params["out"])

    normed, config = _norm(x), model.config(training=key is not None)
    options: dict[str, Any] = {"key": key, **({"axis": model.axis} if model.axis else {})}
    if real is not None:
        options["mask"] = real[:, None].expand(tokens.shape)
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


def _turns(length: int, width: int, device: torch.device) -> Turns:
    speeds = 10_000.0 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * speeds
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)


def _rotate(x: Tensor, turns: Turns) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in turns)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
