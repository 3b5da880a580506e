"""The five bilinear primitives, and one of the experts' two layers in terms of them."""

from torch import Tensor

from puremoe.kernels.reference.composed import Bilinear, ones
from puremoe.pure.ops.matmul import matmul_p, outer_p
from puremoe.pure.ops.packed import product
from puremoe.pure.ops.permute import combine_p, gather_p, row_dot_p
from puremoe.pure.weights import Weight

PRIMITIVES = Bilinear(gather_p, combine_p, row_dot_p, product, outer_p)


def affine(rows: Tensor, weight: Weight, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row through its expert's matrix and bias. Spare rows give zero."""
    out = product(rows, weight, offsets)
    if bias is None:
        return out
    return out + matmul_p(ones(rows.shape[:-1], rows), bias[..., None], offsets)
