"""Conversion to and from ``DTensor``, whose module is slow to import and so is loaded on use."""

from typing import Any

from torch import Tensor

from puremoe.pure import tree
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.process import ProcessMesh
from puremoe.pure.sharding.resharding import reshard
from puremoe.pure.sharding.specs import P, indivisible, refuse_parts
from puremoe.pure.tree import Tree
from puremoe.transforms.sharding.placed import Placed


def to_dtensor(x: Tree, mesh: Mesh, specs: Tree) -> Tree:
    """This rank's shards as DTensors on ``mesh.device_mesh``, in the same memory.

    DTensor cuts a dimension by several axes only in the mesh's order. A leaf whose spec has them
    in another is resharded to that order, so every rank must make the call.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    ranks = _require_processes("to_dtensor", mesh)
    placed = Placed("to_dtensor", mesh, [x], [specs], ["x"])
    for name, spec in zip(placed.names, placed.specs, strict=True):
        refuse_parts("to_dtensor", name, spec)

    def convert(shards: Tensor, spec: P) -> Tensor:
        ordered = P(*(tuple(a for a in mesh.shape if a in axes) for axes in spec.dims))
        shards = mesh.run(lambda: reshard(shards, spec, ordered), None)
        cuts = {axis: Shard(dim) for dim, axes in enumerate(spec.dims) for axis in axes}
        placements = [cuts.get(axis, Replicate()) for axis in mesh.shape]
        return DTensor.from_local(shards, ranks.device_mesh, placements)

    pairs = zip(placed.leaves, placed.specs, strict=True)
    placed.leaves = [convert(x, spec) if isinstance(x, Tensor) else x for x, spec in pairs]
    return placed.trees()[0]


def from_dtensor(x: Tree, mesh: Mesh) -> tuple[Tree, Tree]:
    """This rank's shards of DTensors on ``mesh``, and their specs.

    Partial sums are completed. Leaves that are not DTensors count as replicated.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    device_mesh = _require_processes("from_dtensor", mesh).device_mesh

    def convert(x: Any, name: str) -> tuple[Any, P]:
        if not isinstance(x, DTensor):
            return x, P()
        names = x.device_mesh.mesh_dim_names or ()
        known = names and all(axis in mesh.shape for axis in names)
        if not known or not _same_ranks(x.device_mesh, device_mesh):
            raise ValueError(f"from_dtensor: {name} is on {x.device_mesh}, not on {device_mesh}")
        placements = [p if type(p) is Shard else Replicate() for p in x.placements]
        dims: list[tuple[str, ...]] = [()] * x.ndim
        pieces = [1] * x.ndim
        for axis, placement in zip(names, placements, strict=True):
            if isinstance(placement, Shard):
                dims[placement.dim] += (axis,)
                pieces[placement.dim] *= mesh.shape[axis]
        for dim, n in enumerate(pieces):
            if x.shape[dim] % n:
                raise indivisible("from_dtensor", name, x.shape[dim], dim, dims[dim], n)
        return x.redistribute(placements=placements).to_local(), P(*dims)

    leaves, structure = tree.flatten(x)
    pairs = [convert(*pair) for pair in zip(leaves, tree.paths(x, "x"), strict=True)]
    shards, specs = (tree.unflatten(structure, [pair[i] for pair in pairs]) for i in (0, 1))
    placed = Placed("from_dtensor", mesh, [shards], [specs], ["x"])
    mesh.run(placed.mark, None)
    return placed.trees()[0], specs


def _same_ranks(part: Any, whole: Any) -> bool:
    """Whether the ``DeviceMesh`` ``part`` is this rank's slice of ``whole``, or all of it."""
    names, place = whole.mesh_dim_names, whole.get_coordinate()
    kept = [name for name in names if name in part.mesh_dim_names]
    index = tuple(slice(None) if name in kept else i for name, i in zip(names, place, strict=True))
    ranks = whole.mesh[index].permute([kept.index(name) for name in part.mesh_dim_names])
    return ranks.tolist() == part.mesh.tolist()


def _require_processes(who: str, mesh: Mesh) -> ProcessMesh:
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"{who}: a DTensor lives on a process_mesh, not on {mesh}")
    return mesh
