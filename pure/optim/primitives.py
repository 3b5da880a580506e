"""The fused update and the fused sum of squares.

Under ``vmap`` each stays one kernel call. Where a derivative is wanted, the same arithmetic runs
in plain torch, which every transform can differentiate to any order.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels import adam
from puremoe.kernels.multi_tensor import Columns, tabulate
from puremoe.kernels.precision import double
from puremoe.kernels.reference.adam import Options, Scalars, summed_squares, with_moments
from puremoe.pure.primitive import batch_at, primitive


def _fold(xs: Sequence[Any], dims: Any, size: int, is_batched: bool) -> list[Any]:
    """Put vmap's axis first, merged with the batch axis of an inner vmap if there is one."""
    moved = [batch_at(x, dim, size) for x, dim in zip(xs, dims, strict=True)]
    return [x.flatten(0, 1) if is_batched and x is not None else x for x in moved]


def _operands(args: Sequence[Any]) -> tuple[Columns, Scalars, Options]:
    return args[:5], Scalars(*args[5:9]), Options(*args[9:])


def _update_unfused(inputs: Columns, scalars: Scalars, options: Options) -> list[Tensor]:
    rows = with_moments(inputs, scalars, options)
    return [x for column in zip(*rows, strict=True) for x in column]


def _update_batch(
    size: int, dims: Any, inputs: Columns, scalars: Scalars, options: Options
) -> tuple[list[Tensor], int]:
    input_dims, scalar_dims = dims[:5], dims[5:9]
    inner = batch_at(scalars.steps, scalar_dims[2], size).shape[1:]
    columns = [_fold(*pair, size, bool(inner)) for pair in zip(inputs, input_dims, strict=True)]
    results = update(*columns, *_fold(scalars, scalar_dims, size, bool(inner)), *options)
    return [x.unflatten(0, (size, *inner)) for x in results] if inner else results, 0


# The results are the columns from ``params`` on, end to end. ``count`` is a scalar, or has the
# one batch axis that every other tensor then starts with.
update = primitive(
    "optimizer_update(Tensor[] grads, Tensor[] params, Tensor[] mu, Tensor[] nu, "
    "Tensor[] residual, Tensor hyper, Tensor rates, Tensor count, Tensor? squares, "
    "int[] settings, bool decoupled, bool bias_correction, bool skip_nonfinite) -> Tensor[]",
    kernel=lambda *args: adam.update(*_operands(args)),
    fake=lambda *args: [x.new_empty(x.shape) for column in args[1:5] for x in column],
    batch=lambda size, dims, *args: _update_batch(size, dims, *_operands(args)),
    unfused=lambda *args: _update_unfused(*_operands(args)),
)


def _sum_squares_batch(size: int, dims: Any, grads: list[Tensor], axes: int) -> tuple[Tensor, int]:
    shape = batch_at(grads[0], dims[0][0], size).shape[: 1 + axes]
    return sum_squares(_fold(grads, dims[0], size, axes > 0), 1).view(shape), 0


sum_squares = primitive(
    "sum_squares(Tensor[] grads, int batch_axes) -> Tensor",
    kernel=lambda grads, axes: adam.sum_squares(tabulate([grads], batched=axes > 0)),
    fake=lambda grads, axes: double(grads[0].new_empty(grads[0].shape[:axes])),
    batch=_sum_squares_batch,
    unfused=summed_squares,
)
