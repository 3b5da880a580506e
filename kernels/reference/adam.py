"""The optimizer's arithmetic in plain torch. It is also the form that gets differentiated."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels import precision
from puremoe.kernels.multi_tensor import Columns, Table, dtypes

HYPERS = 7


class Scalars(NamedTuple):
    """What all leaves share. Each may start with a batch axis, which the leaves then have too."""

    hyper: Tensor  # float64: b1, b2, eps, eps_root, 1 / loss scale, max norm, weight decay.
    rates: Tensor  # float64
    steps: Tensor  # int64: those taken before this one.
    squares: Tensor | None  # float64: the gradients' squared norm, still scaled.


# ``Scalars``, in which the first two may still be plain numbers. Tensors take time to make.
Given = tuple[Tensor | list[float], Tensor | list[float], Tensor, Tensor | None]


def as_tensors(given: Given) -> Scalars:
    hyper, rates = (
        x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, dtype=np.float64))
        for x in given[:2]
    )
    return Scalars(hyper, rates, given[2], given[3])


def width(vector: Tensor | list[float]) -> int:
    return len(vector) if isinstance(vector, list) else vector.shape[-1]


class Options(NamedTuple):
    """What a step knows before it runs."""

    settings: list[int]  # Twice each leaf's rate's number, plus 1 if it does not decay; or empty.
    decoupled: bool
    bias_correction: bool
    skip_nonfinite: bool


def update(table: Table, given: Given, options: Options) -> None:
    scalars, options = as_tensors(given), options._replace(settings=table.rows["setting"].tolist())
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


class Around:
    """What a step does before and after any rule: unscale, clip, decay, round and skip."""

    def __init__(
        self, inputs: Columns, scalars: Scalars, options: Options, wide: torch.dtype
    ) -> None:
        self.grads, self.params, _, _, self.residuals = inputs
        self.options, self.wide, device = options, wide, self.params[0].device
        self.scale, self.skip = (
            x.to(device) for x in scale_and_skip(scalars, options, device, wide)
        )
        place = precision.double_device(device)
        numbers = torch.cat([scalars.hyper.to(place)[..., 6:], scalars.rates.to(place)], -1)
        self.decay, *self.rates = numbers.to(wide).to(device).unbind(-1)

    def before(self, i: int) -> tuple[Tensor, Tensor]:
        """The gradient and the parameter that the rule is to see."""
        g, p = self.grads[i], self.params[i]
        decay, scale, skip = like(p, self.decay, self.scale, self.skip)
        w = p.to(self.wide)
        if self.residuals:
            exact, is_current = self.with_residual(i)
            w = exact.where(is_current, w)
        g = (torch.where(skip, 0, g) if self.options.skip_nonfinite else g).to(self.wide) * scale
        is_coupled = self._decays(i) and not self.options.decoupled
        return g + decay * finite_part(w) if is_coupled else g, w

    def with_residual(self, i: int) -> tuple[Tensor, Tensor]:
        """The sum, and where it rounds back. Elsewhere someone has since written the parameter."""
        p = self.params[i]
        exact = p.to(self.wide) + self.residuals[i].to(p.device, self.wide)
        return exact, exact.to(p.dtype) == p

    def after(
        self, i: int, w: Tensor, move: Tensor, old: Sequence[Tensor], state: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new parameter, the ``state`` that follows ``old``, and any residual."""
        p, rate = self.params[i], self.options.settings[i] // 2 if self.options.settings else 0
        lr, decay, skip = like(p, self.rates[rate], self.decay, self.skip)
        is_decoupled = self._decays(i) and self.options.decoupled
        w = w - lr * (move + decay * finite_part(w) if is_decoupled else move)
        rounded = w.to(p.dtype)
        old, new = [p, *old], [rounded, *state]
        if self.residuals:
            old, new = [*old, self.residuals[i]], [*new, finite_part(w - rounded.to(self.wide))]
        new = [y.to(x.device, x.dtype) for x, y in zip(old, new, strict=True)]
        if self.options.skip_nonfinite:
            return [torch.where(skip.to(x.device), x, y) for x, y in zip(old, new, strict=True)]
        return new

    def _decays(self, i: int) -> bool:
        return not (self.options.settings and self.options.settings[i] % 2)


def with_moments(inputs: Columns, scalars: Scalars, options: Options) -> Iterator[list[Tensor]]:
    """Each leaf's results by Adam's rule. Without ``nu`` it is SGD's, and b1 its momentum."""
    _, params, mu, nu, _ = inputs
    device, wide = params[0].device, precision.wide(*dtypes(inputs)[1:])
    around = Around(inputs, scalars, options, wide)
    hyper, _, betas, corrections = bias_corrections(scalars, options, device)
    numbers = torch.cat([hyper[..., :4], 1 - betas, corrections], -1).to(wide).to(device).unbind(-1)

    def direction(g: Tensor, *moments: Tensor) -> tuple[Tensor, list[Tensor]]:
        b1, b2, eps, eps_root, a1, a2, c1, c2 = like(g, *numbers)
        if not nu:
            m = b1 * moments[0] + g if mu else g
            return m, [m] if mu else []
        m = b1 * moments[0] + a1 * g
        v = stored = b2 * moments[1] + a2 * g * g
        if nu[0].dtype == torch.float16:  # Rounded up where it is coarse; adam.cuh says why.
            stored = torch.where(v < 2**-14, v + 2**-25 * (1 + 2**-22), v)
        return m / c1 / (root(v + eps_root * c2) / c2.sqrt() + eps), [m, stored]

    for i in range(len(params)):
        (g, w), old = around.before(i), [column[i] for column in (mu, nu) if column]
        move, state = direction(g, *[x.to(device, wide) for x in old])
        yield around.after(i, w, move, old, state)


def bias_corrections(
    scalars: Scalars, options: Options, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``hyper``, the step's number, the betas and their corrections.

    All are in float64, since the betas are near 1.
    """
    place = precision.double_device(device)
    hyper, t = scalars.hyper.to(place), scalars.steps.to(place).double()[..., None] + 1
    betas = hyper[..., :2]
    return hyper, t, betas, 1 - betas**t if options.bias_correction else torch.ones_like(betas)


def like(p: Tensor, *scalars: Tensor) -> Sequence[Tensor]:
    """With a batch axis, each has a value for each member."""
    return [x.reshape(len(x), *[1] * (p.ndim - 1)) if x.ndim else x for x in scalars]


def finite_part(x: Tensor) -> Tensor:
    """Decay leaves an infinite parameter alone, such as an entry of a mask. It would become NaN."""
    return x.where(x.isfinite(), 0)


def scale_and_skip(
    scalars: Scalars, options: Options, device: torch.device, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    place = precision.double_device(device)
    scale, max_norm = scalars.hyper.to(place)[..., 4:6].unbind(-1)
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
