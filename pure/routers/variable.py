"""Routers that give each token as many experts as it needs.

Shapes cannot depend on data, so they list more experts than they choose, and ``kept`` marks the
choices. A ``budget`` in the config then makes memory follow the mean number and not the largest.
"""

from dataclasses import dataclass

from torch import Tensor

from puremoe.pure.checks import Checker
from puremoe.pure.routers.routing import Declared, RouterTraits, Routing
from puremoe.pure.routers.top_k import ranked


@dataclass(frozen=True)
class ReLU(Declared):
    """Use each expert whose logit is positive, with that as its weight (Wang et al., 2024).

    ``sparsity_loss`` and ``update_sparsity`` keep the mean number of experts where you want it.

    Args:
        max_k: The most experts for one token. By default there is no limit.

    >>> ReLU()(torch.tensor([[0.5, -1.0, 2.0]]))[:3]
    (tensor([[2, 0, 1]]), tensor([[2.0000, 0.5000, 0.0000]]), tensor([[ True,  True, False]]))
    """

    max_k: int | None = None

    traits = RouterTraits(per_token=True, symmetric=True)

    def __post_init__(self) -> None:
        if self.max_k is not None:
            Checker("ReLU").count("max_k", self.max_k)

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        if bias is not None:
            raise ValueError("ReLU: its choices are its weights, so no bias can steer them alone")
        routing = ranked("ReLU", logits, self.max_k, mask, None)
        weights = routing.logits.gather(-1, routing.experts).relu()
        kept = routing.kept & (weights != 0)  # NaN is kept, and so shows in the output.
        return routing._replace(weights=weights, kept=kept, chosen=kept)


@dataclass(frozen=True)
class TopP(Declared):
    """Use the fewest best experts whose probabilities add up to ``p`` (Huang et al., 2024).

    The weights are those probabilities.

    Args:
        p: Above 0, and at most 1.
        max_k: The most experts for one token. By default there is no limit.

    >>> TopP(0.6)(torch.tensor([[0.7, 0.2, 0.1], [0.3, 0.3, 0.4]]).log()).kept.sum(-1)
    tensor([1, 2])
    """

    p: float
    max_k: int | None = None

    traits = RouterTraits(per_token=True, symmetric=True)

    def __post_init__(self) -> None:
        check = Checker("TopP")
        check.amount("p", self.p)
        if not 0 < self.p <= 1:
            raise check.fail(f"p is {self.p}, but must be above 0 and at most 1")
        if self.max_k is not None:
            check.count("max_k", self.max_k)

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        routing = ranked("TopP", logits, self.max_k, mask, bias)
        probs = routing.weights.detach()
        kept = routing.kept & ~(probs.cumsum(-1) - probs >= self.p)
        return routing._replace(kept=kept, chosen=kept)
