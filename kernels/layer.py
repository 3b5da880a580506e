"""The kernels of ``route`` and ``experts`` in a row, each on the backend that suits its device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference import experts, route


class Layer(NamedTuple):
    """A ``Route`` that has a gate and plans, and what else ``Experts`` has."""

    route: route.Route
    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    activation: str
    save: bool = False


class Backward(NamedTuple):
    of: Layer
    d_y: Tensor | None
    d_logits: Tensor | None
    d_probs: Tensor | None
    d_weights: Tensor | None
    logits: Tensor | None
    probs: Tensor
    weights: Tensor
    experts: Tensor
    targets: Tensor
    sources: Tensor
    offsets: Tensor
    pre: Tensor
    keep: int
    needs: Sequence[int]  # The gradients of x, the gate and the experts' four parameters.


def forward(a: Layer) -> Sequence[Tensor]:
    first, second = backend.load_both("route", "experts", a.up.device)
    return in_a_row(a, first.forward, second.forward)


def backward(b: Backward) -> list[Tensor]:
    first, second = backend.load_both("route", "experts", b.pre.device)
    return back_in_a_row(b, first.backward, second.backward)


def in_a_row(
    a: Layer,
    choose: Callable[[route.Route], Sequence[Tensor]],
    compute: Callable[[experts.Experts], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """The output, the fields of a ``Routed``, and the pre-activations."""
    routed = choose(a.route)
    y, pre = compute(_experts(a, routed[2], *routed[-3:]))
    return y, *routed, pre


def back_in_a_row(
    b: Backward,
    choose: Callable[[route.Backward, Tensor | None], list[Tensor]],
    compute: Callable[[experts.Backward], list[Tensor]],
) -> list[Tensor]:
    """``choose`` adds its share of the tokens' gradient to the experts', which saves a pass."""
    a, x, is_routed = b.of, b.of.route.x, any(b.needs[:2])
    operands = _experts(a, b.weights, b.targets, b.sources, b.offsets)
    dy = a.up.new_zeros((*x.shape[:-1], a.down.shape[-2])) if b.d_y is None else b.d_y
    needs = b.needs[0], is_routed, *b.needs[2:]
    grads = compute(experts.Backward(operands, dy, b.pre, b.keep, needs))
    if not is_routed:
        return grads
    dx = cast(grads.pop(0), x.dtype) if b.needs[0] else None
    d_weights = cast(grads.pop(0), b.weights.dtype)
    d_weights = d_weights if b.d_weights is None else d_weights + b.d_weights
    saved = b.logits, b.probs, b.weights, b.experts, b.keep, b.needs[:2]
    return [*choose(route.Backward(a.route, b.d_logits, b.d_probs, d_weights, *saved), dx), *grads]


def _experts(a: Layer, weights: Tensor, *plan: Tensor) -> experts.Experts:
    tokens = cast(a.route.x, a.up.dtype), cast(weights, wide(a.up.dtype))
    return experts.Experts._make((*tokens, *a[1:5], *plan, a.activation, a.save))
