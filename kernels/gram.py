"""The sum of squares of a weight's gradient ``a.mT @ b``, without forming that gradient.

It is the sum of ``(a @ a.mT) * (b @ b.mT)``. Those Gram matrices are small if the rows are few.
"""

from torch import Tensor

from puremoe.kernels import dense
from puremoe.kernels.precision import double, wide

SQUARES = 2  # Among a backward pass's ``needs``: only the sum of that gradient's squares.


def pays(rows: float, height: int, width: int) -> bool:
    """Whether the Gram matrices take less arithmetic than the gradient."""
    return rows * (height + width) < height * width


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    return dense.linear(a, b.mT, wide(a.dtype, b.dtype))


def squares(a: Tensor, b: Tensor, product: dense.Product = wide_matmul) -> Tensor:
    """In float64, for each batch. It is differentiable if ``product`` is."""
    if not pays(a.shape[-2], a.shape[-1], b.shape[-1]):
        return double(dense.over_tokens(product, a, b)).square().sum((-2, -1))
    return inner(of_rows(a, product), of_rows(b, product))


def of_rows(x: Tensor, product: dense.Product) -> Tensor:
    return dense.over_tokens(product, x.mT, x.mT)


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Of two Gram matrices. Rounding could make it negative."""
    return (double(left) * double(right)).sum((-2, -1)).abs()
