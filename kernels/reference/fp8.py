"""The experts with both operands of all six products rounded to E4M3.

A scale is a power of two, which brings the largest magnitude to at most 448. It cannot change
along a sum, because the tensor cores do that sum. So:

- Tokens, hidden units and cotangents have one for each row.
- A weight has one for each row going forward, and one for each expert going back.
- A weight's gradient sums over rows, so the product of a row's two scales is raised to the largest
  among its expert's rows. Its two operands share that loss of range equally.

Derivatives pass straight through each rounding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference import composed, experts
from puremoe.kernels.reference.composed import AllRows, Bilinear, Gradients, Matrix
from puremoe.kernels.reference.experts import Experts


class Backward(NamedTuple):
    of: Experts
    d_y: Tensor
    up_scales: Tensor  # [..., E], with all the batch axes.
    down_scales: Tensor
    pre: Tensor
    keep: int
    needs: Sequence[int]

    @property
    def plain(self) -> experts.Backward:
        return experts.Backward(self.of, self.d_y, self.pre, self.keep, self.needs)


def scale_of(x: Tensor, axes: int | tuple[int, ...] = -1) -> Tensor:
    largest = cast(x.detach().abs().amax(axes, keepdim=True), wide(x.dtype)).clamp(min=2.0**-118)
    power = _power_of_two(largest)
    return power.where(largest <= 1.75 * power, 2 * power) / 256


def rounded(x: Tensor, scale: Tensor) -> Tensor:
    """Three bits after the point, and no exponent below -6. Not every device has the dtype."""
    values = x.detach() / scale
    step = _power_of_two(values.abs().clamp(min=2.0**-6)) / 8
    return cast((values / step).round() * step * scale, x.dtype) + (x - x.detach())


def _power_of_two(x: Tensor) -> Tensor:
    """The greatest that is at most ``x``."""
    return x / (2 * x.frexp().mantissa)


def _by_row(x: Tensor) -> Tensor:
    return rounded(x, scale_of(x))


class _Rounded(Matrix):
    def forward(self, x: Tensor) -> Tensor:
        return self.rows.times(_by_row(x), _by_row(self.weight))

    def backward(self, g: Tensor) -> Tensor:
        return self.rows.times(_by_row(g), rounded(self.weight, scale_of(self.weight, (-2, -1))).mT)

    def gradients(self, g: Tensor, x: Tensor, keep: int) -> Gradients:
        return [lambda: self._outer(g, x, keep)]

    def _outer(self, g: Tensor, x: Tensor, keep: int) -> Tensor:
        """Batches that add to one gradient share their largest product."""
        scales, offsets = (scale_of(g), scale_of(x)), self.rows.offsets
        exponents = (scales[0].frexp().exponent + scales[1].frexp().exponent)[..., 0]
        row = torch.arange(x.shape[-2], dtype=offsets.dtype, device=x.device)
        ends = offsets[..., 1:].contiguous()
        group = torch.searchsorted(ends, row.repeat(*ends.shape[:-1], 1), right=True)
        largest = torch.full_like(offsets, -256).scatter_reduce(-1, group, exponents, "amax")
        if (summed := [*range(keep, offsets.ndim - 1)]) and largest.numel():
            largest = largest.amax(summed, keepdim=True).expand(offsets.shape)
        short = largest.gather(-1, group) - exponents
        short = short.clamp(max=48)[..., None]  # By then every value is zero.
        g = rounded(rounded(g, scales[0]), scales[0] * 2 ** (short // 2))
        x = rounded(rounded(x, scales[1]), scales[1] * 2 ** ((short + 1) // 2))
        return self.rows.outer(g, x, keep)


def matrices(ops: Bilinear, a: Experts) -> tuple[Matrix, Matrix]:
    rows = AllRows(ops, a)
    return _Rounded(rows, a.up), _Rounded(rows, a.down)


def in_steps(ops: Bilinear, a: Experts) -> Sequence[Tensor]:
    """The output, the pre-activations, and each weight's scales for going back."""
    y, pre = composed.forward(*matrices(ops, a))
    scales = [for_each_group(scale_of(w, (-2, -1))[..., 0, 0], a.offsets) for w in (a.up, a.down)]
    return y, pre if a.save else pre.new_empty((*a.sources.shape, 0)), *scales


def for_each_group(scales: Tensor, offsets: Tensor) -> Tensor:
    """From the weights' batch axes to all of them."""
    spaced = scales.reshape(
        *scales.shape[:-1], *[1] * (offsets.ndim - scales.ndim), scales.shape[-1]
    )
    return spaced.expand(*offsets.shape[:-1], -1).clone(memory_format=torch.contiguous_format)
