"""``shard_map``, and the conversions between whole values and what one process holds of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import is_differentiable
from puremoe.pure import internals, tracking
from puremoe.pure.assertion import gradient_provided
from puremoe.pure.sharding.mesh import Mesh, call_on_shards
from puremoe.pure.sharding.process import ProcessMesh
from puremoe.pure.tracking import Axes
from puremoe.pure.tree import Tree
from puremoe.transforms.sharding.placed import (
    Placed,
    parameter_names,
    place_arguments,
    require_mesh,
)


def shard_map(
    f: Callable[..., Tree],
    mesh: Mesh,
    *,
    in_specs: Tree,
    out_specs: Tree,
    local: bool = False,
    check_replicated: bool = True,
) -> Callable[..., Tree]:
    """Run ``f`` on every rank of ``mesh``, on that rank's shards of the arguments.

    Args:
        f: A function of pytrees, which may call collectives along the mesh's axes.
        in_specs: A tuple with the specs of each argument, or specs for all of them. One ``P`` may
            stand for a whole subtree. Leaves that are not tensors pass through as they are.
        out_specs: The specs of the result.
        local: Take and return only what this process holds (see ``to_local``), so that no rank
            ever needs a whole value. Otherwise every process passes the same whole values, and
            gets whole values back.
        check_replicated: On real ranks, compare the copies of each replicated result, of the
            gradient of each replicated argument and, on the first call, of the arguments, and
            raise if they differ. That takes a small message and a wait for the device for each. A
            simulated mesh always knows, for free.

    >>> from puremoe import P, psum, simulated_mesh
    >>> total = shard_map(
    ...     lambda x: psum(x.sum(), "dp"), simulated_mesh(dp=2), in_specs=P("dp"), out_specs=P()
    ... )
    >>> total(torch.arange(4))
    tensor(6)
    """
    require_mesh("shard_map", mesh)
    names = parameter_names(f)
    whole = not (local and isinstance(mesh, ProcessMesh))
    calls: list[None] = []

    def watch_gradient(x: Tensor, axes: Axes, name: str) -> Tensor:
        if not (isinstance(mesh, ProcessMesh) and _may_get_gradient(x)):
            return x
        return mesh.replicated_gradient(x, axes, f"shard_map: the gradient of {name}")

    def check_result(x: Tensor, axes: Axes, name: str) -> Tensor:
        # What is known to vary is compared at least once. It may be equal, as all_gather's is.
        compare = check_replicated or _varies(x, axes)
        return mesh.replicated(x, axes, f"shard_map: {name}", compare=compare)

    def on_each_rank(arguments: Placed, is_first: bool) -> Tree:
        arguments.mark(whole=whole)
        if not whole and not torch.compiler.is_compiling():
            tracking.mark_gradients(arguments.leaves)
        if check_replicated:
            arguments.on_copies(watch_gradient)
        if whole:
            arguments.shard()
        returned = [call_on_shards(arguments.parts(), f, *arguments.trees())]
        result = tracking.untracked(Placed, "shard_map", mesh, returned, [out_specs], ["result"])
        _guard_gradients(result)
        if whole:
            result.unshard()
        else:
            result.lift()
        if check_replicated or is_first:  # On a simulated mesh every call is like the first.
            result.on_copies(check_result)
        result.mark(whole=whole)
        return result.trees()[0]

    def mapped(*args: Any) -> Tree:
        arguments = place_arguments("shard_map", mesh, args, in_specs, names)
        is_first = torch.compiler.is_dynamo_compiling() or not calls

        def run() -> Tree:
            return mesh.run(lambda: on_each_rank(arguments, is_first), arguments.device())

        if not (is_first and isinstance(mesh, ProcessMesh)):
            return run()
        same = arguments.copies(whole=whole) if check_replicated else []
        return mesh.first_call(calls, run, same)

    return mapped


def to_local(x: Tree, mesh: Mesh, specs: Tree) -> Tree:
    """What this process holds of the whole values ``x``. Nothing is communicated.

    On a process mesh that is one rank's shards. A simulated mesh holds the shards of all ranks,
    which are the whole values; so the same program runs on both.
    """
    placed = Placed("to_local", mesh, [x], [specs], ["x"])
    if isinstance(mesh, ProcessMesh):
        for step in partial(placed.mark, whole=True), placed.shard, placed.mark:
            mesh.run(step, None)
    return placed.trees()[0]


def to_whole(x: Tree, mesh: Mesh, specs: Tree) -> Tree:
    """The whole values, on every process, from what each one holds. It undoes ``to_local``."""
    placed = Placed("to_whole", mesh, [x], [specs], ["x"])
    if isinstance(mesh, ProcessMesh):
        for step in placed.mark, placed.unshard, partial(placed.mark, whole=True):
            mesh.run(step, None)
    return placed.trees()[0]


def _guard_gradients(result: Placed) -> None:
    places = [i for i, x in enumerate(result.leaves) if isinstance(x, Tensor)]
    found = tracking.axes_with([result.leaves[i] for i in places], tracking.UNLIFTED)
    for i, axes in zip(places, found, strict=True):
        if axes:
            problem = tracking.UNSEEN_MEETING.format(axes=" x ".join([f'"{a}"' for a in axes]))
            never = result.leaves[i].new_zeros((), dtype=torch.bool)
            result.leaves[i] = gradient_provided(result.leaves[i], never, f"shard_map: {problem}")


def _varies(x: Tensor, axes: Axes) -> bool:
    return any(axis in axes for axis in tracking.axes_with([x], tracking.VARIES)[0])


def _may_get_gradient(x: Tensor) -> bool:
    # requires_grad is False under vmap while an outer transform records, or if only a tangent is.
    hidden = (internals.transforms_active() or internals.in_forward_mode()) and is_differentiable(x)
    return torch.is_grad_enabled() and (x.requires_grad or hidden)
