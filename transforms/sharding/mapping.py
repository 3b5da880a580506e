"""``shard_map``, and the conversions between whole values and what one process holds of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.process import ProcessMesh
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
        check_replicated: On real ranks, compare the copies of each replicated result, and of the
            gradient of each replicated argument, and raise if they differ. That takes a small
            message and a wait for the device for each. A simulated mesh always knows, for free.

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

    def watch_gradient(x: Tensor, axes: tuple[str, ...], name: str) -> Tensor:
        if not (check_replicated and isinstance(mesh, ProcessMesh) and _may_get_gradient(x)):
            return x
        return mesh.replicated_gradient(x, axes, f"shard_map: the gradient of {name}")

    def check_result(x: Tensor, axes: tuple[str, ...], name: str) -> Tensor:
        return mesh.replicated(x, axes, f"shard_map: {name}", compare=check_replicated)

    def mapped(*args: Any) -> Tree:
        arguments = place_arguments("shard_map", mesh, args, in_specs, names)

        def on_each_rank() -> Tree:
            if not whole:
                arguments.mark()
            arguments.on_copies(watch_gradient)
            if whole:
                arguments.shard()
            result = Placed("shard_map", mesh, [f(*arguments.trees())], [out_specs], ["result"])
            if whole:
                result.unshard()
            result.on_copies(check_result)
            if not whole:  # An argument that is returned under another spec stays what it was.
                result.mark(overwrite=False)
            return result.trees()[0]

        return mesh.run(on_each_rank, arguments.device())

    return mapped


def to_local(x: Tree, mesh: Mesh, specs: Tree) -> Tree:
    """What this process holds of the whole values ``x``. Nothing is communicated.

    On a process mesh that is one rank's shards. A simulated mesh holds the shards of all ranks,
    which are the whole values; so the same program runs on both.
    """
    placed = Placed("to_local", mesh, [x], [specs], ["x"])
    if isinstance(mesh, ProcessMesh):
        mesh.run(placed.shard, None)
        placed.mark()
    return placed.trees()[0]


def to_whole(x: Tree, mesh: Mesh, specs: Tree) -> Tree:
    """The whole values, on every process, from what each one holds. It undoes ``to_local``."""
    placed = Placed("to_whole", mesh, [x], [specs], ["x"])
    if isinstance(mesh, ProcessMesh):
        mesh.run(placed.unshard, None)
    return placed.trees()[0]


def _may_get_gradient(x: Tensor) -> bool:
    # Under vmap, requires_grad is False even while an outer transform records.
    hidden = internals.transforms_active() and (x.is_floating_point() or x.is_complex())
    return torch.is_grad_enabled() and (x.requires_grad or hidden)
