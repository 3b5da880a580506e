"""The grouped product with any kind of weight. A packed one is unpacked only within a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import stand_ins
from puremoe.kernels.bilinear import KERNELS
from puremoe.kernels.precision import cast
from puremoe.kernels.reference import packing
from puremoe.pure.ops.matmul import matmul_p
from puremoe.pure.primitive import Operation, batch_in_front, fold_batch, multilinear, primitive
from puremoe.pure.weights import Adapted, Weight, format_of


class Codes(NamedTuple):
    """A packed weight that can be transposed."""

    codes: Tensor
    scales: Tensor
    format: str
    transposed: bool = False

    @property
    def mT(self) -> "Codes":
        return self._replace(transposed=not self.transposed)


def product(rows: Tensor, weight: Weight | Codes, offsets: Tensor) -> Tensor:
    """Each row through its expert's matrix."""
    if isinstance(weight, Tensor):
        return matmul_p(rows, weight, offsets)
    if isinstance(weight, Adapted):
        base, a, b = weight
        base = cast(base.detach(), rows.dtype) if isinstance(base, Tensor) else base
        low = matmul_p(rows, cast(a, rows.dtype), offsets)
        return product(rows, base, offsets) + matmul_p(low, cast(b, rows.dtype), offsets)
    if not isinstance(weight, Codes):
        weight = Codes(weight[0], weight.scales.detach(), format_of(weight))
    return _matmul_p(rows, *weight[:2], offsets, *weight[2:])


def _kernel(
    rows: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, format: str, transposed: bool
) -> Tensor:
    weight = stand_ins.unpack(codes, scales, format, rows.dtype)
    return KERNELS.matmul(rows, weight.mT if transposed else weight, offsets)


def _fake(rows: Tensor, codes: Tensor, _: Any, __: Any, format: str, transposed: bool) -> Tensor:
    width = packing.unpacked_shape(codes, format)[-1 if transposed else -2]
    return rows.new_empty((*rows.shape[:-1], width))


def _batch(size: int, in_dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    folded, at = fold_batch(size, in_dims, args, {1: 3, 2: 3})
    return _matmul_p(*folded), at


_matmul_p: Operation = multilinear(
    "packed_matmul(Tensor rows, Tensor codes, Tensor scales, Tensor offsets, str format, "
    "bool transposed) -> Tensor",
    kernel=_kernel,
    fake=_fake,
    batch=_batch,
    transposes=[lambda g, _, *args: _matmul_p(g, *args[:-1], not args[-1])],
)

unpack_p: Operation = primitive(
    "unpack(Tensor codes, Tensor scales, str format, ScalarType dtype) -> Tensor",
    kernel=lambda *args: stand_ins.unpack(*args).contiguous(),
    fake=lambda x, _, format, dtype: x.new_empty(packing.unpacked_shape(x, format), dtype=dtype),
    batch=batch_in_front(lambda: unpack_p),
)

pack_p: Operation = primitive(
    "pack(Tensor weight, Tensor scales, str format) -> Tensor",
    kernel=packing.pack,
    fake=lambda weight, _, format: weight.new_empty(
        (*weight.shape[:-1], weight.shape[-1] // packing.FORMATS[format].values_per_byte),
        dtype=torch.uint8,
    ),
    batch=batch_in_front(lambda: pack_p),
)
