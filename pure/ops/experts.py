"""Dispatch, the experts' two products and combine, as one primitive with one fused backward.

Forward mode and higher orders go through the unfused forms, which are built from the closed set.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.activations import activate, activate_with_pullback
from puremoe.pure.ops.fused import LastUse, spread, vjp_through
from puremoe.pure.ops.matmul import fold_batch, matmul_p, outer_p
from puremoe.pure.ops.permute import combine_p, gather_p, row_dot_p
from puremoe.pure.primitive import Operation, primitive

_OPERANDS = (
    "Tensor x, Tensor weights, Tensor up, Tensor? bias, Tensor down, "
    "Tensor targets, Tensor sources, Tensor offsets"
)


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row through its expert's matrix and bias. Spare rows give zero."""
    out = matmul_p(rows, weight, offsets)
    return out if bias is None else out + matmul_p(_ones(rows), bias[..., None], offsets)


def _ones(rows: Tensor) -> Tensor:
    return torch.ones((*rows.shape[:-1], 1), dtype=rows.dtype, device=rows.device)


def _unfused(*args: Any) -> tuple[Tensor, Tensor]:
    x, weights, up, bias, down, targets, sources, offsets, activation, _ = args
    pre = affine(gather_p(x, None, targets, sources), up, bias, offsets)
    out = matmul_p(activate(pre, activation), down, offsets)
    return combine_p(out, weights, targets, sources), pre


def _unfused_backward(dy: Tensor, *args: Any) -> list[Tensor]:
    x, weights, up, bias, down, targets, sources, offsets, _, activation, keep, needs = args
    plan = targets, sources
    rows = gather_p(x, None, *plan)
    pre = affine(rows, up, bias, offsets)  # The saved one is a constant; this one has derivatives.
    hidden, pull_back = activate_with_pullback(pre, activation)
    d_out = gather_p(dy, weights, *plan)
    d_pre = pull_back(matmul_p(d_out, down.mT, offsets))
    grads: tuple[Callable[[], Tensor], ...] = (
        lambda: combine_p(matmul_p(d_pre, up.mT, offsets), None, *plan),
        lambda: row_dot_p(dy, matmul_p(hidden, down, offsets), *plan),
        lambda: outer_p(d_pre, rows, offsets, keep),
        lambda: outer_p(d_pre, _ones(rows), offsets, keep).squeeze(-1),
        lambda: outer_p(d_out, hidden, offsets, keep),
    )
    return [grad() for grad, need in zip(grads, needs, strict=True) if need]


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    x, _, up, _, down, _, sources, _, _, save = args
    y = x.new_empty((*x.shape[:-1], down.shape[-2]))
    return y, x.new_empty((*sources.shape, up.shape[-2] if save else 0))


def _fake_backward(dy: Tensor, *args: Any) -> list[Tensor]:
    x, weights, up, bias, down, *_, keep, needs = args
    return [
        like.new_empty(like.shape if i < 2 else (*x.shape[:keep], *like.shape[up.ndim - 3 :]))
        for i, like in enumerate((x, weights, up, bias, down))
        if needs[i]
    ]


def _batch(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    folded, at = fold_batch(size, in_dims, args, weights=(2, 3, 4))
    return experts_p(*folded), at


def _batch_backward(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
    (*folded, keep, needs), at = fold_batch(size, in_dims, args, weights=(3, 4, 5))
    return tuple(backward_p(*folded, keep + 1, needs)), at


def _forward(needs: Sequence[bool], *args: Any) -> tuple[Any, Sequence[Any]]:
    *operands, activation, save = args
    y, pre = experts_p(*operands, activation, True)
    return (y, pre), (LastUse(pre, save), *operands, pre.detach(), activation)


def _vjp(needs: Sequence[bool], cotangents: Sequence[Tensor], *residuals: Any) -> list[Any]:
    last_use, *saved = residuals
    own = saved[2].ndim - 3
    with last_use.offer(saved[-2], cotangents):
        return spread(backward_p(cotangents[0], *saved, own, needs[:5]), needs[:5])


# Returns the output, and for the backward pass the pre-activations.
experts_p: Operation = primitive(
    f"experts({_OPERANDS}, str activation, bool save) -> (Tensor, Tensor)",
    kernel=lambda x, *args: backend.load("experts", x.device).forward(x, *args),
    fake=_fake,
    batch=_batch,
    forward=_forward,
    vjp=_vjp,
    unfused=_unfused,
)

backward_p: Operation = primitive(
    f"experts_backward(Tensor dy, {_OPERANDS}, Tensor pre, str activation, int keep, bool[] needs)"
    " -> Tensor[]",
    kernel=lambda dy, *args: backend.load("experts", dy.device).backward(dy, *args),
    fake=_fake_backward,
    batch=_batch_backward,
    vjp=vjp_through(_unfused_backward, 6),
    unfused=_unfused_backward,
)
