"""The routing rules of published models that ``TopK`` cannot express."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.pure.checks import Checker
from puremoe.pure.routers.routing import RouterTraits, Routing, masked
from puremoe.pure.routers.scoring import Scoring, best, prepare
from puremoe.pure.severed import guarded


@dataclass(frozen=True, repr=False)
class _Ranked(Scoring):
    """Chooses the ``k`` experts with the best ``scores``, plus any bias."""

    k: int

    __hash__ = Scoring.__hash__

    def __call__(
        self, logits: Tensor, *, mask: Tensor | None = None, bias: Tensor | None = None, **_: Any
    ) -> Routing:
        name = type(self).__name__
        logits = prepare(name, logits, mask, bias)
        return self.route(logits, best(name, self.ranks(logits, bias), self.k), mask)


class BiasedLogits(_Ranked):
    """Kolibri's, whose balancing bias is added to the logits and not to their sigmoids."""

    traits = RouterTraits(per_token=True, symmetric=True)

    def scores(self, logits: Tensor) -> Tensor:
        return logits


class SqrtSoftplus(_Ranked):
    """DeepSeek-V4's, whose scores are the square roots of the logits' softplus."""

    traits = RouterTraits(per_token=True, symmetric=True)

    def scores(self, logits: Tensor) -> Tensor:
        return F.softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).sqrt()

    def route(self, logits: Tensor, experts: Tensor, mask: Tensor | None) -> Routing:
        routing = super().route(self.scores(logits).log(), experts, mask)
        return routing._replace(logits=guarded(logits), clean_logits=guarded(logits))


@dataclass(frozen=True, repr=False)
class SparseMixer(_Ranked):
    """Phi's, as it is in evaluation mode.

    A choice's weight is its softmax among its rivals: the experts not chosen before it, whose
    logits fall short of its own by at most ``margin`` of their size.
    """

    margin: float

    traits = RouterTraits(per_token=True, symmetric=True)
    __hash__ = Scoring.__hash__

    def __post_init__(self) -> None:
        Checker("SparseMixer").amount("margin", self.margin)

    def route(self, logits: Tensor, experts: Tensor, mask: Tensor | None) -> Routing:
        own, others = logits.gather(-1, experts)[..., None], logits[..., None, :]
        is_own = experts[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        is_taken = (is_own.cumsum(-2) > 0) & ~is_own
        is_far = (own - others) / others.abs().maximum(own) > self.margin
        shares = others.where(~(is_taken | is_far), -math.inf).softmax(-1)
        weights = masked(shares.gather(-1, experts[..., None])[..., 0], mask)
        return super().route(logits, experts, mask)._replace(weights=guarded(weights))
