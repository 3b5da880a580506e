"""Each token chooses its best experts."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.routers.routing import RouterTraits, Routing, masked
from puremoe.pure.routers.scoring import Scoring, best, prepare


@dataclass(frozen=True, repr=False)
class TopK(Scoring):
    """Send each token to its ``k`` best experts. Ties go to the lowest index, and NaN ranks last.

    Args:
        k: Choices for each token.
        score: ``"softmax"`` over all experts, ``"softmax_after"`` over the chosen ones alone, or
            ``"sigmoid"``.
        normalize: Rescale the ``k`` weights to sum to 1; by default, when ``k > 1``. With ``k = 1``
            that makes every weight 1, and the router then gets no gradient from the output.
        scale: Multiplies the weights last.
        groups: Cut the experts into this many runs, and choose only within the ``keep_groups``
            best, as DeepSeek-V3 does. A run's score is the sum of its ``group_best`` best.
        noise: The standard deviation of Gaussian noise added to the logits. It needs a key.
        jitter: Multiply each logit by a draw from ``1 - jitter`` to ``1 + jitter``. It needs a key.

    >>> TopK(2)(torch.tensor([[0.0, 1.0, 0.0]]))[:2]
    (tensor([[1, 0]]), tensor([[0.7311, 0.2689]]))
    """

    k: int
    _: KW_ONLY
    groups: int | None = None
    keep_groups: int | None = None
    group_best: int = 2
    noise: float = 0.0
    jitter: float = 0.0

    __hash__ = Scoring.__hash__

    def __post_init__(self) -> None:
        Scoring.__post_init__(self)
        check = Checker("TopK")
        check.count("k", self.k)
        check.count("group_best", self.group_best)
        check.amount("noise", self.noise)
        check.amount("jitter", self.jitter)
        if self.groups is None and self.keep_groups is None:
            return
        if self.groups is None or self.keep_groups is None:
            raise check.fail(
                f"groups is {self.groups} and keep_groups {self.keep_groups}; set both"
            )
        check.count("groups", self.groups)
        check.count("keep_groups", self.keep_groups)
        if self.keep_groups > self.groups:
            raise check.fail(f"keep_groups is {self.keep_groups}, but groups is {self.groups}")

    @property
    def traits(self) -> RouterTraits:
        # A token's noise depends on its place in the batch.
        return RouterTraits(per_token=not (self.noise or self.jitter), symmetric=not self.groups)

    def check(self, num_experts: int) -> None:
        """Raise if these settings are impossible with so many experts."""
        fail = Checker("TopK").fail
        if self.k > num_experts:
            raise fail(f"k is {self.k}, but there are {num_experts} experts; lower k")
        if self.groups is None or self.keep_groups is None:
            return
        if num_experts % self.groups:
            raise fail(f"groups is {self.groups}, which does not divide {num_experts} experts")
        if self.keep_groups * num_experts // self.groups < self.k:
            raise fail(
                f"keep_groups={self.keep_groups} of groups={self.groups} leaves "
                f"{self.keep_groups * num_experts // self.groups} experts, fewer than k={self.k}"
            )

    def is_plain_softmax(self) -> bool:
        extras = self.groups or self.noise or self.jitter or isinstance(self.scale, Tensor)
        return not extras and self.scale == 1 and self.score != "sigmoid"

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        clean = logits = prepare("TopK", logits, mask, bias)
        self.check(logits.shape[-1])
        if self.noise or self.jitter:
            logits = masked(self._perturbed(logits, key), mask)
        ranks = self.ranks(logits, bias)
        if self.groups and self.keep_groups:
            ranks = self.scores(logits.detach()) if bias is None else ranks  # A group sums scores.
            ranks = self._within_best_groups(ranks, self.groups, self.keep_groups)
        routing = self.route(logits, best("TopK", ranks, self.k), mask)
        return routing if logits is clean else routing._replace(clean_logits=clean)

    def _perturbed(self, logits: Tensor, key: Tensor | None) -> Tensor:
        if key is None:
            raise ValueError(
                f"TopK: noise={self.noise} and jitter={self.jitter} need a key; pass key=..., "
                "or evaluate with a router that has neither"
            )
        children = keys.split(key, 2)
        shape, dtype, device = logits.shape, logits.dtype, logits.device
        if self.jitter:
            draws = keys.uniform(children[0], shape, dtype=dtype, device=device)
            logits = logits * (1 + self.jitter * (2 * draws - 1))
        if self.noise:
            logits = logits + self.noise * keys.normal(
                children[1], shape, dtype=dtype, device=device
            )
        return logits

    def _within_best_groups(self, ranks: Tensor, groups: int, keep: int) -> Tensor:
        grouped = ranks.unflatten(-1, (groups, ranks.shape[-1] // groups))
        leaders = best("TopK", grouped, min(self.group_best, grouped.shape[-1]))
        winners = best("TopK", grouped.gather(-1, leaders).sum(-1), keep)
        is_open = (winners[..., None] == torch.arange(groups, device=ranks.device)).any(-2)
        return grouped.where(is_open[..., None], -math.inf).flatten(-2)
