"""Where a block's stored tensors lie in our parameters. One description serves both directions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure.layer.config import MoEConfig, Params


class Piece(NamedTuple):
    """A stored tensor is ``params[group][leaf][index]``, perhaps transposed."""

    group: str
    leaf: str
    index: Any = ...
    transposed: bool = False

    def take(self, params: Params) -> Tensor:
        part = params[self.group][self.leaf][self.index]
        return part.mT if self.transposed else part

    def put(self, params: Params, stored: Tensor) -> None:
        whole = params[self.group][self.leaf]
        whole[self.index] = (stored.mT if self.transposed else stored).to(whole)


Pieces = dict[str, Piece]  # By their names within a block.
Layout = Callable[[MoEConfig], Pieces]

_ROUTER = Piece("router", "weight")
_UP, _DOWN = Piece("experts", "up"), Piece("experts", "down")
# DeepSeek-V3's balancing bias, which is no parameter of ours.
STEERING = Piece("steering", "bias")


def one_by_one(config: MoEConfig, names: tuple[str, str, str] | None = None) -> Pieces:
    """Three matrices for each expert."""
    pieces = _around_experts(config)
    for e in range(config.num_experts):
        pieces |= _gated_mlp(f"experts.{e}", "experts", (e,), config.hidden, names)
    return pieces


def mixtral(config: MoEConfig) -> Pieces:
    return one_by_one(config, ("w1", "w3", "w2"))


def stacked(config: MoEConfig) -> Pieces:
    """What transformers makes of those two in memory."""
    return {**_around_experts(config), "experts.gate_up_proj": _UP, "experts.down_proj": _DOWN}


def granite(config: MoEConfig) -> Pieces:
    names = "router.layer.weight", "input_linear.weight", "output_linear.weight"
    return dict(zip(names, (_ROUTER, _UP, _DOWN), strict=True))


def granite_in_memory(config: MoEConfig) -> Pieces:
    return {"router.weight": _ROUTER, "experts.gate_up_proj": _UP, "experts.down_proj": _DOWN}


def gpt_oss(config: MoEConfig) -> Pieces:
    halves = torch.arange(2 * config.hidden, device="cpu").view(2, config.hidden)
    alternating = slice(None), halves.T.flatten()
    return {
        "router.weight": _ROUTER,
        "router.bias": Piece("router", "bias"),
        "experts.gate_up_proj": Piece("experts", "up", alternating, transposed=True),
        "experts.gate_up_proj_bias": Piece("experts", "up_bias", alternating),
        "experts.down_proj": Piece("experts", "down", transposed=True),
        "experts.down_proj_bias": Piece("experts", "down_bias"),
    }


def switch(config: MoEConfig) -> Pieces:
    pieces = {
        "router.classifier.weight": _ROUTER,
        "router.classifier.bias": Piece("router", "bias"),
    }
    for e in range(config.num_experts):
        pieces[f"experts.expert_{e}.wi.weight"] = Piece("experts", "up", e)
        pieces[f"experts.expert_{e}.wo.weight"] = Piece("experts", "down", e)
    return pieces


def _around_experts(config: MoEConfig) -> Pieces:
    shared = _gated_mlp("shared_experts", "shared", (), config.shared_hidden)
    return {"gate.weight": _ROUTER, "gate.e_score_correction_bias": STEERING, **shared}


def _gated_mlp(
    prefix: str,
    group: str,
    at: tuple[int, ...],
    hidden: int,
    names: tuple[str, str, str] | None = None,
) -> Pieces:
    gate, up, down = names or ("gate_proj", "up_proj", "down_proj")
    return {
        f"{prefix}.{gate}.weight": Piece(group, "up", (*at, slice(hidden))),
        f"{prefix}.{up}.weight": Piece(group, "up", (*at, slice(hidden, None))),
        f"{prefix}.{down}.weight": Piece(group, "down", at),
    }
