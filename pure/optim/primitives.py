"""The fused update and the fused sum of squares.

Under ``vmap`` each stays one kernel call, and so does the update's backward pass. In forward mode
and for higher orders, the same arithmetic runs in plain torch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import adam
from puremoe.kernels.multi_tensor import Columns, tabulate
from puremoe.kernels.precision import double, wide
from puremoe.kernels.reference.adam import (
    Options,
    Scalars,
    finite_part,
    summed_squares,
    with_moments,
)
from puremoe.kernels.reference.adam_backward import pulled_back, through_the_factor
from puremoe.pure import tree
from puremoe.pure.internals import is_mapped, without_ended
from puremoe.pure.primitive import Operation, Rule, batch_at, primitive


def _fold(xs: Sequence[Any], dims: Any, size: int, is_batched: bool) -> list[Any]:
    """Put vmap's axis first, merged with the batch axis of an inner vmap if there is one."""
    moved = [batch_at(x, dim, size) for x, dim in zip(xs, dims, strict=True)]
    return [x.flatten(0, 1) if is_batched and x is not None else x for x in moved]


def _operands(args: Sequence[Any]) -> tuple[Columns, Scalars, Options]:
    return args[:-8], Scalars(*args[-8:-4]), Options(*args[-4:])


def _update_unfused(*args: Any) -> list[Tensor]:
    return [x for column in zip(*with_moments(*_operands(args)), strict=True) for x in column]


def _batched(op: Callable[[], Operation]) -> Rule:
    def batch(size: int, dims: Any, *args: Any) -> tuple[list[Tensor], int]:
        (inputs, scalars, options), (input_dims, scalar_dims, _) = _operands(args), _operands(dims)
        inner = batch_at(scalars.steps, scalar_dims[2], size).shape[1:]  # type: ignore[arg-type]
        columns = [_fold(*pair, size, bool(inner)) for pair in zip(inputs, input_dims, strict=True)]
        results = op()(*columns, *_fold(scalars, scalar_dims, size, bool(inner)), *options)
        return [x.unflatten(0, (size, *inner)) for x in results] if inner else [*results], 0

    return batch


def _in_columns(values: Iterable[Any], columns: Columns) -> list[list[Any]]:
    rest = iter(values)
    return [[next(rest) for _ in column] for column in columns]


def _update_vjp(needs: Sequence[Any], given: Sequence[Tensor | None], *args: Any) -> list[Any]:
    inputs, scalars, options = _operands(args)
    count, cotangents = len(inputs[0]), _in_columns(given, inputs[1:])
    # A leaf that nothing depends on is left out, since zero times its NaN would reach the scalars.
    used = [i for i in range(count) if any(x[i] is not None for x in cotangents if x)]
    own = [[x[i] for i in used] if x else [] for x in inputs]
    seeds = [
        [torch.zeros_like(xs[i]) if gs[i] is None else gs[i] for i in used] if xs else []
        for xs, gs in zip(inputs[1:], cotangents, strict=True)
    ]
    settings = [options.settings[i] for i in used] if options.settings else []
    *grads, sums = _pull_back(*own, *seeds, *scalars, settings, *options[1:])
    found = [dict(zip(used, x, strict=False)) for x in _in_columns(grads, own)]
    columns = [[*map(x.get, range(len(column)))] for x, column in zip(found, inputs, strict=True)]
    # Plain numbers lie on the host, and a copy to or from there would wait for the device.
    hyper = scalars.hyper
    stays = hyper.is_cpu and hyper.ndim == 1 and not is_mapped(hyper)
    d_hyper, d_rates, d_squares = through_the_factor(
        sums, hyper if stays else hyper.to(sums.device), scalars.squares
    )
    each: Any = zip((d_hyper, d_rates, None, d_squares), scalars, needs[5:9], strict=True)
    return [*columns, *[g.to(x.device) if need else None for g, x, need in each]]


def _pull_back_with(f: Rule) -> Rule:
    return lambda *args: f(args[:5], args[5:9], *_operands(args)[1:])


def _fake_pull_back(*args: Any) -> list[Tensor]:
    _, (hyper, rates, *_), _ = _operands(args)
    sums = double(args[0][0].new_empty((*hyper.shape[:-1], hyper.shape[-1] + rates.shape[-1])))
    return [*(x.new_empty(x.shape) for column in args[:5] for x in column), sums]


def _pull_back_vjp(_: Any, given: Sequence[Tensor | None], *args: Any) -> list[Any]:
    columns, (hyper, rates, count, squares), options = _operands(tree.map(without_ended, args))

    def used(columns: Columns, hyper: Tensor, rates: Tensor, *squares: Tensor) -> list[Tensor]:
        scalars = Scalars(hyper, rates, count, squares[0] if squares else None)
        results = pulled_back(columns[:5], columns[5:], scalars, options)
        return [y for y, g in zip(results, given, strict=True) if g is not None]

    primals = [*columns], hyper, rates, *([] if squares is None else [squares])
    grads = torch.func.vjp(used, *primals)[1]([g for g in given if g is not None])
    return [*grads[0], *grads[1:3], None, *grads[3:]]


_COLUMNS = "Tensor[] grads, Tensor[] params, Tensor[] mu, Tensor[] nu, Tensor[] residual"
_COTANGENTS = "Tensor[] d_params, Tensor[] d_mu, Tensor[] d_nu, Tensor[] d_residual"
_SHARED = (
    "Tensor hyper, Tensor rates, Tensor count, Tensor? squares, "
    "int[] settings, bool decoupled, bool bias_correction, bool skip_nonfinite"
)

# The results are the columns from ``params`` on, end to end. ``count`` is a scalar, or has the
# one batch axis that every other tensor then starts with.
update: Operation = primitive(
    f"optimizer_update({_COLUMNS}, {_SHARED}) -> Tensor[]",
    kernel=lambda *args: adam.update(*_operands(args)),
    fake=lambda *args: [x.new_empty(x.shape) for column in args[1:5] for x in column],
    batch=_batched(lambda: update),
    vjp=_update_vjp,
    unfused=_update_unfused,
)
_pull_back: Operation = primitive(
    f"optimizer_backward({_COLUMNS}, {_COTANGENTS}, {_SHARED}) -> Tensor[]",
    kernel=_pull_back_with(adam.pull_back),
    fake=_fake_pull_back,
    batch=_batched(lambda: _pull_back),
    vjp=_pull_back_vjp,
    unfused=_pull_back_with(pulled_back),
)


def _sum_squares_vjp(needs: Any, g: Tensor, grads: list[Tensor], _: int) -> list[Any]:
    def slope(x: Tensor) -> Tensor:
        # An overflowed gradient counts as a constant, so that skipping its step leaves no NaN.
        twice = (2 * g).reshape((*g.shape, *[1] * (x.ndim - g.ndim))).to(wide(x.dtype))
        return (twice.to(x.device) * finite_part(x.to(wide(x.dtype)))).to(x.dtype)

    return [[slope(x) if need else None for x, need in zip(grads, needs[0], strict=True)]]


def _sum_squares_batch(size: int, dims: Any, grads: list[Tensor], axes: int) -> tuple[Tensor, int]:
    shape = batch_at(grads[0], dims[0][0], size).shape[: 1 + axes]
    return sum_squares(_fold(grads, dims[0], size, axes > 0), 1).view(shape), 0


sum_squares = primitive(
    "sum_squares(Tensor[] grads, int batch_axes) -> Tensor",
    kernel=lambda grads, axes: adam.sum_squares(tabulate([grads], batched=axes > 0)),
    fake=lambda grads, axes: double(grads[0].new_empty(grads[0].shape[:axes])),
    batch=_sum_squares_batch,
    vjp=_sum_squares_vjp,
    unfused=summed_squares,
)
