"""A pytree with a checked spec for each leaf, and its way into and out of a mesh."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import tracking, tree
from puremoe.pure.sharding.collectives import shard, unshard
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.specs import (
    P,
    check_spec,
    indivisible,
    leaf_names,
    leaf_specs,
    regroup,
    remember_spec,
    spec_problem,
)
from puremoe.pure.tracking import Axes
from puremoe.pure.tree import Tree


class Placed:
    """The leaves of some trees, each with its name and its spec.

    Args:
        who: The public function, for error messages.
        trees: The trees, which ``specs`` and ``roots`` match one for one.
        roots: What the user calls each tree.
    """

    def __init__(
        self,
        who: str,
        mesh: Mesh,
        trees: Sequence[Tree],
        specs: Sequence[Tree],
        roots: Sequence[str],
    ) -> None:
        require_mesh(who, mesh)
        self.who, self.mesh = who, mesh
        self.leaves, self.structure = tree.flatten(tuple(trees))
        self.roots = roots
        self._names: list[str] = []
        self.specs: list[P] = []
        for values, prefix, root in zip(trees, specs, roots, strict=True):
            self.specs += leaf_specs(who, prefix, values, root)
        for i, (x, spec) in enumerate(zip(self.leaves, self.specs, strict=True)):
            if spec_problem(x, spec, mesh.shape):
                check_spec(who, self.names[i], x, spec, mesh.shape)

    @property
    def names(self) -> list[str]:
        """They are slow to make, and a training step has no use for them."""
        if not self._names:
            pairs = zip(self.trees(), self.roots, strict=True)
            self._names = [name for values, root in pairs for name in leaf_names(values, root)]
        return self._names

    def trees(self) -> tuple[Tree, ...]:
        return tree.unflatten(self.structure, self.leaves)

    def device(self) -> torch.device | None:
        """Where the tensors are. A scalar may be on the CPU beside others that are not."""
        tensors = [x for x in self.leaves if isinstance(x, Tensor)]
        tensors = [x for x in tensors if x.ndim] + tensors
        return tensors[0].device if tensors else None

    def on_copies(self, f: Callable[[Tensor, tuple[str, ...], str], Tensor]) -> None:
        """Replace each tensor with ``f(tensor, the axes it is replicated along, its name)``."""
        for i, (x, spec) in enumerate(zip(self.leaves, self.specs, strict=True)):
            if isinstance(x, Tensor):
                axes = tuple([axis for axis in self.mesh.shape if axis not in spec.axes])
                self.leaves[i] = f(x, axes, self.names[i])

    def mark(self, *, whole: bool = False) -> None:
        """Say that the leaves are this rank's shards, or ``whole`` values. The mesh is running."""
        places = [i for i, x in enumerate(self.leaves) if isinstance(x, Tensor)]
        cut = [() if whole else self.specs[i].axes for i in places]
        axes = tuple(self.mesh.shape)
        for at in tracking.place([self.leaves[i] for i in places], cut, axes):
            i = places[at]  # One tensor has two specs.
            self.leaves[i] = self.leaves[i].clone()
            tracking.place([self.leaves[i]], [cut[at]], axes)
        if not whole:
            self._remember_specs()

    def _remember_specs(self) -> None:
        for x, spec in zip(self.leaves, self.specs, strict=True):
            if spec.axes:
                remember_spec(x, spec)

    def lift(self) -> None:
        """Give each rank its own copy of a replicated leaf whose spec names an axis."""
        cut = [i for i, spec in enumerate(self.specs) if spec.axes]
        for i, varies in zip(
            cut, tracking.axes_with([self.leaves[i] for i in cut], tracking.VARIES), strict=True
        ):
            x, axes = self.leaves[i], self.specs[i].axes
            if any(self.mesh.shape[axis] > 1 and axis not in varies for axis in axes):
                (y,) = tracking.lift([x], axes, self.names[i])
                self.leaves[i] = x.clone() if y is x else y

    def copies(self, *, whole: bool) -> list[tuple[Tensor, Axes, str]]:
        """Each tensor, the axes along which the ranks must hold the same, and its name."""
        return [
            (x, tuple([a for a in self.mesh.shape if whole or a not in spec.axes]), name)
            for x, spec, name in zip(self.leaves, self.specs, self.names, strict=True)
            if isinstance(x, Tensor)
        ]

    def parts(self) -> tuple[tuple[str, int], ...]:
        """Each axis that cuts a leaf, with each number of parts in which it does."""
        found = [
            (axis, spec.parts.get(dim, 1))
            for spec in self.specs
            for dim, axes in enumerate(spec.dims)
            for axis in axes
        ]
        return tuple(dict.fromkeys(found))

    def pieces(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.mesh.shape[axis] for axis in axes])

    def check_divisible(self) -> None:
        """Raise unless the leaves, taken for whole values, can be cut as their specs say."""
        for name, x, spec in zip(self.names, self.leaves, self.specs, strict=True):
            for dim, axes in enumerate(spec.dims):
                n, parts = self.pieces(axes), spec.parts.get(dim, 1)
                if x.shape[dim] % (n * parts):
                    what = name if parts == 1 else f"each of the {parts} parts of {name}"
                    raise indivisible(self.who, what, x.shape[dim] // parts, dim, axes, n)

    def shard(self) -> None:
        self.check_divisible()
        for i, spec in enumerate(self.specs):
            for dim, parts in spec.parts.items():
                self.leaves[i] = regroup(self.leaves[i], dim, parts, self.pieces(spec.dims[dim]))
        self._along_cuts(shard)
        self._remember_specs()

    def unshard(self) -> None:
        self._along_cuts(unshard)
        for i, spec in enumerate(self.specs):
            for dim, parts in spec.parts.items():
                self.leaves[i] = regroup(self.leaves[i], dim, self.pieces(spec.dims[dim]), parts)

    def _along_cuts(self, collective: Callable[..., list[Tensor]]) -> None:
        """One call for all the leaves that are cut alike, so that the small ones share messages."""
        cuts: dict[tuple[int, tuple[str, ...]], list[int]] = {}
        for i, spec in enumerate(self.specs):
            for dim, axes in enumerate(spec.dims):
                if axes:
                    cuts.setdefault((dim, axes), []).append(i)
        for (dim, axes), members in cuts.items():
            results = collective([self.leaves[i] for i in members], axes, dim=dim)
            for i, x in zip(members, results, strict=True):
                self.leaves[i] = x


def require_mesh(who: str, mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"{who}: mesh is a {type(mesh).__name__}. Make one with simulated_mesh, or with "
            "process_mesh, which also takes a DeviceMesh."
        )


def place_arguments(
    who: str, mesh: Mesh, args: Sequence[Any], in_specs: Tree, names: Sequence[str]
) -> Placed:
    """``in_specs`` is a tuple with an entry for each argument, or else serves for all of them."""
    specs = in_specs if type(in_specs) in (tuple, list) else [in_specs] * len(args)
    if len(specs) != len(args):
        raise ValueError(
            f"{who}: in_specs has {len(specs)} entries, but there are {len(args)} arguments"
        )
    roots = [names[i] if i < len(names) else f"args[{i}]" for i in range(len(args))]
    return Placed(who, mesh, args, specs, roots)


def parameter_names(f: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters of ``f``, as far as they can be known."""
    if torch.compiler.is_compiling():
        return []
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
