"""Weights in fewer bits: a code for each value, times a scale for each run of a row.

Codes are bytes. Those of the 4-bit formats hold two values, the first in the low half.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels.precision import cast, wide

_PIECE = 1 << 22  # Values at a time, so that what is made on the way stays small.


class Format(NamedTuple):
    values_per_byte: int
    largest: float  # What a run's largest magnitude is scaled to.
    block: tuple[int, int]  # The rows and columns that share a scale.


FORMATS = {
    "fp8": Format(1, 448.0, (128, 128)),
    "mxfp4": Format(2, 6.0, (1, 32)),
    "int4": Format(2, 7.5, (1, 32)),  # Its codes reach from -8 to 7.
}


def unpack(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(unpacked_shape(codes, format), dtype=dtype)
    for own, factors, result in _pieces(codes, scales, out):
        values = cast(_decoded(own, format), wide(dtype)).unflatten(-1, (factors.shape[-1], -1))
        result.copy_((values * _factors(factors, wide(dtype))).flatten(-2))
    return out


def pack(weight: Tensor, scales: Tensor, format: str) -> Tensor:
    """The nearest codes."""
    width = weight.shape[-1] // FORMATS[format].values_per_byte
    out = weight.new_empty((*weight.shape[:-1], width), dtype=torch.uint8)
    for own, factors, result in _pieces(weight, scales, out):
        runs = cast(own, wide(own.dtype)).unflatten(-1, (factors.shape[-1], -1))
        factors = _factors(factors, runs.dtype)
        result.copy_(_encoded((runs / factors.where(factors != 0, 1)).flatten(-2), format))
    return out


def unpacked_shape(codes: Any, format: str) -> tuple[int, ...]:
    return *codes.shape[:-1], codes.shape[-1] * FORMATS[format].values_per_byte


def grid_of_scales(
    weight: Tensor, format: str, block: tuple[int, int], dtype: torch.dtype, *, powers: bool = False
) -> Tensor:
    """One for each block, of which the last may be cropped. Bytes stand for powers of two."""
    (height, width), (rows, columns) = weight.shape[-2:], block
    sizes = F.pad(weight.abs(), (0, -width % columns, 0, -height % rows))
    sizes = sizes.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    scales = cast(sizes, wide(sizes.dtype)) / FORMATS[format].largest
    if not (powers or dtype.itemsize == 1):
        return cast(scales, dtype)
    exponents = scales.log2().ceil().clamp(-127, 127)  # Upwards, so that nothing is clipped.
    return (
        (exponents + 127).to(torch.uint8).view(dtype)
        if dtype.itemsize == 1
        else exponents.exp2().to(dtype)
    )


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if not tensors[0].numel():
        return iter(())
    rows = max(1, _PIECE // tensors[0].shape[-1])
    return zip(*[x.flatten(0, -2).split(rows) for x in tensors], strict=True)


def _factors(scales: Tensor, dtype: torch.dtype) -> Tensor:
    is_exponent = scales.dtype == torch.uint8
    return (scales.view(torch.float8_e8m0fnu) if is_exponent else scales).to(dtype)[..., None]


def _decoded(codes: Tensor, format: str) -> Tensor:
    if format == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    halves = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if format == "int4":
        return halves.float() - 8
    # The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 lie on three lines.
    step = (halves & 7).float()
    sizes = (step / 2).maximum(step - 2).maximum(2 * step - 8)
    return sizes.where(halves < 8, -sizes)


def _encoded(values: Tensor, format: str) -> Tensor:
    if format == "fp8":
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if format == "int4":
        halves = (values.round().clamp(-8, 7) + 8).to(torch.uint8)
    else:
        sizes = values.abs()
        step = (2 * sizes).minimum(sizes + 2).minimum(sizes / 2 + 4).round().clamp(max=7)
        halves = (step + 8 * values.signbit()).to(torch.uint8)
    return halves[..., 0::2] | halves[..., 1::2] << 4
