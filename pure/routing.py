"""What a router returns."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure.checks import Checker


class Routing(NamedTuple):
    """Which experts each token goes to. ``T`` stands for any leading axes.

    Your own router need only give the first four fields; ``moe`` fills in the others.

    Attributes:
        experts: ``[T, K]``, each token's choices, best first.
        weights: ``[T, K]``, their shares of the output. Dropping a choice does not change them.
        kept: ``[T, K]``, False where a choice is masked or dropped.
        logits: ``[T, E]``, after any noise.
        probs: ``[T, E]``, the distribution over experts. By default, softmax of the logits.
        mask: ``[T]``, True for real tokens.
        clean_logits: ``[T, E]``, before any noise.

    >>> TopK(1)(torch.eye(3)[[2, 0, 2, 2]])
    <Routing: [4] tokens, 1 of 3 experts each, load [1, 0, 3]>
    """

    experts: Tensor
    weights: Tensor
    kept: Tensor
    logits: Tensor
    probs: Tensor = None  # type: ignore[assignment]
    mask: Tensor = None  # type: ignore[assignment]
    clean_logits: Tensor = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        try:
            return _summary(checked("Routing", self))
        except (TypeError, ValueError):  # A tree of specs or arrays, or a mistake to be looked at.
            return f"Routing({', '.join(f'{k}={v!r}' for k, v in self._asdict().items())})"


class Router(Protocol):
    def __call__(
        self,
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing: ...


def checked(caller: str, routing: Routing) -> Routing:
    """``routing``, once its fields agree with each other, and with the optional ones filled in."""
    check = Checker(caller)
    if not isinstance(routing, Routing):
        raise TypeError(f"{caller}: routing is a {type(routing).__name__}, but must be a Routing")
    experts, weights, kept, logits, probs, mask, clean_logits = routing
    check.floating("routing.logits", logits)
    check.integer("routing.experts", experts, (*logits.shape[:-1], "K"))
    check.floating("routing.weights", weights, experts.shape)
    check.boolean("routing.kept", kept, experts.shape)
    for name, field in ("experts", experts), ("weights", weights), ("kept", kept):
        check.same_device(f"routing.{name}", field, "routing.logits", logits)
    if mask is None:
        mask = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    logits = cast(logits, wide(logits.dtype))
    probs = masked(logits, mask).softmax(-1) if probs is None else cast(probs, logits.dtype)
    clean_logits = logits if clean_logits is None else cast(clean_logits, logits.dtype)
    return Routing(cast(experts, torch.int64), weights, kept, logits, probs, mask, clean_logits)


def _summary(routing: Routing) -> str:
    *tokens, k = routing.experts.shape
    count = routing.logits.shape[-1]
    facts = [f"{tokens} tokens", f"{k} of {count} experts each"]
    with suppress(RuntimeError):  # Under vmap and on the meta device there are only shapes.
        real = routing.mask[..., None]
        kept = Counter(routing.experts.where(routing.kept & real, -1).flatten().tolist())
        load = [kept[expert] for expert in range(count)]
        facts.append(f"load {load}" if count <= 16 else f"load {min(load)} to {max(load)}")
        lost = {"choices dropped": ~routing.kept & real, "tokens masked": ~real}
        facts += [f"{what}: {int(which.sum())}" for what, which in lost.items() if which.any()]
    return f"<Routing: {', '.join(facts)}>"


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked tokens' rows. Multiplying would not do: padding may hold NaN."""
    return x if mask is None else x.where(mask[..., None], 0)


def each_field(f: Callable[[Tensor], Tensor], routing: Routing) -> Routing:
    return Routing(*[f(field) for field in routing])
