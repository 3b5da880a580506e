"""Collectives on pytrees, for functions that ``shard_map`` runs.

Along an axis a value is either *replicated*, one value of which each rank has a copy, or *varying*,
one value for each rank. A replicated value counts once in a gradient. ``psum``, ``pmean``, ``pmax``
and ``unshard`` give replicated values, ``pvary`` and ``shard`` take them, and all else is varying.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, widest
from puremoe.kernels.runtime.communication import OPAQUE, computable
from puremoe.pure.sharding.mesh import Axis, Group, Later, group_of
from puremoe.pure.sharding.overlap import start
from puremoe.pure.sharding.packing import Leaves
from puremoe.pure.sharding.specs import indivisible
from puremoe.pure.tree import Tree

_SIGN_BIT = -(2**63)


def axis_size(axis: Axis) -> int:
    """The number of ranks along ``axis``."""
    return group_of("axis_size", axis).size


def axis_index(axis: Axis) -> Tensor:
    """This rank's position along ``axis``, an int64 scalar."""
    return group_of("axis_index", axis).index()


def psum(x: Tree, axis: Axis) -> Tree:
    """The sum over the ranks of ``axis``, replicated. Its backward is ``pvary``."""
    leaves = _summands("psum", x, axis)
    return leaves.rebuild(leaves.send(lambda group, x: group.sum(x), leaves.tensors))


def pvary(x: Tree, axis: Axis) -> Tree:
    """Give each rank its own copy of a replicated value. Its backward is ``psum``.

    A replicated value, be it a parameter, passes through here before it meets a varying one.
    Otherwise each rank's gradient for it is only that rank's share.
    """
    leaves = _leaves("pvary", x, axis)
    return leaves.rebuild(leaves.send(lambda group, x: group.vary(x), leaves.tensors))


def pmean(x: Tree, axis: Axis) -> Tree:
    """The mean over the ranks of ``axis``, replicated."""
    leaves = _summands("pmean", x, axis)
    n = leaves.group.size
    sums = leaves.send(lambda group, x: group.sum(x), [_term(x, n) for x in leaves.tensors])
    return leaves.rebuild([_mean(*pair, n) for pair in zip(sums, leaves.tensors, strict=True)])


def _term(x: Tensor, n: int) -> Tensor:
    """``x`` in a form that does not overflow on the way to a mean of ``n``."""
    if x.dtype == torch.float16:
        return x / n
    return x.to(widest(x.device)) if _is_integer(x) else cast(x, computable(x.dtype))


def _mean(total: Tensor, x: Tensor, n: int) -> Tensor:
    if x.dtype == torch.float16:
        return total
    return cast(total / n, torch.get_default_dtype() if _is_integer(x) else x.dtype)


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def pmax(x: Tree, axis: Axis) -> Tree:
    """The maximum over the ranks of ``axis``, replicated. A NaN wins; ties share the gradient."""
    leaves = _leaves("pmax", x, axis)
    for i, leaf in enumerate(leaves.tensors):
        if leaf.is_complex() or leaf.dtype in OPAQUE:
            raise TypeError(
                f"pmax: {leaves.name(i)} is {leaf.dtype}, which has no order; pass real numbers"
            )
    return leaves.rebuild(leaves.send(_maximum, leaves.tensors))


def _maximum(group: Group, x: Tensor) -> Tensor:
    values = cast(x, computable(x.dtype))
    if x.dtype == torch.uint64:  # Its upper half has wrapped around to below zero.
        return (group.max(values ^ _SIGN_BIT) ^ _SIGN_BIT).to(x.dtype)
    return cast(group.max(values), x.dtype)


def shard(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Keep this rank's piece of a replicated value, cut along ``dim``. Backward is ``unshard``."""
    leaves = _leaves("shard", x, axis)
    return leaves.rebuild(leaves.send(lambda g, x: g.pick(x), _cut(leaves, dim), leading=1))


def unshard(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Join the ranks' pieces along ``dim`` into a replicated value. Backward is ``shard``."""
    leaves = _leaves("unshard", x, axis)
    dims = _dims(leaves, dim)
    return _join(leaves, leaves.send(lambda group, x: group.stack(x), leaves.tensors), dims)


def all_gather(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Join the ranks' pieces along ``dim``, for each rank to use in its own way.

    The values are those of ``unshard``, but they are varying: backward is ``psum_scatter``.
    """
    leaves = _leaves("all_gather", x, axis)
    dims = _dims(leaves, dim)
    return _join(leaves, leaves.send(lambda group, x: group.gather(x), leaves.tensors), dims)


def psum_scatter(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """This rank's piece, along ``dim``, of the sum over the ranks. Backward is ``all_gather``."""
    leaves = _summands("psum_scatter", x, axis)
    return leaves.rebuild(leaves.send(lambda g, x: g.scatter(x), _cut(leaves, dim), leading=1))


def all_to_all(
    x: Tree, axis: Axis, *, split_dim: int, concat_dim: int, hierarchical: bool = False
) -> Tree:
    """Send piece ``j`` of ``split_dim`` to rank ``j``, and join what arrives along ``concat_dim``.

    Args:
        hierarchical: Exchange along each axis of a tuple in turn, the last first. For
            ``("host", "gpu")`` that sends fewer and larger messages between hosts. The result
            has the same bits.
    """
    leaves = _leaves("all_to_all", x, axis)
    dims = _dims(leaves, concat_dim)

    def exchange(group: Group, pieces: Tensor) -> Tensor:
        return start_exchange(group, pieces, hierarchical, False)()

    return _join(leaves, leaves.send(exchange, _cut(leaves, split_dim), leading=1), dims)


def start_exchange(group: Group, pieces: Tensor, hierarchical: bool, overlap: bool) -> Later:
    """Begin ``group.exchange``. Of several stages, only the last can overlap other work."""
    if not hierarchical:
        return start(group, pieces, None, None, overlap=overlap)
    shape, stages = pieces.shape, [group_of("all_to_all", axis) for axis in group.axes]
    grid = pieces.reshape(*group.sizes, *shape[1:])
    for dim in range(len(stages) - 1, 0, -1):
        grid = stages[dim].exchange(grid.movedim(dim, 0)).movedim(0, dim)
    arrive = start(stages[0], grid, None, None, overlap=overlap)
    return lambda: arrive().reshape(shape)


def ppermute(x: Tree, axis: Axis, pairs: Iterable[tuple[int, int]]) -> Tree:
    """Send ``x`` from one rank to another for each ``(source, target)`` in ``pairs``.

    A rank sends at most once and receives at most once. One that receives nothing gets zeros.
    """
    leaves = _leaves("ppermute", x, axis)
    n = leaves.group.size
    sources = [-1] * n
    for source, target in pairs:
        if not (0 <= source < n and 0 <= target < n):
            raise ValueError(
                f"ppermute: the pair {source, target} is outside mesh axis {leaves.group.name} "
                f"of size {n}"
            )
        if source in sources or sources[target] >= 0:
            raise ValueError(f"ppermute: the pair {source, target} repeats a source or a target")
        sources[target] = source
    return leaves.rebuild(leaves.send(lambda group, x: group.permute(x, sources), leaves.tensors))


def _leaves(who: str, x: Tree, axis: Axis) -> Leaves:
    return Leaves(who, x, group_of(who, axis))


def _summands(who: str, x: Tree, axis: Axis) -> Leaves:
    leaves = _leaves(who, x, axis)
    for i, leaf in enumerate(leaves.tensors):
        is_tiny = leaf.is_floating_point() and leaf.element_size() == 1
        if leaf.dtype == torch.bool or is_tiny or leaf.dtype in OPAQUE:
            raise TypeError(
                f"{who}: {leaves.name(i)} is {leaf.dtype}, too narrow to hold a sum; "
                "convert it to int32 or float32"
            )
    return leaves


def _dims(leaves: Leaves, dim: int) -> list[int]:
    for i, x in enumerate(leaves.tensors):
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(
                f"{leaves.who}: {leaves.name(i)} has shape {list(x.shape)}, with no dimension {dim}"
            )
    return [dim % x.ndim for x in leaves.tensors]


def _cut(leaves: Leaves, dim: int) -> list[Tensor]:
    """Each leaf as ``[n, ...]``, a row for each rank's piece of ``dim``."""
    n, pieces = leaves.group.size, []
    for i, (x, d) in enumerate(zip(leaves.tensors, _dims(leaves, dim), strict=True)):
        if x.shape[d] % n:
            raise indivisible(leaves.who, leaves.name(i), x.shape[d], d, leaves.group.axes, n)
        pieces.append(x.reshape(*x.shape[:d], n, x.shape[d] // n, *x.shape[d + 1 :]).movedim(d, 0))
    return pieces


def _join(leaves: Leaves, pieces: list[Tensor], dims: list[int]) -> Tree:
    pairs = zip(pieces, dims, strict=True)
    return leaves.rebuild([x.movedim(0, dim).flatten(dim, dim + 1) for x, dim in pairs])
