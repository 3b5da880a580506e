"""Dispatch, the experts' two products and combine, as one primitive with one fused backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from puremoe.kernels.activations import activate, activate_with_pullback
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.pure.ops.fused import LATER, LastUse, Results, fused
from puremoe.pure.ops.matmul import matmul_p, outer_p, squares_p
from puremoe.pure.ops.packed import product
from puremoe.pure.ops.permute import combine_p, gather_p, row_dot_p
from puremoe.pure.weights import Weight

WEIGHTS = {"up": 3, "up_bias": 2, "down": 3, "down_bias": 2}


def affine(rows: Tensor, weight: Weight, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row through its expert's matrix and bias. Spare rows give zero."""
    out = product(rows, weight, offsets)
    return out if bias is None else out + matmul_p(_ones(rows), bias[..., None], offsets)


def _ones(rows: Tensor) -> Tensor:
    return torch.ones((*rows.shape[:-1], 1), dtype=rows.dtype, device=rows.device)


def _unfused(a: Experts) -> Results:
    pre = affine(gather_p(a.x, None, a.targets, a.sources), a.up, a.up_bias, a.offsets)
    out = affine(activate(pre, a.activation), a.down, a.down_bias, a.offsets)
    return combine_p(out, a.weights, a.targets, a.sources), pre


def unfused_backward(b: Backward) -> list[Tensor]:
    a, plan, offsets = b.of, (b.of.targets, b.of.sources), b.of.offsets
    rows = gather_p(a.x, None, *plan)
    pre = affine(rows, a.up, a.up_bias, offsets)  # The saved one has no derivatives.
    hidden, pull_back = activate_with_pullback(pre, a.activation)
    d_out = gather_p(b.d_y, a.weights, *plan)
    d_pre = pull_back(matmul_p(d_out, a.down.mT, offsets))

    def of_matrix(need: int, *factors: Tensor) -> Tensor:
        return squares_p(*factors) if need == SQUARES else outer_p(*factors, b.keep)

    grads: tuple[Callable[[], Tensor], ...] = (
        lambda: combine_p(matmul_p(d_pre, a.up.mT, offsets), None, *plan),
        lambda: row_dot_p(b.d_y, affine(hidden, a.down, a.down_bias, offsets), *plan),
        lambda: of_matrix(b.needs[2], d_pre, rows, offsets),
        lambda: outer_p(d_pre, _ones(rows), offsets, b.keep).squeeze(-1),
        lambda: of_matrix(b.needs[4], d_out, hidden, offsets),
        lambda: outer_p(d_out, _ones(rows), offsets, b.keep).squeeze(-1),
    )
    return [grad() for grad, need in zip(grads, b.needs, strict=True) if need]


def mean_rows(sources: Tensor, up: Tensor) -> dict[str, float]:
    return dict.fromkeys(("up", "down"), sources.shape[-1] / up.shape[-3])


def fake(a: Experts) -> Results:
    y = a.x.new_empty((*a.x.shape[:-1], a.down.shape[-2]))
    return y, y.new_empty((*a.sources.shape, a.up.shape[-2] if a.save else 0))


def _save(run: Callable[[Experts], Results], a: Experts) -> tuple[Results, Backward, LastUse]:
    y, pre = run(a._replace(save=True))
    return (y, pre), Backward(a, LATER, pre.detach(), a.up.ndim - 3, ()), LastUse(pre, a.save)


# Returns the output, and for the backward pass the pre-activations.
experts_p: Callable[[Experts], Results] = fused(
    "experts",
    Experts,
    Backward,
    results=2,
    gradients=("x", "weights", "up", "up_bias", "down", "down_bias"),
    weights=WEIGHTS,
    rows=lambda b: mean_rows(b.of.sources, b.of.up),
    fake=fake,
    unfused=_unfused,
    save=_save,
    unfused_backward=unfused_backward,
)
