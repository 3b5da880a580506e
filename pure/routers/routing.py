"""What a router returns."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.route import masked
from puremoe.pure.checks import Checker


class Routing(NamedTuple):
    """Which experts each token goes to. ``T`` stands for any leading axes.

    Only the first two fields are needed. ``moe`` and ``route`` fill in the others.

    Attributes:
        experts: ``[T, K]``, each token's choices, best first.
        weights: ``[T, K]``, their shares of the output. Dropping a choice does not change them.
        kept: ``[T, K]``, False where an entry is masked, not chosen or dropped.
        logits: ``[T, E]``, after any noise.
        probs: ``[T, E]``, the distribution over experts. By default, softmax of the logits.
        mask: ``[T]``, True for real tokens.
        clean_logits: ``[T, E]``, before any noise.
        chosen: ``[T, K]``, the choices, before any was dropped. By default those that are kept.

    >>> TopK(1)(torch.eye(3)[[2, 0, 2, 2]])
    <Routing: [4] tokens, 1 of 3 experts each, load [1, 0, 3]>
    """

    experts: Tensor
    weights: Tensor
    kept: Tensor = None  # type: ignore[assignment]
    logits: Tensor = None  # type: ignore[assignment]
    probs: Tensor = None  # type: ignore[assignment]
    mask: Tensor = None  # type: ignore[assignment]
    clean_logits: Tensor = None  # type: ignore[assignment]
    chosen: Tensor = None  # type: ignore[assignment]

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


class RouterTraits(NamedTuple):
    """What a router promises, as its attribute ``traits``. The defaults are safe for any router.

    Attributes:
        per_token: A token's routing depends on no other token, nor on its place in the batch. On a
            mesh, the router then gets only its own rank's logits instead of all ranks'.
        symmetric: It treats all experts alike, whatever their numbers, as ``move_experts`` needs.
        rows: ``(tokens, num_experts)`` gives the most choices that it keeps, which bounds the
            layer's memory on one device. Any beyond are dropped.
        slots: It makes no choices. Each expert instead works on so many weighted means of a
            sequence's tokens, as with ``Soft``.
        check: ``(num_experts)`` raises if it cannot work with so many. ``MoEConfig`` calls it.
        fused: It is the routing primitive, and its class has ``operands``, as ``TopK`` does. The
            layer then puts a linear gate and the plan in the same call.
    """

    per_token: bool = False
    symmetric: bool = False
    rows: Callable[[int, int], int] | None = None
    slots: int = 0
    check: Callable[[int], None] | None = None
    fused: bool = False


_NOTHING = RouterTraits()


class Declared:
    """A router whose traits are not inherited: a subclass may break any of them."""

    def __init_subclass__(cls) -> None:
        if "traits" not in vars(cls):
            cls.traits = _NOTHING  # type: ignore[attr-defined]


def traits_of(router: Any) -> RouterTraits:
    return getattr(router, "traits", _NOTHING)


def is_fused(router: Any) -> bool:
    """A wrapper or a subclass that borrows a router's traits must still be called."""
    return traits_of(router).fused and "operands" in type(router).__dict__


def assignments(caller: str, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """The experts, their weights and which are kept, once they agree with each other."""
    check = Checker(caller)
    if not isinstance(routing, Routing):
        raise TypeError(f"{caller}: routing is a {type(routing).__name__}, but must be a Routing")
    experts, weights, kept = routing[:3]
    check.integer("routing.experts", experts)
    if experts.ndim == 0:
        raise check.fail("routing.experts is a scalar, but must be [T, K]")
    kept = torch.ones_like(experts, dtype=torch.bool) if kept is None else kept
    check.floating("routing.weights", weights, experts.shape)
    check.boolean("routing.kept", kept, experts.shape)
    for name, field in ("weights", weights), ("kept", kept):
        check.same_device(f"routing.{name}", field, "routing.experts", experts)
    return cast(experts, torch.int64), weights, kept


def checked(caller: str, routing: Routing, logits: Tensor | None = None) -> Routing:
    """``routing`` with every field filled in. ``logits`` stand in if it has none."""
    check = Checker(caller)
    if isinstance(routing, Routing):
        logits = logits if routing.logits is None else routing.logits
        if logits is None:
            raise check.fail("routing.logits is None, but is needed here; give the Routing some")
        check.floating("routing.logits", logits)
        check.integer("routing.experts", routing.experts, (*logits.shape[:-1], "K"))
        check.same_device("routing.experts", routing.experts, "routing.logits", logits)
    experts, weights, kept = assignments(caller, routing)
    assert logits is not None
    probs, mask, clean_logits, chosen = routing[4:]
    if mask is None:
        mask = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    logits = cast(logits, wide(logits.dtype))
    probs = masked(logits, mask).softmax(-1) if probs is None else cast(probs, logits.dtype)
    clean_logits = logits if clean_logits is None else cast(clean_logits, logits.dtype)
    chosen = kept if chosen is None else chosen
    check.boolean("routing.chosen", chosen, experts.shape)
    check.boolean("routing.mask", mask, experts.shape[:-1])
    if probs.shape != logits.shape:
        check.tensor("routing.probs", probs, logits.shape)
    if not probs.device == mask.device == chosen.device == (device := logits.device):
        raise check.fail(f"routing.probs, mask and chosen must be on {device}, as its logits are")
    return Routing(experts, weights, kept, logits, probs, mask, clean_logits, chosen)


def _summary(routing: Routing) -> str:
    *tokens, k = routing.experts.shape
    count = routing.logits.shape[-1]
    facts = [f"{tokens} tokens", f"{k} of {count} experts each"]
    with suppress(RuntimeError):  # Under vmap and on the meta device there are only shapes.
        real = routing.mask[..., None]
        kept = Counter(routing.experts.where(routing.kept & real, -1).flatten().tolist())
        load = [kept[expert] for expert in range(count)]
        facts.append(f"load {load}" if count <= 16 else f"load {min(load)} to {max(load)}")
        lost = {"choices dropped": routing.chosen & ~routing.kept & real, "tokens masked": ~real}
        facts += [f"{what}: {int(which.sum())}" for what, which in lost.items() if which.any()]
    return f"<Routing: {', '.join(facts)}>"


def each_field(f: Callable[[Tensor], Tensor], routing: Routing) -> Routing:
    return Routing(*[f(field) for field in routing])
