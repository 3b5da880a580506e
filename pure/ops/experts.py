"""Dispatch, the experts' two products and combine, as one primitive with one fused backward."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels.gram import SQUARES
from puremoe.kernels.precision import cast, double
from puremoe.kernels.reference import composed
from puremoe.kernels.reference.composed import AllRows, Matrix
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.tangents import Curvature
from puremoe.pure.ops.bilinear import PRIMITIVES
from puremoe.pure.ops.fused import LATER, LastUse, Results, SecondOrder, fused, spread
from puremoe.pure.ops.tangents import curvature_p, direction, tangent_primitive

WEIGHTS = {"up": 3, "up_bias": 2, "down": 3, "down_bias": 2}
Tangents = Sequence[Tensor | None]


def _matrices(a: Experts) -> tuple[Matrix, Matrix]:
    rows = AllRows(PRIMITIVES, a)
    return Matrix(rows, a.up), Matrix(rows, a.down)


def _unfused_backward(b: Backward) -> list[Tensor]:
    up, down = _matrices(b.of)
    grads = composed.backward(up, down, b._replace(pre=composed.pre_activations(up)))
    needs = [need for need in b.needs if need]
    return [
        double(grad).square().sum((-2, -1)) if need == SQUARES else grad
        for grad, need in zip(grads, needs, strict=True)
    ]


def mean_rows(sources: Tensor, up: Tensor) -> dict[str, float]:
    return dict.fromkeys(("up", "down"), sources.shape[-1] / up.shape[-3])


def fake(a: Experts) -> Results:
    y = a.x.new_empty((*a.x.shape[:-1], a.down.shape[-2]))
    return y, y.new_empty((*a.sources.shape, a.up.shape[-2] if a.save else 0))


def _save(run: Callable[[Experts], Results], a: Experts) -> tuple[Results, Backward, LastUse]:
    y, pre = run(a._replace(save=True))
    return (y, pre), Backward(a, LATER, pre.detach(), a.up.ndim - 3, ()), LastUse(pre, a.save)


def _jvp(a: Experts, tangents: Tangents, pre: Tensor) -> Tensor:
    return _tangent_p(direction(a, tangents, pre))


def _backward_jvp(b: Backward, tangents: Tangents, t_d_y: Tensor | None) -> list[Tensor]:
    along, needs = direction(b.of, tangents, b.pre), [min(need, 1) for need in b.needs]
    found = curvature_p(Curvature(along, b.d_y, t_d_y, b.keep, needs))
    return [
        t if grad is None else 2 * (double(grad) * double(t)).sum((-2, -1))
        for t, grad in zip(found, _squared(b), strict=True)
    ]


def _backward_vjp(b: Backward, cotangents: Tangents, needs: Sequence[bool]) -> list[Any]:
    """The backward pass is the gradient of ``<d_y, y>``, whose Hessian is symmetric.

    So its vjp is made of the two tangents, with the cotangents as their direction.
    """
    given = [
        g
        if grad is None or g is None
        else cast(2 * g, grad.dtype).to(grad.device)[..., None, None] * grad
        for g, grad in zip(cotangents, _squared(b), strict=True)
    ]
    a = _with_kept_axes(b.of, b.keep)
    along = direction(a, spread(given, [i for i in range(6) if b.needs[i]], 6), b.pre)
    wanted, grads = [i for i in range(6) if needs[i]], []
    if wanted:
        grads = curvature_p(Curvature(along, b.d_y, None, b.keep, [*map(int, needs[:6])]))
    if shared := [*range(b.of.up.ndim - 3, b.keep)]:
        grads = [g.sum(shared) if i > 1 else g for i, g in zip(wanted, grads, strict=True)]
    return [*spread(grads, wanted, 6), _tangent_p(along) if needs[6] else None]


def _squared(b: Backward) -> list[Tensor | None]:
    """For each result that is a sum of squares, the gradient itself."""
    needs = [int(need == SQUARES) for need in b.needs]
    grads = iter(experts_backward_p(b._replace(needs=needs)) if any(needs) else ())
    return [next(grads) if need == SQUARES else None for need in b.needs if need]


def _with_kept_axes(a: Experts, keep: int) -> Experts:
    """Its weights in the shapes of their gradients. Nothing is copied."""
    own = a.up.ndim - 3
    if keep == own:
        return a

    def widened(x: Tensor) -> Any:
        spaced = x.reshape(*x.shape[:own], *[1] * (keep - own), *x.shape[own:])
        return spaced.expand(*a.x.shape[:keep], *x.shape[own:])

    return a._replace(**{k: widened(x) for k in WEIGHTS if (x := getattr(a, k)) is not None})


# Returns the output, and for the backward pass the pre-activations.
experts_p: Callable[[Experts], Results]
experts_backward_p: Callable[[Backward], list[Tensor]]
experts_p, experts_backward_p = fused(
    "experts",
    Experts,
    Backward,
    results=2,
    gradients=("x", "weights", "up", "up_bias", "down", "down_bias"),
    weights=WEIGHTS,
    rows=lambda b: mean_rows(b.of.sources, b.of.up),
    fake=fake,
    unfused=lambda a: composed.forward(*_matrices(a)),
    save=_save,
    unfused_backward=_unfused_backward,
    second_order=SecondOrder(_jvp, _backward_jvp, _backward_vjp),
)
_tangent_p = tangent_primitive(experts_backward_p)
