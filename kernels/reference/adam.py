"""The optimizer's arithmetic in plain torch. It is also the form that gets differentiated."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import precision
from puremoe.kernels.multi_tensor import Columns, Table, dtypes

# From a leaf's number, gradient and parameter to its direction and the tensors of its new state.
Direction = Callable[[int, Tensor, Tensor], tuple[Tensor, list[Tensor]]]


class Scalars(NamedTuple):
    """What all leaves share. Under ``vmap`` each starts with the batch axis."""

    hyper: Tensor  # float64: b1, b2, eps, 1 / loss scale, max norm, weight decay.
    rates: Tensor  # float64
    steps: Tensor  # int64: those taken before this one.
    squares: Tensor | None  # float64: the gradients' squared norm, still scaled.


class Options(NamedTuple):
    """What a step knows before it runs."""

    settings: list[int]  # Twice each leaf's rate's number, plus 1 if it does not decay; or empty.
    decoupled: bool
    bias_correction: bool
    skip_nonfinite: bool


def update(table: Table, scalars: Scalars, options: Options) -> None:
    options = options._replace(settings=table.rows["setting"].tolist())
    outputs = zip(*filter(None, table.outputs), strict=True)
    for leaf, results in zip(outputs, with_moments(table.inputs, scalars, options), strict=True):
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


def updated(
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    residuals: Sequence[Tensor],
    scalars: Scalars,
    options: Options,
    direction: Direction,
) -> Iterator[tuple[Tensor, list[Tensor], list[Tensor]]]:
    """Unscale, clip, decay and skip around any rule: each leaf's parameter, state and residual."""
    device = params[0].device
    wide = precision.wide(params[0].dtype, *(x.dtype for x in (*states[0], *residuals[:1])))
    scale, skips = (x.to(device) for x in _scale_and_skip(scalars, options, device, wide))
    numbers = [
        x.to(precision.double_device(device)) for x in (scalars.hyper[..., 5:], scalars.rates)
    ]
    decays, *rates = torch.cat(numbers, -1).to(wide).to(device).unbind(-1)

    for i, (g, p) in enumerate(zip(grads, params, strict=True)):
        rate, is_spared = divmod(options.settings[i], 2) if options.settings else (0, 0)
        lr, decay, grad_scale, skip = _like(p, rates[rate], decays, scale, skips)
        w = p.to(wide)
        if residuals:  # One that does not round back to p is from before someone else wrote p.
            exact = w + residuals[i].to(device, wide)
            w = exact.where(exact.to(p.dtype) == p, w)
        g = (torch.where(skip, 0, g) if options.skip_nonfinite else g).to(wide) * grad_scale
        if not (options.decoupled or is_spared):
            g = g + decay * _finite_part(w)
        move, state = direction(i, g, w)
        w = w - lr * (
            move + decay * _finite_part(w) if options.decoupled and not is_spared else move
        )
        rounded = w.to(p.dtype)
        old, new = [p, *states[i]], [rounded, *state]
        if residuals:
            old, new = [*old, residuals[i]], [*new, _finite_part(w - rounded.to(wide))]
        new = [y.to(x.device, x.dtype) for x, y in zip(old, new, strict=True)]
        if options.skip_nonfinite:
            new = [torch.where(skip.to(x.device), x, y) for x, y in zip(old, new, strict=True)]
        yield new[0], new[1 : 1 + len(state)], new[1 + len(state) :]


def with_moments(inputs: Columns, scalars: Scalars, options: Options) -> Iterator[list[Tensor]]:
    """``updated`` by Adam's rule. Without ``nu`` it is SGD's, and b1 its momentum."""
    grads, params, mu, nu, residuals = inputs
    device, wide = params[0].device, precision.wide(*dtypes(inputs)[1:])
    place = precision.double_device(device)  # In float64, since the betas are near 1.
    hyper, t = scalars.hyper.to(place), scalars.steps.to(place).double()[..., None] + 1
    betas = hyper[..., :2]
    corrections = 1 - betas**t if options.bias_correction else torch.ones_like(betas)
    numbers = torch.cat([hyper[..., :3], 1 - betas, corrections], -1).to(wide).to(device).unbind(-1)

    def direction(i: int, g: Tensor, w: Tensor) -> tuple[Tensor, list[Tensor]]:
        b1, b2, eps, a1, a2, c1, c2 = _like(w, *numbers)
        if not nu:
            m = b1 * mu[i].to(device, wide) + g if mu else g
            return m, [m] if mu else []
        m = b1 * mu[i].to(device, wide) + a1 * g
        v = stored = b2 * nu[i].to(device, wide) + a2 * g * g
        if nu[i].dtype == torch.float16:  # Rounded up where it is coarse; adam.cuh says why.
            stored = torch.where(v < 2**-14, v + 2**-25 * (1 + 2**-22), v)
        return m / c1 / (root(v) / c2.sqrt() + eps), [m, stored]

    states = [[column[i] for column in (mu, nu) if column] for i in range(len(params))]
    for p, state, residual in updated(
        grads, params, states, residuals, scalars, options, direction
    ):
        yield [p, *state, *residual]


def _like(p: Tensor, *scalars: Tensor) -> Sequence[Tensor]:
    """Under ``vmap`` each has a value for each member of the batch."""
    return [x.reshape(len(x), *[1] * (p.ndim - 1)) if x.ndim else x for x in scalars]


def _finite_part(x: Tensor) -> Tensor:
    """Decay leaves an infinite parameter alone, such as an entry of a mask. It would become NaN."""
    return x.where(x.isfinite(), 0)


def _scale_and_skip(
    scalars: Scalars, options: Options, device: torch.device, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    place = precision.double_device(device)
    scale, max_norm = scalars.hyper.to(place)[..., 3:5].unbind(-1)
    skip = torch.zeros_like(scalars.steps, dtype=torch.bool, device=place)
    if scalars.squares is not None:
        norm = root(scalars.squares.to(place))
        if options.skip_nonfinite:
            skip = ~norm.isfinite()
            norm = torch.where(skip, 0, norm)
        scale = scale * clip_factor(norm * scale, max_norm)
    return scale.to(wide), skip


def clip_factor(norm: Tensor, max_norm: Tensor | float) -> Tensor:
    is_over = norm > max_norm
    # Selected before dividing, or a zero norm or an infinite limit would make derivatives NaN.
    return torch.where(is_over, max_norm, torch.ones_like(norm)) / torch.where(is_over, norm, 1)


def root(x: Tensor) -> Tensor:
    """The square root, with derivative zero where it has no finite one: at 0, infinity and NaN."""
    is_regular = (x > 0) & x.isfinite()
    return torch.where(is_regular, torch.where(is_regular, x, 1).sqrt(), x.detach())
