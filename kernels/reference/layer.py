"""The plain layer from end to end: a linear gate, softmax top-k, and experts that drop nothing.

It calls the layer's parts in sequence, each on the backend that suits its device.
"""

from collections.abc import Sequence

from torch import Tensor

from puremoe.kernels import backend, dense
from puremoe.kernels.precision import cast, wide


def forward(
    up: Tensor,
    down: Tensor,
    gate: Tensor,
    x: Tensor,
    k: int,
    normalize: bool,
    activation: str,
    save: bool,
) -> tuple[Tensor, ...]:
    """``y, logits, probs, weights, experts, kept``, the plan, and the pre-activations."""
    routing, experts = backend.load("routing", x.device), backend.load("experts", x.device)
    logits = dense.linear(x, gate, wide(up.dtype))
    probs, weights, chosen, kept, *plan = routing.route(logits, k, normalize)
    y, pre = experts.forward(cast(x, up.dtype), weights, up, None, down, *plan, activation, save)
    return y, logits, probs, weights, chosen, kept, *plan, pre


def backward(
    up: Tensor,
    down: Tensor,
    gate: Tensor,
    x: Tensor,
    dy: Tensor,
    d_logits: Tensor | None,
    d_probs: Tensor | None,
    d_weights: Tensor | None,
    probs: Tensor,
    weights: Tensor,
    chosen: Tensor,
    targets: Tensor,
    sources: Tensor,
    offsets: Tensor,
    pre: Tensor,
    normalize: bool,
    activation: str,
    keep: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients that are needed, out of those of ``up, down, gate, x``."""
    routing, experts = backend.load("routing", x.device), backend.load("experts", x.device)
    operands = cast(x, up.dtype), weights, up, None, down, targets, sources, offsets, pre
    routed = needs[2] or needs[3]
    wanted = needs[3], routed, needs[0], False, needs[1]
    found = experts.backward(dy, *operands, activation, keep, wanted)
    if not routed:
        return found
    dx = cast(found.pop(0), x.dtype) if needs[3] else None
    through_experts, *grads = found
    d_weights = through_experts if d_weights is None else through_experts + d_weights
    dtype = dense.common_dtype(x, gate)
    g = routing.logits_gradient(
        d_logits, d_probs, d_weights, probs, weights, chosen, normalize, dtype
    )
    if needs[2]:
        grads.append(dense.weight_gradient(dense.matmul, g, x, keep, gate.dtype))
    if dx is None:
        return grads
    if gate.ndim == 2 and x.dtype == gate.dtype:
        dx.flatten(0, -2).addmm_(g.flatten(0, -2), gate)
    else:
        dx += dense.input_gradient(dense.matmul, g, gate, x.dtype)
    return [*grads, dx]
