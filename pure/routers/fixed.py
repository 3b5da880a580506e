"""Routers whose choices come from outside. They hold data, so pass them as ``moe(router=...)``."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import keys
from puremoe.pure.assertion import provided
from puremoe.pure.checks import Checker
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.routing import Declared, Router, RouterTraits, Routing, assignments
from puremoe.pure.routers.scoring import SCORES, Scoring, best, prepare


@dataclass(frozen=True, eq=False)
class Hash(Declared):
    """Send each token to the experts that its id hashes to, equally weighted (Roller et al., 2021).

    The logits and any bias are ignored. An id's experts are the ``k`` largest of
    ``uniform(fold_in(key(seed), id), [E], dtype=torch.float32)``.

    Args:
        ids: ``[T]`` integers, such as the tokens' numbers in the vocabulary.
        k: Choices for each token.
        seed: Picks the hash function, so that layers can differ.
    """

    ids: Tensor
    k: int = 1
    _: KW_ONLY
    seed: int = 0

    traits = RouterTraits(per_token=True)
    __repr__ = as_call

    def __post_init__(self) -> None:
        Checker("Hash").integer("ids", self.ids)
        Checker("Hash").count("k", self.k)

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        logits = torch.zeros_like(prepare("Hash", logits, mask, bias))
        ids = _for_each_token("Hash", "ids", self.ids[..., None], logits).flatten()
        root = keys.key(self.seed, device=ids.device)

        def scores(token: Tensor) -> Tensor:
            return keys.uniform(keys.fold_in(root, token), logits.shape[-1:], dtype=torch.float32)

        draws = torch.func.vmap(scores)(ids.long()) if len(ids) else logits
        experts = best("Hash", draws.reshape(logits.shape), self.k)
        return Scoring(normalize=True).route(logits, experts, mask)


@dataclass(frozen=True, eq=False)
class Replay(Declared):
    """Repeat recorded choices, and weigh them by the present logits.

    The router so keeps its gradient while the choices stay those of, say, the sampling run.

    Args:
        recorded: A ``Routing``, whose drops are repeated too, or expert ids ``[T, K]``.
        score: As for ``TopK``, like ``normalize`` and ``scale``. Each that you leave out is taken
            from ``config.router``. If you leave out all, a ``Routing`` that was weighed in another
            way raises, or on a GPU fails a device-side assertion.
    """

    recorded: Routing | Tensor
    _: KW_ONLY
    score: str | None = None
    normalize: bool | None = None
    scale: float | None = None

    traits = RouterTraits(per_token=True)
    __repr__ = as_call

    def __post_init__(self) -> None:
        if self.score is not None:
            Checker("Replay").one_of("score", self.score, SCORES)

    def in_place_of(self, router: Router) -> Router:
        """What the layer calls, when its config has ``router``."""
        return partial(self, replaced=router)

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
        replaced: Any = None,
    ) -> Routing:
        logits, count = prepare("Replay", logits, mask, bias), logits.shape[-1]
        recorded = self.recorded
        ids = recorded.experts if isinstance(recorded, Routing) else recorded
        Checker("Replay").integer("recorded", ids)
        experts = _for_each_token("Replay", "recorded", ids, logits).long()
        known = experts.clamp(0, count - 1)  # ``plan`` rejects the others, unless they are dropped.
        options = {"score": self.score, "normalize": self.normalize, "scale": self.scale}
        given: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        scoring = replace(_scoring_of(replaced), **given)
        routing = scoring.route(logits, known, mask)
        if not isinstance(recorded, Routing):
            return routing._replace(experts=experts)
        _, _, kept = assignments("Replay", recorded)
        if not given and recorded.logits is not None:
            experts = provided(experts, _explains(scoring, recorded, kept), _OTHER_SCORING)
        chosen = kept if recorded.chosen is None else recorded.chosen
        kept, chosen = (routing.kept & x.reshape(experts.shape) for x in (kept, chosen))
        return routing._replace(experts=experts, kept=kept, chosen=chosen)


_OTHER_SCORING = (
    "Replay: the recorded weights do not follow from the recorded logits by the scoring in use. "
    "Pass Replay the score, normalize and scale of the router that was recorded."
)


def _scoring_of(router: Any) -> Scoring:
    router = getattr(router, "router", router)  # A loaded block's is wrapped with its bias.
    if isinstance(router, Scoring):  # It may weigh in its own way.
        return router
    options: Any = {name: getattr(router, name, ()) for name in ("score", "normalize", "scale")}
    is_declared = all(not isinstance(x, tuple) for x in options.values())
    return Scoring(**options) if is_declared and options["score"] in SCORES else Scoring()


def _explains(scoring: Scoring, recorded: Routing, kept: Tensor) -> Tensor:
    """Whether each recorded weight is what ``scoring`` gives, up to the rounding of its dtype."""
    logits = prepare("Replay", recorded.logits.detach(), None, None)
    experts = recorded.experts.long().clamp(0, logits.shape[-1] - 1)
    weights = scoring.route(logits, experts, None).weights.detach()
    rounding = max(
        1e-3, 8 * max(torch.finfo(x.dtype).eps for x in (recorded.weights, recorded.logits))
    )
    differs = (weights - recorded.weights.detach()).abs() > rounding * weights.abs().amax(-1, True)
    return ~(differs & kept)


def _for_each_token(caller: str, name: str, x: Tensor, logits: Tensor) -> Tensor:
    """``x [..., n]`` with the logits' token axes, which ``moe`` has flattened."""
    check = Checker(caller)
    check.same_device(name, x, "logits", logits)
    tokens, wanted = math.prod(x.shape[:-1]), math.prod(logits.shape[:-1])
    if x.ndim == 0 or tokens != wanted:
        raise check.fail(f"{name} covers {tokens} tokens, but there are {wanted}")
    return x.reshape(*logits.shape[:-1], x.shape[-1])
