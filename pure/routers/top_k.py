"""Each token chooses its best experts."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.route import Route, Rule
from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.ops.route import route_p
from puremoe.pure.routers.dispatch import as_matrix, check_size, shaped_like
from puremoe.pure.routers.routing import RouterTraits, Routing, masked
from puremoe.pure.routers.scoring import Scoring, check_bias, check_k, check_logits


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
        is_quiet = not (self.noise or self.jitter)  # Noise depends on a token's place in the batch.
        fused = is_quiet and not isinstance(self.scale, Tensor)
        return RouterTraits(is_quiet, not self.groups, check=self.check, fused=fused)

    def check(self, num_experts: int) -> None:
        """Raise if these settings are impossible with so many experts."""
        check_k("TopK", self.k, num_experts)
        if self.groups is None or self.keep_groups is None:
            return
        fail = Checker("TopK").fail
        if num_experts % self.groups:
            raise fail(f"groups is {self.groups}, which does not divide {num_experts} experts")
        if self.keep_groups * num_experts // self.groups < self.k:
            raise fail(
                f"keep_groups={self.keep_groups} of groups={self.groups} leaves "
                f"{self.keep_groups * num_experts // self.groups} experts, fewer than k={self.k}"
            )

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        check_logits("TopK", logits, mask)
        clean = as_matrix(cast(logits, wide(logits.dtype)))
        real = None if mask is None else mask.reshape(clean.shape[0])
        is_noisy = self.noise or self.jitter
        noisy = self._perturbed(clean := masked(clean, real), key) if is_noisy else clean
        routing = as_routing(route_p(self.operands(noisy, None, real, bias, plans=False)))
        routing = routing._replace(weights=self.scaled(routing.weights, real))
        return shaped_like(routing._replace(clean_logits=clean) if is_noisy else routing, logits)

    def operands(
        self, x: Tensor, gate: Tensor | None, mask: Tensor | None, bias: Tensor | None, plans: bool
    ) -> Route:
        """The routing primitive's, for the logits ``x @ gate.T``, or with no gate ``x [T, E]``."""
        count = x.shape[-1] if gate is None else gate.shape[0]
        self.check(count)
        check_bias("TopK", bias, count, x)
        check_size(x.shape[0], self.k)
        if bias is not None:
            bias = cast(bias.detach(), wide(x.dtype, x.dtype if gate is None else gate.dtype))
        groups = self.groups or 0, self.keep_groups or 0, self.group_best
        return Route(Rule(*self.rule(self.k)[:4], *groups, plans), x, gate, mask, bias)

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


def as_routing(routed: Sequence[Tensor]) -> Routing:
    logits, probs, weights, experts, kept, chosen, mask = routed[:7]
    return Routing(experts, weights, kept, logits, probs, mask, logits, chosen)


def ranked(
    caller: str, logits: Tensor, k: int | None, mask: Tensor | None, bias: Tensor | None
) -> Routing:
    """Each token's ``k`` best experts, or all, weighed by their probabilities."""
    check_logits(caller, logits, mask)
    check_bias(caller, bias, count := logits.shape[-1], logits)
    check_k(caller, k or count, count)
    return TopK(k or int(count), normalize=False)(logits, mask=mask, bias=bias)
