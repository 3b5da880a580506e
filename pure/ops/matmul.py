"""The grouped matrix product and its weight gradient. Each one's derivatives are the two of them.

Under ``vmap`` the operands gain leading axes, in one order: first those along which the weights
vary, then those that share them. So a batch is only more groups for the same kernel call, and
shared weights are never copied.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend, gram
from puremoe.kernels.bilinear import KERNELS
from puremoe.kernels.precision import autocast, cast, double
from puremoe.kernels.reference.matmul import no_squares
from puremoe.pure import checks
from puremoe.pure.primitive import Operation, batch_in_front, fold_batch, multilinear, primitive


def _batch_matmul(size: int, in_dims: Sequence[int | None], *args: Tensor) -> tuple[Tensor, int]:
    folded, at = fold_batch(size, in_dims, args, {1: 3})
    return matmul_p(*folded), at


def _batch_outer(
    size: int, dims: Sequence[int | None], a: Tensor, b: Tensor, offsets: Tensor, keep: int
) -> tuple[Tensor, int]:
    return outer_p(*fold_batch(size, dims[:3], (a, b, offsets), {})[0], keep + 1), 0


def _fake_outer(a: Tensor, b: Tensor, offsets: Tensor, keep: int) -> Tensor:
    return a.new_empty((*a.shape[:keep], offsets.shape[-1] - 1, a.shape[-1], b.shape[-1]))


def _weight_squares(g: Tensor, rows: Tensor, weight: Any, offsets: Tensor) -> Tensor | None:
    *batch, experts, height, width = weight.shape
    is_shared = offsets.ndim - 1 > len(batch)  # Then a matrix meets several groups.
    if is_shared or not gram.pays(rows.shape[-2] / max(experts, 1), height, width):
        return None
    return squares_p(g, rows, offsets).sum()


def _squares_unfused(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return double(outer_p(a, b, offsets, offsets.ndim - 1)).square().sum((-2, -1))


def _squares_vjp(
    needs: Sequence[bool], g: Tensor, a: Tensor, b: Tensor, offsets: Tensor
) -> list[Tensor | None]:
    twice = cast(2 * g, a.dtype).to(a.device)[..., None, None]
    slope = twice * outer_p(a, b, offsets, offsets.ndim - 1)
    pairs = (b, slope), (a, slope.mT)
    return [matmul_p(*pair, offsets) if needs[i] else None for i, pair in enumerate(pairs)]


matmul_p: Operation = multilinear(
    "grouped_matmul(Tensor rows, Tensor weight, Tensor offsets) -> Tensor",
    kernel=KERNELS.matmul,
    fake=lambda rows, weight, _: rows.new_empty((*rows.shape[:-1], weight.shape[-2])),
    batch=_batch_matmul,
    transposes=(
        lambda g, rows, weight, offsets: matmul_p(g, weight.mT, offsets),
        lambda g, rows, weight, offsets: outer_p(g, rows, offsets, len(weight.shape) - 3),
    ),
    squares={1: _weight_squares},
)

# Sums over all but the first ``keep`` batch axes.
outer_p: Operation = multilinear(
    "grouped_outer(Tensor a, Tensor b, Tensor offsets, int keep) -> Tensor",
    kernel=KERNELS.outer,
    fake=_fake_outer,
    batch=_batch_outer,
    transposes=(
        lambda g, a, b, offsets, _: matmul_p(b, g, offsets),
        lambda g, a, b, offsets, _: matmul_p(a, g.mT, offsets),
    ),
)

# The sum of the squares of each of the matrices that ``outer_p`` would give, keeping all axes.
squares_p: Operation = primitive(
    "grouped_squares(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    kernel=lambda a, *args: backend.load("matmul", a.device).grouped_squares(a, *args),
    fake=lambda a, b, offsets: no_squares(offsets),
    batch=batch_in_front(lambda: squares_p),
    vjp=_squares_vjp,
    unfused=_squares_unfused,
)

_offsets_p: Operation = primitive(
    "offsets(Tensor sizes, SymInt rows) -> Tensor",
    kernel=lambda sizes, rows: backend.load("sort", sizes.device).offsets(sizes, rows),
    fake=lambda s, _: s.new_empty((*s.shape[:-1], s.shape[-1] + 1), dtype=torch.int32),
    batch=batch_in_front(lambda: _offsets_p),
)


def grouped_matmul(rows: Tensor, weight: Tensor, sizes: Tensor | Sequence[int]) -> Tensor:
    """Multiply each group of rows by its expert's matrix.

    Args:
        rows: ``[R, in]``, sorted by expert, as ``dispatch`` gives them.
        weight: ``[E, out, in]``, with any strides.
        sizes: ``[E]``, how many rows each expert has, such as ``plan.sizes``. Sizes that do not fit
            raise, or on a GPU fail a device-side assertion.

    Returns:
        ``[R, out]``. Rows past the last group are zero, whatever they held.

    >>> grouped_matmul(torch.ones(3, 2), torch.tensor([[[1.0, 1.0]], [[2.0, 2.0]]]), [1, 1])
    tensor([[2.],
            [4.],
            [0.]])
    """
    check = checks.Checker("grouped_matmul")
    check.floating("rows", rows, ("R", "in"))
    check.floating("weight", weight, ("E", "out", rows.shape[1]))
    rows, weight = autocast(rows), autocast(weight)
    check.same_kind("weight", weight, "rows", rows)
    if not isinstance(sizes, Tensor):
        sizes = torch.tensor(sizes, device="cpu")
    check.integer("sizes", sizes, (weight.shape[0],))
    offsets = _offsets_p(sizes, rows.shape[0]).to(rows.device, non_blocking=sizes.is_cpu)
    return matmul_p(rows, weight, offsets)
