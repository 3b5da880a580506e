"""Collectives on pytrees, for functions that ``shard_map`` runs.

Along an axis a value is either *replicated*, one value of which each rank has a copy, or *varying*,
one value for each rank. A replicated value counts once in a gradient. ``psum``, ``pmean``, ``pmax``
and ``unshard`` give replicated values, and the other collectives varying ones.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, is_differentiable, widest
from puremoe.kernels.runtime.communication import OPAQUE, computable
from puremoe.pure import tracking, tree
from puremoe.pure.sharding.mesh import Axis, Group, Later, group_of
from puremoe.pure.sharding.overlap import start
from puremoe.pure.sharding.packing import Leaves, Reshape
from puremoe.pure.sharding.specs import indivisible
from puremoe.pure.tracking import CUT, POOLED, SUMMED, VARIES, WHOLE, Axes
from puremoe.pure.tree import Tree

_SIGN_BIT = -(2**63)
_PIECE = VARIES | CUT


def axis_size(axis: Axis) -> int:
    """The number of ranks along ``axis``."""
    return group_of("axis_size", axis).size


def axis_index(axis: Axis) -> Tensor:
    """This rank's position along ``axis``, an int64 scalar."""
    return group_of("axis_index", axis).index()


def psum(x: Tree, axis: Axis) -> Tree:
    """The sum over the ranks of ``axis``, replicated. Its backward is ``pvary``."""
    leaves = _summands("psum", x, axis)
    return leaves.rebuild(leaves.send(lambda group, x: group.sum(x), WHOLE))


def pooled_sum(x: Tree, axes: Axes) -> Tree:
    """A ``psum`` that the user has not asked for, and so may try to repeat."""
    total = tracking.untracked(psum, x, axes)
    tracking.add(tree.leaves(total), axes, POOLED)
    return total


def pvary(x: Tree, axis: Axis) -> Tree:
    """Give each rank its own copy of a replicated value. Its backward is ``psum``.

    ``shard_map`` inserts one wherever a replicated value meets a varying one, and a second changes
    nothing. Write it before ``grad`` to get each rank's share of a gradient, or on a whole tree to
    have the gradients of its small leaves travel together.
    """
    leaves = Leaves("pvary", x, group_of("pvary", axis))
    pairs = zip(_varied(leaves), leaves.tensors, strict=True)
    return leaves.rebuild([y.clone() if y is x else y for y, x in pairs])


def vary(tensors: list[Tensor], axes: Axes) -> list[Tensor]:
    """``pvary``, with no copy of what varies already."""
    if not axes:
        return tensors
    return tracking.untracked(lambda: _varied(Leaves("pvary", tensors, group_of("pvary", axes))))


def _varied(leaves: Leaves) -> list[Tensor]:
    results, lacking = list(leaves.tensors), tracking.lacking(leaves.tensors, leaves.group.axes)
    for axes in dict.fromkeys(lacking):
        if axes:
            members = [i for i, its in enumerate(lacking) if its == axes]
            some = leaves.only(members, group_of("pvary", axes))
            varied = some.send(lambda group, x: group.vary(x), VARIES)
            for i, y in zip(members, varied, strict=True):
                results[i] = y
    return results


def pmean(x: Tree, axis: Axis) -> Tree:
    """The mean over the ranks of ``axis``, replicated."""
    leaves = _summands("pmean", x, axis)
    n, given = leaves.group.size, leaves.tensors
    means = leaves.send(
        lambda group, x: group.sum(x),
        WHOLE,
        before=lambda _, x: _term(x, n),
        after=lambda i, total: _mean(total, given[i], n),
    )
    return leaves.rebuild(means)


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
    return not is_differentiable(x)


def pmax(x: Tree, axis: Axis) -> Tree:
    """The maximum over the ranks of ``axis``, replicated. A NaN wins; ties share the gradient."""
    leaves = _leaves("pmax", x, axis)
    for i, leaf in enumerate(leaves.tensors):
        if leaf.is_complex() or leaf.dtype in OPAQUE:
            raise TypeError(
                f"pmax: {leaves.name(i)} is {leaf.dtype}, which has no order; pass real numbers"
            )
    return leaves.rebuild(leaves.send(_maximum, WHOLE))


def _maximum(group: Group, x: Tensor) -> Tensor:
    values = cast(x, computable(x.dtype))
    if x.dtype == torch.uint64:  # Its upper half has wrapped around to below zero.
        return (group.max(values ^ _SIGN_BIT) ^ _SIGN_BIT).to(x.dtype)
    return cast(group.max(values), x.dtype)


def shard(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Keep this rank's piece of a replicated value, cut along ``dim``. Backward is ``unshard``."""
    leaves = Leaves("shard", x, group_of("shard", axis))
    group, cut, results = leaves.group, _cut(leaves, dim), list(leaves.tensors)
    varies = [bool(set(its) & set(group.axes)) for its in tracking.axes_with(results, VARIES)]
    whole = [i for i, on in enumerate(varies) if not on]
    pieces = leaves.only(whole, group).send(
        lambda group, x: group.pick(x), _PIECE, before=lambda i, x: cut(whole[i], x), leading=1
    )
    for i, y in zip(whole, pieces, strict=True):
        results[i] = y
    for i in [i for i, on in enumerate(varies) if on]:  # Each rank cuts its own, and sends nothing.
        (own,) = tracking.lift([results[i]], group.axes, "the operand of shard")
        results[i] = cut(i, own).index_select(0, group.index().to(own.device)[None])[0]
        tracking.sent([results[i]], [own], group.axes, _PIECE)
    return leaves.rebuild(results)


def unshard(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Join the ranks' pieces along ``dim`` into a replicated value. Backward is ``shard``."""
    leaves = _leaves("unshard", x, axis)
    return leaves.rebuild(leaves.send(lambda g, x: g.stack(x), WHOLE, after=_join(leaves, dim)))


def all_gather(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """Join the ranks' pieces along ``dim``, for each rank to use in its own way.

    The values are those of ``unshard``, but they are varying: backward is ``psum_scatter``.
    """
    leaves = _leaves("all_gather", x, axis)
    return leaves.rebuild(leaves.send(lambda g, x: g.gather(x), VARIES, after=_join(leaves, dim)))


def psum_scatter(x: Tree, axis: Axis, *, dim: int) -> Tree:
    """This rank's piece, along ``dim``, of the sum over the ranks. Backward is ``all_gather``."""
    leaves = _summands("psum_scatter", x, axis)
    cut = _cut(leaves, dim)
    return leaves.rebuild(leaves.send(lambda g, x: g.scatter(x), _PIECE, before=cut, leading=1))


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
    join, cut = _join(leaves, concat_dim), _cut(leaves, split_dim)

    def exchange(group: Group, pieces: Tensor) -> Tensor:
        return start_exchange(group, pieces, hierarchical, False)()

    return leaves.rebuild(leaves.send(exchange, _PIECE, before=cut, after=join, leading=1))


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
    return leaves.rebuild(leaves.send(lambda group, x: group.permute(x, sources), 0))


def _leaves(who: str, x: Tree, axis: Axis) -> Leaves:
    return Leaves(who, x, group_of(who, axis)).lift()


def _summands(who: str, x: Tree, axis: Axis) -> Leaves:
    leaves = Leaves(who, x, group_of(who, axis))
    _refuse_summed(leaves, SUMMED, "a gradient")
    if who != "pmean":
        _refuse_summed(leaves, POOLED, "a norm, a loss or a count")
    for i, leaf in enumerate(leaves.tensors):
        is_tiny = leaf.is_floating_point() and leaf.element_size() == 1
        if leaf.dtype == torch.bool or is_tiny or leaf.dtype in OPAQUE:
            raise TypeError(
                f"{who}: {leaves.name(i)} is {leaf.dtype}, too narrow to hold a sum; "
                "convert it to int32 or float32"
            )
    return leaves.lift()


def _refuse_summed(leaves: Leaves, kind: int, what: str) -> None:
    for i, axes in enumerate(tracking.axes_with(leaves.tensors, kind, VARIES)):
        for axis in axes:
            if axis in leaves.group.axes:
                raise ValueError(
                    f"{leaves.who}: {leaves.name(i)} comes from {what} that already covers all "
                    f'ranks of mesh axis "{axis}". Leave the {leaves.who} out.'
                )


def _dims(leaves: Leaves, dim: int) -> list[int]:
    for i, x in enumerate(leaves.tensors):
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(
                f"{leaves.who}: {leaves.name(i)} has shape {list(x.shape)}, with no dimension {dim}"
            )
    return [dim % x.ndim for x in leaves.tensors]


def _cut(leaves: Leaves, dim: int) -> Reshape:
    """Makes a leaf ``[n, ...]``, with a row for each rank's piece of ``dim``."""
    n, dims = leaves.group.size, _dims(leaves, dim)
    for i, (x, d) in enumerate(zip(leaves.tensors, dims, strict=True)):
        if x.shape[d] % n:
            raise indivisible(leaves.who, leaves.name(i), x.shape[d], d, leaves.group.axes, n)

    def cut(i: int, x: Tensor) -> Tensor:
        d = dims[i]
        return x.reshape(*x.shape[:d], n, x.shape[d] // n, *x.shape[d + 1 :]).movedim(d, 0)

    return cut


def _join(leaves: Leaves, dim: int) -> Reshape:
    dims = _dims(leaves, dim)
    return lambda i, pieces: pieces.movedim(0, dims[i]).flatten(dims[i], dims[i] + 1)
