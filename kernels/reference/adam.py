"""The optimizer's arithmetic in plain torch. It is also the form that gets differentiated."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import precision
from puremoe.kernels.multi_tensor import Columns, Table, dtypes


class Scalars(NamedTuple):
    """What all leaves share. Under ``vmap`` each starts with the batch axis."""

    hyper: Tensor  # float64: b1, b2, eps, 1 / loss scale, max norm; then pairs of rate and decay.
    steps: Tensor  # int64: those taken before this one.
    squares: Tensor | None  # float64: the gradients' squared norm, still scaled.


class Rule(NamedTuple):
    """What a step knows before it runs."""

    settings: list[int]  # Each leaf's pair of rate and decay; empty if there is only one pair.
    decoupled: bool
    bias_correction: bool
    skip_nonfinite: bool


def update(table: Table, scalars: Scalars, rule: Rule) -> None:
    rule = rule._replace(settings=table.rows["setting"].tolist())
    outputs = zip(*filter(None, table.outputs), strict=True)
    for leaf, results in zip(outputs, updated(table.inputs, scalars, rule), strict=True):
        for x, result in zip(leaf, results, strict=True):
            x.copy_(result)


def sum_squares(table: Table) -> Tensor:
    return summed_squares(table.inputs[0], len(table.batch))


def summed_squares(grads: Sequence[Tensor], batch_axes: int) -> Tensor:
    def one(g: Tensor) -> Tensor:
        # An overflowed gradient counts as a constant, so that skipping its step leaves no NaN.
        g = precision.double(torch.where(g.isfinite(), g, g.detach()))
        return g.square().unsqueeze(-1).flatten(batch_axes).sum(-1)

    return reduce(torch.add, map(one, grads))


def updated(inputs: Columns, scalars: Scalars, rule: Rule) -> Iterator[list[Tensor]]:
    """Each leaf's new parameter and state. Without ``nu`` this is SGD, and b1 its momentum."""
    grads, params, mu, nu, residual = inputs
    device, wide = params[0].device, precision.wide(*dtypes(inputs)[1:])
    common, pairs = _coefficients(scalars, rule, device, wide)

    for i, (g, p) in enumerate(zip(grads, params, strict=True)):
        at = 2 * rule.settings[i] if rule.settings else 0
        values = [*common, *pairs[at : at + 2]]
        if scalars.steps.ndim:
            values = [x.reshape(len(x), *[1] * (p.ndim - 1)) for x in values]
        b1, a1, c1, b2, a2, root_c2, eps, grad_scale, skip, lr, decay = values
        w = p.to(wide)
        if residual:  # One that does not round back to p is from before someone else wrote p.
            exact = w + residual[i].to(device, wide)
            w = exact.where(exact.to(p.dtype) == p, w)
        g = (torch.where(skip, 0, g) if rule.skip_nonfinite else g).to(wide) * grad_scale
        if not rule.decoupled:
            g = g + decay * _finite_part(w)
        direction, new = g, []
        if nu:
            m = b1 * mu[i].to(device, wide) + a1 * g
            v = b2 * nu[i].to(device, wide) + a2 * g * g
            direction, new = m / c1 / (root(v) / root_c2 + eps), [m, v]
            if nu[i].dtype == torch.float16:  # Rounded up where it is coarse; adam.cuh says why.
                new = [m, torch.where(v < 2**-14, v + 2**-25 * (1 + 2**-22), v)]
        elif mu:
            direction = b1 * mu[i].to(device, wide) + g
            new = [direction]
        w = w - lr * (direction + decay * _finite_part(w) if rule.decoupled else direction)
        rounded = w.to(p.dtype)
        new = [rounded, *new, _finite_part(w - rounded.to(wide))] if residual else [rounded, *new]
        old = [column[i] for column in inputs[1:] if column]
        new = [y.to(x.device, x.dtype) for x, y in zip(old, new, strict=True)]
        if rule.skip_nonfinite:
            new = [torch.where(skip.to(x.device), x, y) for x, y in zip(old, new, strict=True)]
        yield new


def _finite_part(x: Tensor) -> Tensor:
    """Decay leaves an infinite parameter alone, such as an entry of a mask. It would become NaN."""
    return x.where(x.isfinite(), 0)


def _coefficients(
    scalars: Scalars, rule: Rule, device: torch.device, wide: torch.dtype
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Those of every leaf, then the pairs. Worked out in float64, since the betas are near 1."""
    place = precision.double_device(device)
    hyper = scalars.hyper.to(place)
    betas, grad_scale = hyper[..., :2], hyper[..., 3]
    t = scalars.steps.to(place).double()[..., None] + 1
    skip = torch.zeros_like(scalars.steps, dtype=torch.bool, device=place)
    if scalars.squares is not None:
        norm = root(scalars.squares.to(place))
        if rule.skip_nonfinite:
            skip = ~norm.isfinite()
            norm = torch.where(skip, 0, norm)
        grad_scale = grad_scale * clip_factor(norm * grad_scale, hyper[..., 4])
    b1, b2, eps, _, _, *pairs = hyper.to(wide).to(device).unbind(-1)
    a1, a2 = (1 - betas).to(wide).unbind(-1)
    c1, c2 = (1 - betas**t if rule.bias_correction else torch.ones_like(betas)).to(wide).unbind(-1)
    common = b1, a1, c1, b2, a2, c2.sqrt(), eps, grad_scale.to(wide), skip
    return [x.to(device) for x in common], pairs


def clip_factor(norm: Tensor, max_norm: Tensor | float) -> Tensor:
    is_over = norm > max_norm
    # Selected before dividing, or a zero norm or an infinite limit would make derivatives NaN.
    return torch.where(is_over, max_norm, torch.ones_like(norm)) / torch.where(is_over, norm, 1)


def root(x: Tensor) -> Tensor:
    """The square root, with derivative zero where it has no finite one: at 0, infinity and NaN."""
    is_regular = (x > 0) & x.isfinite()
    return torch.where(is_regular, torch.where(is_regular, x, 1).sqrt(), x.detach())
