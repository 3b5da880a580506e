"""Routers that balance by construction. They look at every token, and so are not causal."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from puremoe.pure.checks import Checker
from puremoe.pure.routers.routing import Declared, RouterTraits, Routing
from puremoe.pure.routers.scoring import Scoring, best, prepare


@dataclass(frozen=True)
class ExpertChoice(Declared):
    """Each expert takes the tokens that give it the most probability (Zhou et al., 2022).

    A token may get any number of experts, so its routing lists all ``E``, best first, and ``kept``
    marks those that took it. A bias would not change any expert's choice.

    Args:
        factor: Experts for the average token: each takes ``ceil(factor * T / E)`` tokens.
    """

    factor: float = 2.0

    def __post_init__(self) -> None:
        Checker("ExpertChoice").amount("factor", self.factor)

    @property
    def traits(self) -> RouterTraits:
        return RouterTraits(symmetric=True, rows=lambda t, count: count * self.slots(t, count))

    def slots(self, tokens: int, num_experts: int) -> int:
        """The most tokens that an expert takes."""
        return min(tokens, math.ceil(self.factor * tokens / num_experts))

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        logits = prepare("ExpertChoice", logits, mask, bias)
        tokens, count = math.prod(logits.shape[:-1]), logits.shape[-1]
        experts = best("ExpertChoice", logits, count)
        routing = Scoring(normalize=False).route(logits, experts, mask)
        taken = _places(routing.probs, routing.mask) < self.slots(tokens, count)
        kept = routing.kept & taken.gather(-1, experts)
        return routing._replace(kept=kept, chosen=kept)


@dataclass(frozen=True)
class TokenRounding(Declared):
    """Top-k, with each expert's load rounded to a whole number of tiles (Guo et al., 2025).

    An expert sheds its least probable tokens, or takes the most probable of the others. The
    routing lists all ``E`` experts, and each token's weights are its probabilities, rescaled to sum
    to 1. A batch so small that an even load would round to nothing raises; evaluate with
    ``TopK(k)``.

    Args:
        k: Choices for each token, before the rounding.
        tile: Loads become the nearest multiple of this. A tie goes down.
    """

    k: int
    tile: int = 128

    def __post_init__(self) -> None:
        Checker("TokenRounding").count("k", self.k)
        Checker("TokenRounding").count("tile", self.tile)

    @property
    def traits(self) -> RouterTraits:
        return RouterTraits(symmetric=True, rows=lambda t, e: t * self.k + e * (self.tile // 2))

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        logits, scoring = prepare("TokenRounding", logits, mask, bias), Scoring(normalize=False)
        tokens, count = math.prod(logits.shape[:-1]), logits.shape[-1]
        if 0 < tokens < max(self.tile, self.tile * count / (2 * self.k)):
            raise ValueError(
                f"TokenRounding: with {tokens} tokens and {count} experts, an even load rounds to "
                f"no tile of {self.tile}, so the output would be zero; lower tile, or use TopK"
            )
        experts = best("TokenRounding", scoring.ranks(logits, bias), max(count, self.k))
        routing = scoring.route(logits, experts, mask)
        wants = (experts.argsort(-1) < self.k) & routing.mask[..., None]
        loads = wants.reshape(tokens, count).sum(0)
        most = routing.mask.sum() // self.tile * self.tile
        loads = ((loads + (self.tile - 1) // 2) // self.tile * self.tile).minimum(most)
        taken = _places(routing.probs + 2 * wants, routing.mask) < loads
        kept = taken.gather(-1, experts)
        bids = logits.gather(-1, experts).where(kept, torch.finfo(logits.dtype).min)
        return routing._replace(weights=bids.softmax(-1).where(kept, 0), kept=kept, chosen=kept)


def _places(bids: Tensor, mask: Tensor) -> Tensor:
    """Each token's place among all tokens' ``bids [T, E]`` for an expert. Masked ones come last."""
    flat = bids.detach().nan_to_num(-1).where(mask[..., None], -2)
    flat = flat.reshape(mask.numel(), bids.shape[-1])
    return flat.argsort(dim=0, descending=True, stable=True).argsort(0).reshape(bids.shape)


@dataclass(frozen=True, repr=False)
class Sinkhorn(Scoring):
    """Top-k after rescaling ``exp(logits)`` towards even loads (Clark et al., 2022).

    The rescaling only chooses. The weights come from the logits, with ``TopK``'s options.

    Args:
        k: Choices for each token.
        iterations: How many times the rows, then the columns, are normalised.
    """

    k: int
    _: KW_ONLY
    iterations: int = 20

    traits = RouterTraits(symmetric=True)
    __hash__ = Scoring.__hash__

    def __post_init__(self) -> None:
        Scoring.__post_init__(self)
        Checker("Sinkhorn").count("k", self.k)
        Checker("Sinkhorn").count("iterations", self.iterations, least=0)

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        logits = prepare("Sinkhorn", logits, mask, bias)
        logs = logits.detach().reshape(math.prod(logits.shape[:-1]), logits.shape[-1])
        # One token with NaN or infinite logits must not spoil the others' columns.
        counted = logs.log_softmax(-1).isnan().logical_not()
        if mask is not None:
            counted = counted & mask.reshape(len(logs), 1)
        shift = torch.zeros(logs.shape[-1], dtype=logs.dtype, device=logs.device)
        for _ in range(self.iterations):
            loads = (logs + shift).log_softmax(-1).where(counted, -math.inf).logsumexp(0)
            shift = shift - loads.nan_to_num(0, 0, 0)
        ranks = self.ranks(logits.detach() + shift, bias)
        return self.route(logits, best("Sinkhorn", ranks, self.k), mask)


@dataclass(frozen=True)
class Soft:
    """Soft MoE (Puigcerver et al., 2023): experts work on weighted means of a sequence's tokens.

    It mixes tokens instead of choosing, so it works only as ``moe``'s router. The gate has one
    output for each slot, and a sequence is the last token axis.

    Args:
        slots: Slots for each expert.
    """

    slots: int = 1

    def __post_init__(self) -> None:
        Checker("Soft").count("slots", self.slots)
