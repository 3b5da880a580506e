"""Routers that balance by construction. They look at every token, and so are not causal."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from puremoe.pure.checks import Checker
from puremoe.pure.routers.dispatch import as_matrix
from puremoe.pure.routers.routing import Declared, RouterTraits, Routing
from puremoe.pure.routers.scoring import Scoring, best, check_bias, check_k, prepare
from puremoe.pure.routers.top_k import ranked


@dataclass(frozen=True)
class ExpertChoice(Declared):
    """Each expert takes the tokens that give it the most probability (Zhou et al., 2022).

    A token may get any number of experts, so its routing lists all ``E``, best first, and ``kept``
    marks those that took it. A bias would not change any expert's choice.

    Args:
        factor: Experts for the average token: each takes ``ceil(factor * T / E)`` tokens.
    """

    factor: float = 2.0

    score, normalize, scale = "softmax", False, 1.0  # How ``Replay`` is to weigh in its place.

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
        routing = ranked("ExpertChoice", logits, None, mask, None)
        check_bias("ExpertChoice", bias, logits.shape[-1], logits)
        slots = self.slots(routing.mask.numel(), logits.shape[-1])
        taken = _taken(routing.probs, routing.mask, slots, slots)
        kept = routing.kept & taken.gather(-1, routing.experts)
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
        routing = ranked("TokenRounding", logits, None, mask, bias)
        check_k("TokenRounding", self.k, logits.shape[-1])
        experts, logits = routing.experts, routing.logits
        tokens, count = routing.mask.numel(), logits.shape[-1]
        if 0 < tokens < max(self.tile, self.tile * count / (2 * self.k)):
            raise ValueError(
                f"TokenRounding: with {tokens} tokens and {count} experts, an even load rounds to "
                f"no tile of {self.tile}, so the output would be zero; lower tile, or use TopK"
            )
        wants = (experts.argsort(-1) < self.k) & routing.mask[..., None]
        loads = wants.reshape(tokens, count).sum(0)
        most = routing.mask.sum() // self.tile * self.tile
        loads = ((loads + (self.tile - 1) // 2) // self.tile * self.tile).minimum(most)
        kept = _taken(routing.probs + 2 * wants, routing.mask, loads, tokens).gather(-1, experts)
        bids = logits.gather(-1, experts).where(kept, torch.finfo(logits.dtype).min)
        return routing._replace(weights=bids.softmax(-1).where(kept, 0), kept=kept, chosen=kept)


def _taken(bids: Tensor, mask: Tensor, loads: Tensor | int, most: int) -> Tensor:
    """Which ``bids [T, E]`` are among an expert's ``loads`` highest, which are at most ``most``.

    Ties go to the earlier token, and masked tokens come last.
    """
    if most == 0:
        return torch.zeros_like(bids, dtype=torch.bool)
    flat = as_matrix(bids.detach().nan_to_num(-1).where(mask[..., None], -2)).T.contiguous()
    highest = flat.topk(most).values
    if isinstance(loads, Tensor):
        loads = loads[:, None]
        lowest = highest.gather(1, (loads - 1).clamp(min=0))
    else:
        lowest = highest[:, -1:]
    ties, room = flat == lowest, loads - (highest > lowest).sum(1, keepdim=True)
    taken = (flat > lowest) | (ties & (ties.cumsum(1, dtype=torch.int32) <= room))
    return taken.T.reshape(bids.shape)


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
