"""Parameters that rest in shards, and are whole only while their block runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import internals, tracking, tree
from puremoe.pure.sharding.ahead import Ahead
from puremoe.pure.sharding.collectives import all_gather, unshard, vary
from puremoe.pure.sharding.mesh import Axis, Mesh, axis_names, frames, group_of
from puremoe.pure.sharding.specs import P, check_spec, finer, leaf_names, leaf_specs, regroup
from puremoe.pure.sharding.transport import ProcessGroup
from puremoe.pure.tracking import VARIES, WHOLE, Axes
from puremoe.pure.tracking.buckets import SMALL_BYTES
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import check_callable, take_tensors
from puremoe.transforms.recompute import remat
from puremoe.transforms.sharding.placed import Placed

_WHO = "gathered"

Cut = tuple[int, Axes]  # A dimension, and the axes to gather it along.


def shard_specs(params: Tree, mesh: Mesh, axis: Axis, *, specs: Tree = None) -> Tree:
    """Specs that cut every leaf along ``axis``, for ``gathered``.

    A leaf is cut in the first dimension that the axis divides, and by preference in one that is not
    cut yet. If there is none, every rank keeps the leaf whole.

    Args:
        params: Whole values. Only their shapes count, so they may be on the meta device.
        specs: Cuts that the leaves already have, such as ``moe_specs``.

    >>> from puremoe import simulated_mesh
    >>> shard_specs({"w": torch.ones(6, 8), "b": torch.ones(6)}, simulated_mesh(dp=4), "dp")
    {'w': P(None, "dp"), 'b': P()}
    """
    placed = Placed("shard_specs", mesh, [params], [specs], ["params"])
    axes = axis_names("shard_specs", axis)
    for name in axes:
        if name not in mesh.shape:
            raise ValueError(f'shard_specs: there is no axis "{name}" in {mesh}')

    def cut(x: Any, spec: P) -> P:
        free, shape = tuple([a for a in axes if a not in spec.axes]), getattr(x, "shape", ())
        pieces = [placed.pieces(names) for names in spec.dims] + [1] * len(shape)
        for dim in sorted(range(len(shape)), key=lambda dim: pieces[dim] > 1):
            if shape[dim] % (pieces[dim] * spec.parts.get(dim, 1) * placed.pieces(free)) == 0:
                return finer(spec, dim, free)
        return spec

    return tree.unflatten(placed.structure, map(cut, placed.leaves, placed.specs))[0]


def gathered(
    f: Callable[..., Tree],
    specs: Tree,
    axis: Axis,
    *,
    order: Sequence[Tree] = (),
    recompute: bool = True,
) -> Callable[..., Tree]:
    """Let ``f(params, *args)`` be called with shards of ``params``, inside ``shard_map``.

    The parameters are gathered for the call and dropped after it. The backward pass gathers them
    again, runs ``f`` again as ``remat`` does, and leaves each rank its shard of their gradient.

    Args:
        f: A pure function, as for ``remat``.
        specs: Those of ``params``, as from ``shard_specs``.
        axis: The axes to gather along. Cuts along any others stay.
        order: The shards of all the blocks, in the order in which they will be passed. While one
            block runs, in either pass, the next one's are then on their way.
        recompute: If ``False``, keep the whole parameters and the activations for the backward
            pass. That suits a call within ``remat`` or ``pipeline``, which recompute anyway.

    >>> from puremoe import shard_map, simulated_mesh
    >>> layer = gathered(lambda w, x: x @ w, P("dp"), "dp")
    >>> mapped = shard_map(layer, simulated_mesh(dp=2), in_specs=P("dp"), out_specs=P("dp"))
    >>> mapped(torch.eye(2), torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    check_callable(_WHO, f)
    axes = axis_names(_WHO, axis)
    # A compiler would reuse the buffer of a gather that it took for finished.
    queue = _Queue(order, specs, axes) if order and not torch.compiler.is_compiling() else None

    def on_shards(shards: Tree, *args: Any, **kwargs: Any) -> Tree:
        cuts = _cuts(shards, specs, axes)
        others = take_tensors((args, list(kwargs.values())))[0]
        varying = [name for its in tracking.axes_with(others, VARIES) for name in its]
        used_apart = tuple([name for name in axes if name in varying])
        look_ahead = queue.after(shards) if queue and not torch.compiler.is_compiling() else None

        def whole(shards: Tree, *args: Any, **kwargs: Any) -> Tree:
            params = _joined(shards, specs, cuts, used_apart)
            if look_ahead is not None:
                look_ahead()
            return f(params, *args, **kwargs)

        return (remat(whole) if recompute else whole)(shards, *args, **kwargs)

    return on_shards


def _cuts(shards: Tree, specs: Tree, axes: Axes) -> list[list[Cut]]:
    """What there is to gather of each leaf."""
    group_of(_WHO, axes)  # For its errors.
    sizes = {name: n for frame in frames() for name, n in frame.mesh.shape.items()}
    rows = tree.leaves(shards), leaf_specs(_WHO, specs, shards, "params")
    found: list[list[Cut]] = []
    for name, x, spec in zip(leaf_names(shards, "params"), *rows, strict=True):
        check_spec(_WHO, name, x, spec, sizes)
        found.append([])
        for dim, names in enumerate(spec.dims):
            wide = tuple([a for a in names if sizes[a] > 1])
            if not (ours := tuple([a for a in wide if a in axes])):
                continue
            if ours != wide[-len(ours) :]:
                raise ValueError(
                    f"{_WHO}: {name} has spec {spec}, and only the last axes that cut a dimension "
                    f"can be gathered, which {ours} are not"
                )
            if any(a in ours for a in tracking.axes_with([x], WHOLE, VARIES)[0]):
                raise ValueError(
                    f"{_WHO}: {name} has spec {spec}, but is whole already. Give shard_map the "
                    "same specs."
                )
            found[-1].append((dim, ours))
    return found


def _joined(shards: Tree, specs: Tree, cuts: list[list[Cut]], used_apart: Axes) -> Tree:
    """The whole parameters. Along ``used_apart`` each rank has data of its own for them."""
    leaves, structure = tree.flatten(shards)
    parts = [spec.parts for spec in leaf_specs(_WHO, specs, shards, "params")]
    for cut in sorted({cut for its in cuts for cut in its}):
        (dim, axes), members = cut, [i for i, its in enumerate(cuts) if cut in its]
        pieces = [leaves[i] for i in members]
        tracking.assume(pieces, [axes] * len(pieces))
        # With the same data on all ranks, the sum in all_gather's backward would count it n times.
        join = all_gather if all(name in used_apart for name in axes) else unshard
        ranks = group_of(_WHO, axes).size
        for i, x in zip(members, join(pieces, axes, dim=dim), strict=True):
            leaves[i] = regroup(x, dim, ranks, parts[i].get(dim, 1))
    # The gradients of leaves that rest whole are summed like the others, and in one message.
    tensors, template = take_tensors(tree.unflatten(structure, leaves))
    return template.fill(vary(tensors, used_apart))


class _Queue:
    """The blocks' shards in the order of the forward pass, by which to gather ahead."""

    def __init__(self, order: Sequence[Tree], specs: Tree, axes: Axes) -> None:
        self.order, self.specs, self.axes, self.ahead = list(order), specs, axes, Ahead()
        self.places = {_identity(shards): i for i, shards in enumerate(self.order)}

    def after(self, shards: Tree) -> Callable[[], None] | None:
        """What to call in each run of this block, once it has its own parameters."""
        place, first_pass = self.places.get(_identity(shards)), internals.backward_pass()
        if place is None:
            return None
        following, preceding = self._early(place + 1), self._early(place - 1)
        ahead = self.ahead

        def look_ahead() -> None:
            is_backward = internals.backward_pass() not in (first_pass, -1)
            ahead.set_off(preceding if is_backward else following)
            if is_backward:  # It may end before it reaches that block.
                internals.after_backward_pass(ahead.discard)

        return look_ahead

    def _early(self, place: int) -> list[tuple[Tensor, str]]:
        """The leaves of a block that travel alone and as they are, with their channels."""
        if not 0 <= place < len(self.order):
            return []
        shards, found = self.order[place], []
        for x, cuts in zip(tree.leaves(shards), _cuts(shards, self.specs, self.axes), strict=True):
            if cuts and isinstance(group := group_of(_WHO, cuts[0][1]), ProcessGroup):
                plain = internals.unwrapped(x)
                # An inference tensor would not show that it had been written to in between.
                is_usual = internals.has_values(plain) and not plain.is_inference()
                if is_usual and not internals.is_mapped(x) and plain.nbytes > SMALL_BYTES:
                    found.append((plain, group.address))
        return found


def _identity(shards: Tree) -> tuple[int, ...]:
    return tuple([id(internals.unwrapped(x)) for x in take_tensors(shards)[0]])
