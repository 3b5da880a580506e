"""Which tensors are one real rank's shards, for what is called outside ``shard_map``.

A mark lies on the memory, so it outlasts ``detach``, ``nn.Parameter`` and a donated step.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from puremoe.pure import internals
from puremoe.pure.sharding.mesh import Mesh, frames

Axes = tuple[str, ...]


class Mark(NamedTuple):
    mesh: Mesh
    axes: Axes  # Those that cut the whole value.


# Within a storage by extent, since one flat buffer may hold leaves that are cut differently.
_marks: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], Mark]] = WeakKeyDictionary()


def mark(x: Any, mesh: Mesh, axes: Iterable[str]) -> None:
    if not torch.compiler.is_compiling() and (place := _place(x)):
        cutting = tuple(sorted(axis for axis in axes if mesh.shape[axis] > 1))
        _marks.setdefault(place[0], {})[place[1]] = Mark(mesh, cutting)


def mark_of(x: Any) -> Mark | None:
    if torch.compiler.is_compiling() or not _marks or not (place := _place(x)):
        return None
    return _marks.get(place[0], {}).get(place[1])


def known_cuts(caller: str, *columns: Sequence[Any]) -> tuple[Mesh, list[Axes]] | None:
    """The mesh and each leaf's axes, by the first column that knows, if any leaf is a shard.

    Inside ``shard_map`` it is ``None``: there, only specs say how leaves are cut.
    """
    if frames() or torch.compiler.is_compiling() or not _marks:
        return None
    found = [next(filter(None, map(mark_of, row)), None) for row in zip(*columns, strict=True)]
    meshes = {x.mesh for x in found if x and x.axes}
    if len(meshes) > 1:
        raise ValueError(
            f"{caller}: the leaves are shards on different meshes; pass one's at a time"
        )
    return (meshes.pop(), [x.axes if x else () for x in found]) if meshes else None


def _place(x: Any) -> tuple[UntypedStorage, tuple[int, int]] | None:
    x = internals.unwrapped(x) if isinstance(x, Tensor) else x
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
        return None
    return x.untyped_storage(), (int(x.storage_offset()), x.numel())
