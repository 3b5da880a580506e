"""A small plain layer as one program each way; the twin of ``reference.layer``.

Such a layer waits for the host, and here the host makes two calls in place of seven. Any other goes
through the reference's sequence, whose parts each run on the GPU's kernels.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels import spent
from puremoe.kernels.gpu import gate, passes, routing
from puremoe.kernels.reference import layer as in_parts
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import program


def forward(*args: Any) -> tuple[Tensor, ...]:
    *tensors, k, normalize, activation, save = args
    results = _forward(*tensors, k=k, normalize=normalize, activation=activation, save=save)
    return in_parts.forward(*args) if results is None else (*results,)


def backward(*args: Any) -> list[Tensor]:
    *tensors, normalize, activation, _, needs = args
    tensors[4] = tensors[4].contiguous()  # The cotangent of a sum is one value, broadcast.
    grads = _backward(
        *tensors,
        normalize=normalize,
        activation=activation,
        needs=(*needs,),
        is_spent=spent.claim(tensors[-1]),
    )
    return in_parts.backward(*tensors, *args[-4:]) if grads is None else grads


@program
def _forward(
    p: Program,
    up: Buffer,
    down: Buffer,
    router: Buffer,
    x: Buffer,
    k: int,
    normalize: bool,
    **options: Any,
) -> list[Buffer] | None:
    if not _is_small(up, router, x):
        return None
    logits = gate.emit_logits(p, x, router)
    routed = routing.emit_route(p, logits, k, normalize)
    _, weights, _, _, *plan = routed
    y, pre = passes.forward(p, up, None, down, x, weights, *plan, **options)
    return [y, logits, *routed, pre]


@program
def _backward(
    p: Program,
    up: Buffer,
    down: Buffer,
    router: Buffer,
    x: Buffer,
    *rest: Any,
    normalize: bool,
    needs: Sequence[bool],
    **options: Any,
) -> list[Buffer] | None:
    dy, d_logits, d_probs, d_weights, probs, weights, chosen, *plan, pre = rest
    if not _is_small(up, router, x) or d_weights or not all(b.is_contiguous for b in rest if b):
        return None
    routed = needs[2] or needs[3]
    wanted = needs[3], routed, needs[0], False, needs[1]
    grads = passes.backward(p, up, down, None, dy, x, weights, pre, *plan, needs=wanted, **options)
    if not routed:
        return grads
    dx = grads.pop(0) if needs[3] else None
    given = d_logits, d_probs, grads.pop(0), probs, weights, chosen
    g = routing.emit_logits_gradient(p, *given, normalize=normalize, dtype=x.dtype)
    if needs[2]:
        grads.append(gate.emit_gradient(p, g, x))
    if dx:
        gate.emit_add_input_gradient(p, g, router, dx)
        grads.append(dx)
    return grads


def _is_small(up: Buffer, router: Buffer, x: Buffer) -> bool:
    return up.dtype == x.dtype and gate.fits(x, router) and routing.fits(router.shape[0])
