"""Where the tensors of a block in memory lie in our parameters. It serves both directions."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure.layer.config import Params

STEERING = "steering"  # The group of a balancing bias, which is no parameter of ours.


class Piece(NamedTuple):
    """One of their tensors is ``params[group][leaf][index]``, perhaps transposed."""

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


_SHARED = r"shared_(?:experts?|mlp)\."
_PIECES = {  # By a pattern for their names within a block.
    r"(gate|router)\.(gate\.|wg\.|classifier\.)?weight": Piece("router", "weight"),
    r"router\.(classifier\.)?bias": Piece("router", "bias"),
    r"(gate\.)?e_score_correction_bias|expert_bias": Piece(STEERING, "bias"),
    r"gate\.moe_statics\.e_score_correction_bias": Piece(STEERING, "bias", None),
    r"experts\.((gate_)?up_proj|expert_(?P<expert>\d+)\.wi\.weight)": Piece("experts", "up"),
    r"experts\.(down_proj|expert_(?P<expert>\d+)\.wo\.weight)": Piece("experts", "down"),
    r"experts\.gate_up_proj_bias": Piece("experts", "up_bias"),
    r"experts\.down_proj_bias": Piece("experts", "down_bias"),
    _SHARED + r"(gate|up|gate_up)_proj\.weight": Piece("shared", "up"),
    _SHARED + r"down_proj\.weight": Piece("shared", "down"),
    r"shared_expert_gate\.weight": Piece("shared", "gate"),
}


def piece_for(name: str, state: Mapping[str, Tensor], experts: Any) -> Piece | None:
    """The place of ``state[name]`` in a block with these experts, if our layer has one."""
    for pattern, piece in _PIECES.items():
        if not (match := re.fullmatch(pattern, name)):
            continue
        if expert := match.groupdict().get("expert"):
            return piece._replace(index=int(expert))
        if piece.group == "experts":
            return _stacked(piece, state[name], experts)
        if name.endswith(".gate_proj.weight"):
            return piece._replace(index=slice(len(state[name])))
        if name.endswith(".up_proj.weight"):  # After the gate, if there is one.
            return piece._replace(index=slice(-len(state[name]), None))
        return piece
    return None


def _stacked(piece: Piece, stored: Tensor, experts: Any) -> Piece:
    # Only Llama 4 stacks its experts without the hook's attributes.
    transposed = stored.ndim == 3 and getattr(experts, "is_transposed", True)
    if piece.leaf.startswith("up") and not getattr(experts, "is_concatenated", True):
        halves = torch.arange(stored.shape[2 if transposed else 1], device="cpu").view(2, -1)
        piece = piece._replace(index=(slice(None), halves.T.flatten()))
    return piece._replace(transposed=transposed)
