"""Routers whose choices come from outside. They hold data, so pass them as ``moe(router=...)``."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.scoring import Scoring, best, prepare
from puremoe.pure.routing import Routing


@dataclass(frozen=True, eq=False)
class Hash:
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


@dataclass(frozen=True, eq=False, repr=False)
class Replay(Scoring):
    """Repeat recorded choices, and weigh them by the present logits with ``TopK``'s options.

    The router so keeps its gradient while the choices stay those of, say, the sampling run.

    Args:
        recorded: A ``Routing``, whose drops are repeated too, or expert ids ``[T, K]``.
    """

    recorded: Routing | Tensor

    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        logits, count = prepare("Replay", logits, mask, bias), logits.shape[-1]
        recorded = self.recorded
        ids = recorded.experts if isinstance(recorded, Routing) else recorded
        Checker("Replay").integer("recorded", ids)
        experts = _for_each_token("Replay", "recorded", ids, logits).long()
        # An id out of range must not be looked up; ``plan`` then rejects it, or on a GPU drops it.
        routing = self.route(logits, experts.clamp(0, count - 1), mask)._replace(experts=experts)
        if not isinstance(recorded, Routing):
            return routing
        return routing._replace(kept=routing.kept & recorded.kept.reshape(experts.shape))


def _for_each_token(caller: str, name: str, x: Tensor, logits: Tensor) -> Tensor:
    """``x [..., n]`` with the logits' token axes, which ``moe`` has flattened."""
    check = Checker(caller)
    check.same_device(name, x, "logits", logits)
    tokens, wanted = math.prod(x.shape[:-1]), math.prod(logits.shape[:-1])
    if x.ndim == 0 or tokens != wanted:
        raise check.fail(f"{name} covers {tokens} tokens, but there are {wanted}")
    return x.reshape(*logits.shape[:-1], x.shape[-1])
