"""``accumulate``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import cast
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import batch_size, check_callable

_check = Checker("accumulate")


def accumulate(
    f: Callable[..., Tree],
    *,
    microbatches: int,
    in_dims: Tree,
    weight: Callable[..., Tensor] | None = None,
) -> Callable[..., Tree]:
    """Run ``f`` on one slice of the batch at a time, and take the mean of its results.

    Each slice counts by its size. So if ``f`` gives a mean over examples, or the gradient of one,
    the result is that of the whole batch, even where ``microbatches`` does not divide it.

    Args:
        f: Returns a pytree of tensors whose shapes do not depend on the batch's size. They are
            summed in at least float32 and keep their dtype, but integers come back as floats.
        microbatches: How many slices to cut. Their sizes differ by one at most.
        in_dims: As for ``vmap``: each argument's batch axis, or ``None`` to pass it whole.
            Keyword arguments are passed whole.
        weight: Takes a slice's arguments and says how much it counts, in place of its size. For a
            mean over real tokens, return their number. A slice of weight zero adds nothing.

    >>> accumulate(torch.mean, microbatches=2, in_dims=0)(torch.tensor([1.0, 2.0, 6.0]))
    tensor(3.)
    """
    check_callable("accumulate", f)
    _check.count("microbatches", microbatches)

    def accumulated(*args: Any, **kwargs: Any) -> Tree:
        leaves, structure = tree.flatten(args)
        dims = _leaf_dims(in_dims, args)
        size = batch_size("accumulate", leaves, dims, args, "args")
        if size < microbatches:
            raise _check.fail(f"microbatches is {microbatches}, but there are {size} examples")
        sizes = [size // microbatches + (i < size % microbatches) for i in range(microbatches)]
        columns = [
            [x] * microbatches if dim is None else x.split(sizes, dim)
            for x, dim in zip(leaves, dims, strict=True)
        ]
        slices = [tree.unflatten(structure, row) for row in zip(*columns, strict=True)]
        shares: Any = [n / size for n in sizes]
        if weight is not None:
            shares = _shares([weight(*piece, **kwargs) for piece in slices])
        mean = _Mean()
        for piece, share in zip(slices, shares, strict=True):
            mean.add(f(*piece, **kwargs), share)
        return mean.result()

    return accumulated


class _Mean:
    """A weighted sum of trees, which keeps none of its terms."""

    def __init__(self) -> None:
        self.structure: Any = None
        self.sums: list[Tensor] = []
        self.dtypes: list[torch.dtype] = []

    def add(self, result: Tree, share: float | Tensor) -> None:
        leaves, structure = tree.flatten(result)
        is_first = self.structure is None
        if is_first:
            self.structure = structure
        elif structure != self.structure:
            raise _check.fail(f"one slice gave {self.structure}, and another {structure}")
        for i, x in enumerate(leaves):
            self._check_leaf(result, i, x, is_first)
            wide = torch.promote_types(x.dtype, torch.float32)
            if isinstance(share, Tensor):  # A mean over no tokens is NaN, and must not spread.
                x = cast(x, wide).where(share != 0, 0) * cast(share, wide)
            if is_first:
                self.dtypes.append(leaves[i].dtype if leaves[i].is_floating_point() else wide)
                self.sums.append(x if isinstance(share, Tensor) else cast(x, wide) * share)
            else:
                self.sums[i] = self.sums[i].add(x, alpha=1 if isinstance(share, Tensor) else share)

    def result(self) -> Tree:
        means = [cast(x, dtype) for x, dtype in zip(self.sums, self.dtypes, strict=True)]
        return tree.unflatten(self.structure, means)

    def _check_leaf(self, result: Tree, i: int, x: Any, is_first: bool) -> None:
        if not isinstance(x, Tensor):
            _check.tensor(tree.paths(result, "result")[i], x)
        if not is_first and x.shape != self.sums[i].shape:
            raise _check.fail(
                f"{tree.paths(result, 'result')[i]} has shape {list(self.sums[i].shape)} in one "
                f"slice and {list(x.shape)} in another. Have the function reduce it."
            )


def _shares(weights: list[Tensor]) -> tuple[Tensor, ...]:
    for weight in weights:
        _check.tensor("the weight of a slice", weight, ())
    stacked = torch.stack(weights).double()
    total = stacked.sum()
    return (stacked / total.where(total != 0, 1)).unbind()


def _leaf_dims(in_dims: Tree, args: tuple[Any, ...]) -> list[int | None]:
    try:
        dims = tree.broadcast(tuple(in_dims) if isinstance(in_dims, list) else in_dims, args)
    except ValueError:
        raise _check.fail(
            f"in_dims is {in_dims!r}, which does not match the {len(args)} positional arguments"
        ) from None
    if not all(dim is None or isinstance(dim, int) for dim in dims):
        raise _check.fail(f"in_dims is {in_dims!r}, but must hold only integers and None")
    return dims
