"""What routers share: checking their arguments, ranking experts and weighing the chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.route import Rule, scores_of, weigh
from puremoe.pure.checks import Checker
from puremoe.pure.ops.route import top_k_p
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.routing import Declared, Routing, each_field, masked
from puremoe.pure.severed import guarded, is_severing

SCORES = "softmax", "softmax_after", "sigmoid"


def best(caller: str, scores: Tensor, k: int) -> Tensor:
    """``k`` distinct indices, best first. Ties go to the lowest, and NaN ranks as -inf."""
    check_k(caller, k, scores.shape[-1])
    return top_k_p(scores, k)


def check_k(caller: str, k: int, count: int) -> None:
    if k > count:
        raise ValueError(f"{caller}: k is {k}, but there are {count} experts; lower k")


def prepare(caller: str, logits: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """The logits in at least float32, and zero for masked tokens."""
    check_logits(caller, logits, mask)
    check_bias(caller, bias, logits.shape[-1], logits)
    return masked(cast(logits, wide(logits.dtype)), mask)


def check_logits(caller: str, logits: Tensor, mask: Tensor | None) -> None:
    check = Checker(caller)
    check.floating("logits", logits)
    if logits.ndim == 0:
        raise check.fail("logits is a scalar, but must be [T, E]")
    if mask is not None:
        check.boolean("mask", mask, logits.shape[:-1])
        check.same_device("mask", mask, "logits", logits)


def check_bias(caller: str, bias: Tensor | None, count: int, beside: Tensor) -> None:
    if bias is None:
        return
    check = Checker(caller)
    check.floating("bias", bias, (count,))
    check.same_device("bias", bias, "logits", beside)
    if bias.itemsize < 4:
        raise check.fail(
            f"bias is {bias.dtype}, whose rounding changes which experts are chosen; keep it "
            "in float32. Under fully_shard, set cast_forward_inputs=False in the policy."
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Scoring(Declared):
    """How logits become weights; ``TopK`` describes the options."""

    score: str = "softmax"
    normalize: bool | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        Checker(type(self).__name__).one_of("score", self.score, SCORES)

    def __hash__(self) -> int:
        # A dataclass's own would fail on the blank instance that Dynamo 2.11 hashes.
        return hash(tuple(vars(self).values()))

    __repr__ = as_call

    def scores(self, logits: Tensor) -> Tensor:
        """What a balancing bias is added to."""
        return scores_of(logits, self.score)

    def ranks(self, logits: Tensor, bias: Tensor | None) -> Tensor:
        """What experts are chosen by. Logits have the scores' order, and saturate into no ties."""
        return logits if bias is None else self.scores(logits.detach()) + bias

    def rule(self, k: int) -> Rule:
        """The options as a kernel takes them. A scale that is a tensor is left to ``scaled``."""
        rescales = k > 1 if self.normalize is None else bool(self.normalize)
        scale = 1.0 if isinstance(self.scale, Tensor) else float(self.scale)
        return Rule(k, self.score, rescales or self.score == "softmax_after", scale)

    def scaled(self, weights: Tensor, mask: Tensor | None) -> Tensor:
        return masked(weights * self.scale, mask) if isinstance(self.scale, Tensor) else weights

    def route(self, logits: Tensor, experts: Tensor, mask: Tensor | None) -> Routing:
        """Weigh the chosen experts."""
        probs, weights = weigh(self.rule(experts.shape[-1]), logits, experts, mask)
        if mask is None:
            real = torch.ones(experts.shape[:-1], dtype=torch.bool, device=experts.device)
        else:
            real = mask.clone()
        chosen = real[..., None].expand(experts.shape)
        kept = chosen.clone()  # A router built on this one may drop choices in place.
        routing = Routing(
            experts, self.scaled(weights, mask), kept, logits, probs, real, logits, chosen
        )
        return each_field(guarded, routing) if is_severing() else routing
