"""``accumulate``."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, is_differentiable, widest
from puremoe.pure import internals, tree
from puremoe.pure.assertion import gradient_provided
from puremoe.pure.checks import Checker
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.tree import Tree
from puremoe.pure.weights import fixed_leaves
from puremoe.transforms.arguments import batch_size, check_callable

_check = Checker("accumulate")

_UNDEFINED = (
    "accumulate: inside shard_map, a slice of weight zero gave a result that is not finite, which "
    "would make the gradient NaN. Divide by count.clamp(min=1), or put accumulate around the "
    "gradient."
)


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
        slices: Iterable[Tree] = [
            tree.unflatten(structure, row) for row in zip(*columns, strict=True)
        ]
        shares: Any = [n / size for n in sizes]
        if weight is not None:
            shares = _shares([weight(*piece, **kwargs) for piece in slices])
            # On a mesh f may talk to other ranks, whose results other examples would change.
            if torch.is_grad_enabled() and not frames():
                batch = _Batch(leaves, dims, structure, size)
                slices = _without_empty(batch, sizes, shares, partial(weight, **kwargs))
        mean = _Mean()
        for piece, share in zip(slices, shares, strict=True):
            mean.add(f(*piece, **kwargs), share)
        return mean.result()

    return accumulated


class _Batch(NamedTuple):
    leaves: list[Any]
    dims: list[int | None]
    structure: tree.Structure
    size: int

    def cut(self, start: int | Tensor, size: int) -> Tree:
        def one(x: Any, dim: int | None) -> Any:
            if dim is None:
                return x
            if isinstance(start, int):
                return x.narrow(dim, start, size)
            return x.index_select(dim, start.to(x.device) + torch.arange(size, device=x.device))

        return tree.unflatten(self.structure, map(one, self.leaves, self.dims))


def _without_empty(
    batch: _Batch, sizes: list[int], shares: Sequence[Tensor], weight: Callable[..., Tensor]
) -> Iterator[Tree]:
    """The slices, with examples that count in place of any of weight zero.

    Such a slice's result is discarded, but in a backward pass its 0 / 0 would reach all that the
    function reads. If no example counts, at least the arguments are shielded from it.
    """
    counts = torch.stack([*shares]).any()
    shielded = [
        x.where(counts.to(x.device), x.detach()) if _may_get_gradient(x) else x
        for x in batch.leaves
    ]
    batch, stand_ins, start = batch._replace(leaves=shielded), {}, 0
    for size, share in zip(sizes, shares, strict=True):
        if size not in stand_ins:
            last = batch.size - size
            runs = [weight(*batch.cut(min(at, last), size)) for at in range(0, batch.size, size)]
            stand_ins[size] = ((torch.stack(runs) != 0).byte().argmax() * size).clamp(max=last)
        yield batch.cut(torch.where(share != 0, start, stand_ins[size]), size)
        start += size


def _may_get_gradient(x: Any) -> bool:
    return is_differentiable(x) and (torch.compiler.is_compiling() or internals.may_be_recorded(x))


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
        for i, (x, is_fixed) in enumerate(zip(leaves, fixed_leaves(result), strict=True)):
            self._check_leaf(result, i, x, is_first)
            if is_fixed:  # Its gradient is zeros that take no memory.
                self.sums[i : i + 1], self.dtypes[i : i + 1] = [x], [x.dtype]
                continue
            wide = torch.promote_types(x.dtype, torch.float32)
            if isinstance(share, Tensor) and frames() and _may_get_gradient(x):
                x = gradient_provided(x, (share != 0) | x.isfinite().all(), _UNDEFINED)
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
    stacked = torch.stack(weights).to(widest(weights[0].device))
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
