"""One process's share of a tree: where its tensors lie in the whole, and keeping in step."""

import builtins
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puremoe.arrays import as_tensor
from puremoe.checkpoint.values import is_value
from puremoe.pure import internals, tracking, tree
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.process import ProcessMesh, mesh_of_shards
from puremoe.pure.sharding.simulated import simulated_mesh
from puremoe.pure.sharding.specs import P, known_spec, leaf_specs
from puremoe.pure.tree import Tree
from puremoe.transforms.sharding.placed import Placed

ARRAYS = (np.ndarray, np.generic)


class Block(NamedTuple):
    """A box of entries, which lies at ``start`` in the whole tensor and at ``local`` in a shard."""

    start: list[int]
    local: list[int]
    shape: list[int]


def window(x: Tensor, start: list[int], shape: list[int]) -> Tensor:
    return x[tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))]


class Leaf(NamedTuple):
    """What this process holds of one leaf.

    Attributes:
        name: Its name in the checkpoint, which is its path in the tree.
        value: A tensor, or what ``is_value`` accepts.
        cuts: For each dimension: the number of parts, the pieces in each, and which is held here.
        copy: Which of the ranks that hold these same entries this one is.
    """

    name: str
    value: Any
    cuts: list[tuple[int, int, int]]
    copy: int

    @property
    def whole_shape(self) -> list[int]:
        return [n * cut[1] for n, cut in zip(self.value.shape, self.cuts, strict=True)]

    def blocks(self) -> Iterator[Block]:
        shape = [n // cut[0] for n, cut in zip(self.value.shape, self.cuts, strict=True)]
        for chosen in itertools.product(*[range(parts) for parts, _, _ in self.cuts]):
            dims = list(zip(chosen, shape, self.cuts, strict=True))
            start = [(part * pieces + index) * n for part, n, (_, pieces, index) in dims]
            yield Block(start, [part * n for part, n, _ in dims], shape)


class Share:
    """The ranks that save or load together. Without a process mesh, this process is alone."""

    def __init__(self, who: str, mesh: Mesh | None, specs: Tree) -> None:
        if internals.transforms_active():
            raise RuntimeError(f"{who}: call it outside shard_map, grad, vmap and the like")
        if mesh is None and specs is not None:
            raise ValueError(f"{who}: specs describe shards on a mesh; pass mesh=... too")
        self.who, self.mesh, self.specs, self.has_specs = who, mesh, specs, specs is not None
        self.ranks = mesh if isinstance(mesh, ProcessMesh) else None
        self.axes = self.ranks.shape if self.ranks else {}
        self.coordinates = self.ranks.coordinates if self.ranks else {}
        self.rank = self._position(self.axes)[1]

    def leaves(self, values: Tree, root: str) -> list[Leaf]:
        mesh = simulated_mesh(alone=1) if self.mesh is None else self.mesh
        if not self.has_specs and self.ranks:
            self.specs = self._known_specs(values)
        placed = Placed(self.who, mesh, [values], [self.specs], [root])
        names = tree.paths(values, "")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{self.who}: two leaves go by the name {root}{twice}; rename a key")
        rows = zip(names, placed.leaves, placed.specs, strict=True)
        return [self._leaf(root, *row) for row in rows]

    def cut(self, like: Tree, is_whole: Callable[[Any], bool]) -> Tree:
        """``like``, with the shape of a shard for each leaf that ``is_whole``."""
        if not (self.ranks and self.has_specs):
            return like
        placed = Placed(self.who, self.ranks, [like], [self.specs], ["like"])
        for i, (x, spec) in enumerate(zip(placed.leaves, placed.specs, strict=True)):
            if spec.dims and is_whole(x):
                shape = [
                    n // placed.pieces(axes) for n, axes in zip(x.shape, spec.dims, strict=False)
                ]
                placed.leaves[i] = window(x, [0] * len(shape), shape)
        return placed.trees()[0]

    def refuse_undeclared_shards(self, values: Tree) -> None:
        """One rank's shard would be stored as if it were the whole value, or another part."""
        leaves, specs = tree.leaves(values), leaf_specs(self.who, self.specs, values, "tree")
        for i, (x, spec) in enumerate(zip(leaves, specs, strict=True)):
            if (mesh := mesh_of_shards(self.who, [x])) is None:
                continue
            (axes,), known = mesh.run(partial(tracking.cuts, [x]), None), known_spec(x)
            fits = set(axes) <= set(spec.axes) and known in (None, spec)
            if not (fits if self.ranks is mesh else self.ranks and spec.axes):
                raise ValueError(
                    f"{self.who}: {tree.paths(values, 'tree')[i]} is one rank's shard, under "
                    f"{known or axes} on {mesh}. Pass mesh=... and its specs=..., or to_whole."
                )

    def _known_specs(self, values: Tree) -> Tree:
        def one(x: Any) -> P:
            is_ours = mesh_of_shards(self.who, [x]) is self.ranks
            return (known_spec(x) if is_ours else None) or P()

        return tree.map(one, values)

    def mark(self, values: Tree) -> None:
        if self.ranks:
            self.ranks.run(
                Placed(self.who, self.ranks, [values], [self.specs], ["like"]).mark, None
            )

    def together(self, f: Callable[[], Any]) -> list[Any]:
        """Each rank's ``f()``, which is JSON. If it raises on one rank, it raises on all."""
        if self.ranks is None:
            return [f()]
        try:
            report = json.dumps({"result": f()})
        except Exception as error:
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
            self.ranks.texts(json.dumps({"error": kind.__name__, "message": str(error)}))
            raise
        reports = [json.loads(text) for text in self.ranks.texts(report)]
        for rank, other in enumerate(reports):
            if "error" in other:
                raise getattr(builtins, other["error"])(f"{other['message']} (on rank {rank})")
        return [other["result"] for other in reports]

    def _leaf(self, root: str, name: str, x: Any, spec: P) -> Leaf:
        copy = self._position([axis for axis in self.axes if axis not in spec.axes])[1]
        if is_value(x):
            return Leaf(name, x, [], copy)
        if isinstance(x, ARRAYS):
            with suppress(TypeError):  # Refused below, by its name.
                x = as_tensor(x)
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            kind = f"{x.layout} tensor" if type(x) is Tensor else type(x).__name__
            raise TypeError(
                f"{self.who}: {root}{name} is a {kind}. A checkpoint holds dense tensors, arrays "
                "of numbers, and values such as numbers, strings and dtypes; from_dtensor turns "
                "DTensors into tensors and specs."
            )
        cuts = [(1, 1, 0)] * x.ndim
        for dim, axes in enumerate(spec.dims if self.ranks else ()):
            cuts[dim] = (spec.parts.get(dim, 1), *self._position(axes))
            if x.shape[dim] % cuts[dim][0]:
                raise ValueError(
                    f"{self.who}: {root}{name} has shape {list(x.shape)}, which does not divide "
                    f"into the parts of its spec {spec}"
                )
        return Leaf(name, x, cuts, copy)

    def _position(self, axes: Iterable[str]) -> tuple[int, int]:
        """The number of ranks along ``axes``, and this one's place among them."""
        size, index = 1, 0
        for axis in axes:
            size, index = size * self.axes[axis], index * self.axes[axis] + self.coordinates[axis]
        return size, index
