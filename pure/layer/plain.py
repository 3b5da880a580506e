"""The plain layer as one primitive: a linear gate, softmax top-k, and nothing masked or dropped.

It equals the layer's parts in sequence, and costs the host half as much.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend, dense
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.routing import logits_gradient, weigh
from puremoe.pure.ops import experts
from puremoe.pure.ops.fused import LastUse, spread, vjp_through
from puremoe.pure.ops.linear import matmul, wide_linear
from puremoe.pure.ops.matmul import fold_batch
from puremoe.pure.ops.permute import sort_p
from puremoe.pure.primitive import Operation, primitive
from puremoe.pure.routers.scoring import best

_OPERANDS = "Tensor up, Tensor down, Tensor gate, Tensor x"


def _unfused(up: Tensor, down: Tensor, gate: Tensor, x: Tensor, *options: Any) -> tuple[Any, ...]:
    k, normalize, activation, save = options
    logits = wide_linear(x, gate)
    chosen = best("moe", logits, k)
    probs, weights = weigh(logits, chosen, normalize)
    kept = torch.ones_like(chosen, dtype=torch.bool)
    plan = sort_p(chosen, kept, gate.shape[-2], x.shape[-2] * k)
    y, pre = experts.experts_p(cast(x, up.dtype), weights, up, None, down, *plan, activation, save)
    return y, logits, probs, weights, chosen, kept, *plan, pre


def _unfused_backward(up: Tensor, down: Tensor, gate: Tensor, x: Tensor, *rest: Any) -> list[Any]:
    dy, d_logits, d_probs, d_weights, _, _, chosen, *saved, normalize, activation, keep, needs = (
        rest
    )
    probs, weights = weigh(wide_linear(x, gate), chosen, normalize)
    operands = cast(x, up.dtype), weights, up, None, down
    wanted = True, True, needs[0], False, needs[1]
    found = experts.backward_p(dy, *operands, *saved, activation, keep, wanted)
    dx, through_experts, *grads = found
    d_weights = through_experts if d_weights is None else through_experts + d_weights
    dtype = dense.common_dtype(x, gate)
    g = logits_gradient(d_logits, d_probs, d_weights, probs, weights, chosen, normalize, dtype)
    if needs[2]:
        grads.append(dense.weight_gradient(matmul, g, x, keep, gate.dtype))
    if needs[3]:
        grads.append(cast(dx, x.dtype) + dense.input_gradient(matmul, g, gate, x.dtype))
    return grads


def _fake(up: Tensor, down: Tensor, gate: Tensor, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    k, _, _, save = options
    *batch, tokens, _ = x.shape
    count, real, index = gate.shape[-2], wide(up.dtype), torch.int32
    results = (
        ((tokens, down.shape[-2]), up.dtype),
        *[((tokens, count), real)] * 2,
        *[((tokens, k), dtype) for dtype in (real, torch.int64, torch.bool, index)],
        ((tokens * k,), index),
        ((count + 1,), index),
        ((tokens * k, up.shape[-2] if save else 0), up.dtype),
    )
    return tuple(x.new_empty((*batch, *shape), dtype=dtype) for shape, dtype in results)


def _fake_backward(up: Tensor, down: Tensor, gate: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    *_, keep, needs = rest
    grads = [p.new_empty((*x.shape[:keep], *p.shape[up.ndim - 3 :])) for p in (up, down, gate)]
    return [g for g, need in zip([*grads, x.new_empty(x.shape)], needs, strict=True) if need]


def _batch(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    folded, at = fold_batch(size, in_dims, args, weights=(0, 1, 2))
    return plain_p(*folded), at


def _batch_backward(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    (*folded, keep, needs), at = fold_batch(size, in_dims, args, weights=(0, 1, 2))
    return _backward_p(*folded, keep + 1, needs), at


def _forward(needs: Sequence[bool], *args: Any) -> tuple[Any, Sequence[Any]]:
    *operands, k, normalize, activation, save = args
    out = _, _, probs, weights, chosen, _, *saved = plain_p(
        *operands, k, normalize, activation, True
    )
    return out, (
        LastUse(saved[-1], save),
        *operands,
        probs,
        weights,
        chosen,
        *saved,
        normalize,
        activation,
    )


def _vjp(needs: Sequence[bool], cotangents: Sequence[Any], *residuals: Any) -> list[Any]:
    last_use, *saved = residuals
    up, down, _, x = operands = saved[:4]
    dy = cotangents[0]
    if dy is None:  # Only the routing was used.
        dy = up.new_zeros((*x.shape[:-1], down.shape[-2]))
    with last_use.offer(saved[-3], cotangents):
        grads = _backward_p(*operands, dy, *cotangents[1:4], *saved[4:], up.ndim - 3, needs[:4])
    return spread(grads, needs[:4])


plain_p: Operation = primitive(
    f"plain_layer({_OPERANDS}, int k, bool normalize, str activation, bool save)"
    f" -> ({', '.join(['Tensor'] * 10)})",
    kernel=lambda up, *args: backend.load("layer", up.device).forward(up, *args),
    fake=_fake,
    batch=_batch,
    forward=_forward,
    vjp=_vjp,
    unfused=_unfused,
)

_backward_p: Operation = primitive(
    f"plain_layer_backward({_OPERANDS}, Tensor dy, Tensor? d_logits, Tensor? d_probs, "
    "Tensor? d_weights, Tensor probs, Tensor weights, Tensor experts, Tensor targets, "
    "Tensor sources, Tensor offsets, Tensor pre, bool normalize, str activation, int keep, "
    "bool[] needs) -> Tensor[]",
    kernel=lambda up, *args: backend.load("layer", up.device).backward(up, *args),
    fake=_fake_backward,
    batch=_batch_backward,
    vjp=vjp_through(_unfused_backward, 8),
    unfused=_unfused_backward,
)
