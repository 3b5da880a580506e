"""The backward pass of Adam's and SGD's step. It is differentiable in its turn."""

import torch
from torch import Tensor

from puremoe.kernels import precision
from puremoe.kernels.multi_tensor import Columns, dtypes
from puremoe.kernels.reference.adam import (
    HYPERS,
    Around,
    Options,
    Scalars,
    bias_corrections,
    finite_part,
    like,
    root,
)


def pulled_back(
    inputs: Columns, cotangents: Columns, scalars: Scalars, options: Options
) -> list[Tensor]:
    """The gradients of the ``inputs``, a column after another, and then the scalars'.

    Those are in one float64 vector, with the hyperparameters' before the rates'. In place of that
    of ``1 / loss scale`` is that of the gradients' whole factor, for ``through_the_factor``.
    """
    _, params, mu, nu, residuals = inputs
    device, wide = params[0].device, precision.wide(*dtypes(inputs)[1:])
    around = Around(inputs, scalars, options, wide)
    hyper, t, betas, corrections = bias_corrections(scalars, options, device)
    slopes = t * betas ** (t - 1) / corrections * options.bias_correction
    numbers = torch.cat([hyper[..., :4], 1 - betas, corrections, slopes], -1).to(wide).to(device)
    sums = [hyper.new_zeros(hyper.shape[:-1])] * (HYPERS + scalars.rates.shape[-1])
    rows = []
    for i, p in enumerate(params):
        b1, b2, eps, eps_root, a1, a2, c1, c2, slope1, slope2 = like(p, *numbers.unbind(-1))
        rate, is_spared = divmod(options.settings[i], 2) if options.settings else (0, 0)
        lr, decay, scale, skip = like(
            p, around.rates[rate], around.decay, around.scale, around.skip
        )
        (g, w), given = around.before(i), [x[i].to(device, wide) for x in cotangents if x]
        d_p, *d_old = [torch.where(skip, 0, x) for x in given]
        old, terms = [x[i].to(device, wide) for x in (mu, nu) if x], {}
        direction, d_g = g, (d_direction := -lr * d_p)
        if nu:
            m, v = (b1 * old[0] + a1 * g) / c1, (b2 * old[1] + a2 * g * g) / c2
            r = root(v + eps_root)
            direction, d_m, is_regular = m / (r + eps), d_direction / (r + eps), finite_part(r) > 0
            d_v = torch.where(is_regular, -d_m * direction / (2 * r.where(is_regular, 1)), 0)
            d_mu, d_nu = d_old[0] + d_m / c1, d_old[1] + d_v / c2
            terms[0] = d_mu * (old[0] - g) + d_m * m * slope1
            terms[1] = d_nu * (old[1] - g * g) + d_v * v * slope2
            terms[2], terms[3] = -d_m * direction, d_v
            d_g, d_old[:2] = a1 * d_mu + 2 * a2 * g * d_nu, [b1 * d_mu, b2 * d_nu]
        elif mu:
            direction, d_g = b1 * old[0] + g, d_old[0] + d_direction
            terms[0], d_old[0] = d_g * old[0], b1 * d_g
        terms[4], terms[HYPERS + rate] = d_g * torch.where(skip, 0, inputs[0][i]), -d_p * direction
        if not is_spared:
            d_decayed = d_direction if options.decoupled else d_g
            terms[6] = d_decayed * finite_part(w)
            if options.decoupled:
                terms[HYPERS + rate] = terms[HYPERS + rate] - d_p * decay * finite_part(w)
            d_p = d_p + torch.where(w.isfinite(), decay * d_decayed, 0)
        if residuals:
            d_old[-1] = d_p.where(around.with_residual(i)[1], 0)
        for k, term in terms.items():
            flat = (
                precision.double(torch.where(skip, 0, term)).unsqueeze(-1).flatten(hyper.ndim - 1)
            )
            sums[k] = sums[k] + flat.sum(-1)
        stepped = zip(given, [d_p, *d_old], strict=True)
        grads = [torch.where(skip, 0, d_g * scale), *[torch.where(skip, x, y) for x, y in stepped]]
        own = [column[i] for column in inputs if column]
        rows.append([y.to(x.device, x.dtype) for x, y in zip(own, grads, strict=True)])
    return [*(x for column in zip(*rows, strict=True) for x in column), torch.stack(sums, -1)]


def through_the_factor(
    sums: Tensor, hyper: Tensor, squares: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of ``hyper``, the rates and ``squares``, all on the device of ``sums``.

    ``hyper`` is there too, or else is one vector on the host.
    """
    d_hyper, d_squares = sums[..., :HYPERS], None
    if squares is not None:
        (unscale, limit), d_factor = hyper[..., 4:6].unbind(-1), sums[..., 4]
        norm = root(squares.to(sums.device))
        # A step that clips has the factor limit / norm.
        clips = (norm * unscale > limit) & norm.isfinite()
        norm, limit = norm.where(clips, 1), (torch.ones_like(norm) * limit).where(clips, 0)
        d_limit = (d_factor / norm).where(clips, 0)
        d_squares = -d_limit * limit / (2 * norm * norm)
        middle = torch.stack([d_factor.where(~clips, 0), d_limit], -1)
        d_hyper = torch.cat([sums[..., :4], middle, sums[..., 6:HYPERS]], -1)
    return d_hyper, sums[..., HYPERS:], d_squares
