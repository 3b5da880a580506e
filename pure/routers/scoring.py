"""What routers share: checking their arguments, ranking experts and weighing the chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels import backend
from puremoe.kernels.precision import cast, wide
from puremoe.pure.checks import Checker
from puremoe.pure.primitive import Operation, batch_in_front, primitive
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.routing import Declared, Routing, each_field, masked
from puremoe.pure.severed import guarded, is_severing

SCORES = "softmax", "softmax_after", "sigmoid"

_top_k_p: Operation = primitive(
    "top_k(Tensor scores, int k) -> Tensor",
    kernel=lambda scores, k: backend.load("routing", scores.device).top_k(scores, k),
    fake=lambda scores, k: scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64),
    batch=batch_in_front(lambda: _top_k_p),
)


def best(caller: str, scores: Tensor, k: int) -> Tensor:
    """``k`` distinct indices, best first. Ties go to the lowest, and NaN ranks as -inf."""
    if k > scores.shape[-1]:
        raise ValueError(f"{caller}: k is {k}, but there are {scores.shape[-1]} experts; lower k")
    return _top_k_p(scores, k)


def prepare(caller: str, logits: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """The logits in at least float32, and zero for masked tokens."""
    check = Checker(caller)
    check.floating("logits", logits)
    if logits.ndim == 0:
        raise check.fail("logits is a scalar, but must be [T, E]")
    if mask is not None:
        check.boolean("mask", mask, logits.shape[:-1])
        check.same_device("mask", mask, "logits", logits)
    if bias is not None:
        check.floating("bias", bias, logits.shape[-1:])
        check.same_device("bias", bias, "logits", logits)
        if bias.itemsize < 4:
            raise check.fail(
                f"bias is {bias.dtype}, whose rounding changes which experts are chosen; keep it "
                "in float32. Under fully_shard, set cast_forward_inputs=False in the policy."
            )
    return masked(cast(logits, wide(logits.dtype)), mask)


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
        if self.score == "softmax_after":
            return logits
        return logits.sigmoid() if self.score == "sigmoid" else logits.softmax(-1)

    def ranks(self, logits: Tensor, bias: Tensor | None) -> Tensor:
        """What experts are chosen by. Logits have the scores' order, and saturate into no ties."""
        return logits if bias is None else self.scores(logits.detach()) + bias

    def rescales(self, k: int) -> bool:
        """Whether the ``k`` weights are made to sum to 1."""
        return self.score == "softmax_after" or (
            k > 1 if self.normalize is None else bool(self.normalize)
        )

    def route(self, logits: Tensor, experts: Tensor, mask: Tensor | None) -> Routing:
        """Weigh the chosen experts."""
        # In logarithms, rescaling is a softmax, which neither divides by zero nor underflows.
        # torch's own logsigmoid fails under nested vmaps on a GPU.
        logs = -F.softplus(-logits, threshold=40) if self.score == "sigmoid" else logits
        probs = logs.softmax(-1)
        if self.rescales(experts.shape[-1]):
            weights = logs.gather(-1, experts).softmax(-1)
        elif self.score == "sigmoid":
            weights = logits.gather(-1, experts).sigmoid()
        else:
            weights = probs.gather(-1, experts)
        if isinstance(self.scale, Tensor) or self.scale != 1:
            weights = weights * self.scale
        if mask is None:
            real = torch.ones(experts.shape[:-1], dtype=torch.bool, device=experts.device)
        else:
            real = mask.clone()
        chosen = real[..., None].expand(experts.shape)
        kept = chosen.clone()  # A router built on this one may drop choices in place.
        routing = Routing(experts, masked(weights, mask), kept, logits, probs, real, logits, chosen)
        return each_field(guarded, routing) if is_severing() else routing
