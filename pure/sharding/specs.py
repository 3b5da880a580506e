"""Specs: which mesh axes cut each dimension of a tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import internals, tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.sharding.mesh import Axis, axis_names
from puremoe.pure.tracking import on_marks
from puremoe.pure.tree import Tree

Cuts = tuple[tuple[str, ...], ...]


class P:
    """How a tensor is laid out on a mesh. It is replicated along every axis that is not named.

    Args:
        axes: For each leading dimension, the axis that cuts it into equal pieces, or ``None``.
            With a tuple of axes the first cuts the dimension, and the next cuts each piece.
        parts: ``{dimension: count}``, for a dimension that holds several tensors end to end, such
            as the two halves of a gated expert. Each is cut alone, so a shard has a piece of each.

    Attributes:
        dims: A tuple of axis names for each dimension, up to the last one that is cut.
        axes: All the names.

    >>> P(None, ("dp", "ep")).dims
    ((), ('dp', 'ep'))
    """

    def __init__(self, *axes: Axis | None, parts: Mapping[int, int] | None = None) -> None:
        dims = [() if axis is None else axis_names("P", axis) for axis in axes]
        while dims and not dims[-1]:
            dims.pop()
        self.dims: Cuts = tuple(dims)
        self.axes = tuple([name for names in dims for name in names])
        self.parts: dict[int, int] = {}
        for dim, count in (parts or {}).items():
            if not isinstance(count, int) or count < 1 or not 0 <= dim < len(axes):
                raise ValueError(f"P: parts is {parts}; give a positive count for a dimension here")
            if count > 1 and dim < len(dims) and dims[dim]:
                self.parts[dim] = count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and (self.dims, self.parts) == (other.dims, other.parts)

    def __hash__(self) -> int:
        return hash(self.dims)

    def __repr__(self) -> str:
        entries = [names if len(names) > 1 else names[0] if names else None for names in self.dims]
        words = [repr(entry) for entry in entries] + [f"parts={self.parts}"] * bool(self.parts)
        return f"P({', '.join(words)})".replace("'", '"')


def finer(spec: P, dim: int, axes: tuple[str, ...]) -> P:
    """``spec``, with each piece of ``dim`` cut again along ``axes``."""
    dims = [*spec.dims, *[()] * (dim + 1 - len(spec.dims))]
    dims[dim] += axes
    return P(*dims, parts=spec.parts)


def regroup(x: Tensor, dim: int, outer: int, inner: int) -> Tensor:
    """Take ``dim`` for ``outer`` runs of ``inner`` blocks, and make it ``inner`` of ``outer``."""
    if outer == 1 or inner == 1:
        return x
    blocks = x.unflatten(dim, (outer, inner, x.shape[dim] // (outer * inner)))
    return blocks.transpose(dim, dim + 1).flatten(dim, dim + 2)


def refuse_parts(who: str, name: str, spec: P) -> None:
    if spec.parts:
        raise ValueError(
            f"{who}: {name} has spec {spec}, and {who} cannot follow parts. Give them a dimension "
            "of their own with unflatten, and use a spec without."
        )


def leaf_names(values: Tree, root: str) -> list[str]:
    """``tree.paths``, in a form that ``torch.compile`` can trace."""
    if isinstance(values, Tensor):
        return [root]
    if not torch.compiler.is_compiling():
        return tree.paths(values, root)
    paths = tree.flatten(values)[1].paths()
    return [root + "".join([f"[{key!r}]" for key in path]).replace("'", '"') for path in paths]


def leaf_specs(who: str, specs: Tree, values: Tree, root: str) -> list[P]:
    """The spec of each leaf of ``values``, of which ``specs`` is a prefix. ``None`` is ``P()``."""
    if isinstance(specs, P) and isinstance(values, Tensor):
        return [specs]
    try:
        found = tree.broadcast(specs, values)
    except ValueError as error:
        raise ValueError(f"{who}: the specs for {root} do not fit its structure: {error}") from None
    for spec in found:
        if spec is not None and not isinstance(spec, P):
            raise TypeError(f"{who}: the specs for {root} hold {spec!r}, where a P(...) belongs")
    return [P() if spec is None else spec for spec in found]


def check_spec(who: str, name: str, x: object, spec: P, sizes: Mapping[str, int]) -> None:
    """Raise unless ``spec`` can describe the leaf ``x`` on a mesh with these axes."""
    if problem := spec_problem(x, spec, sizes):
        raise problem[0](f"{who}: {name} {problem[1]}")


def spec_problem(x: object, spec: P, sizes: Mapping[str, int]) -> tuple[type, str] | None:
    """The kind of error that ``check_spec`` raises, and what it says of the leaf."""
    if problem := dtensor_problem(x):
        return TypeError, problem
    for axis in spec.axes:
        if axis not in sizes:
            return (
                ValueError,
                f'has spec {spec}, but there is no axis "{axis}" in a mesh of {sizes}',
            )
        if spec.axes.count(axis) > 1:
            return ValueError, f'has spec {spec}, which uses mesh axis "{axis}" twice'
    if spec.dims and not isinstance(x, Tensor):
        return TypeError, f"has spec {spec}, but is a {type(x).__name__}, not a tensor"
    if isinstance(x, Tensor) and len(spec.dims) > x.ndim:
        return ValueError, (
            f"has shape {list(x.shape)}, but its spec {spec} is for at least "
            f"{len(spec.dims)} dimensions"
        )
    return None


def indivisible(who: str, name: str, length: int, dim: int, axes: Axis, size: int) -> ValueError:
    what = "rows" if dim == 0 else f"entries along dimension {dim}"
    axis = " x ".join([f'"{axis}"' for axis in axis_names(who, axes)])
    return ValueError(
        f"{who}: {name} has {length} {what}, which mesh axis {axis} of size {size} does not divide"
    )


def remember_spec(x: Tensor, spec: P | None) -> None:
    """Marks tell along which axes a shard is cut. ``save`` and Muon also need the dimensions."""
    if spec is not None:
        _remember(x, spec.dims, tuple(spec.parts.items()))


def known_spec(x: Tensor) -> P | None:
    known = _recall(x)
    return P(*[axes or None for axes in known[0]], parts=dict(known[1])) if known else None


@on_marks
def _remember(x: Tensor, *spec: Any) -> None:
    if x.layout == torch.strided:
        vars(internals.memory_of(x)).setdefault("_puremoe_specs", {})[_geometry(x)] = spec


@on_marks
def _recall(x: Tensor) -> tuple[Any, ...]:
    known = getattr(internals.memory_of(x), "_puremoe_specs", None)
    return known.get(_geometry(x), ()) if known else ()


def _geometry(x: Tensor) -> str:
    """As text, since a compiler's sizes cannot be hashed."""
    return str((x.storage_offset(), *x.shape, *x.stride()))
