"""A tensor's layout on a mesh."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from puremoe.plot import canvas
from puremoe.pure.sharding import Mesh, P
from puremoe.transforms.sharding.placed import Placed

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def layout(x: Tensor | Sequence[int], mesh: Mesh, spec: P, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how ``spec`` cuts a tensor, and write on each piece the ranks that hold it.

    Two dimensions are shown, first those that are cut. If a third is cut too, the ranks on a piece
    divide it among themselves.

    Args:
        x: The whole tensor, or its shape.
        mesh: Simulated or real. Nothing is communicated.
        spec: The tensor's own ``P``.
        ax: Where to draw. By default, in a new figure.
    """
    is_shape = isinstance(x, (tuple, list)) and all(isinstance(n, (int, np.integer)) for n in x)
    if not (is_shape or isinstance(x, (Tensor, np.ndarray))):
        raise TypeError(f"plot.layout: x is a {type(x).__name__}; pass one tensor, or its shape")
    shape = list(x.shape if isinstance(x, (Tensor, np.ndarray)) else x)
    placed = Placed("plot.layout", mesh, [torch.empty(shape, device="meta")], [spec], ["x"])
    placed.check_divisible()
    (spec,) = placed.specs
    cuts = [*spec.dims, *[()] * (len(shape) - len(spec.dims))]
    shown = sorted(sorted(range(len(shape)), key=lambda dim: not cuts[dim])[:2])
    down, across = [None] * (2 - len(shown)) + shown
    rows, columns = (_pieces(mesh, spec, dim) for dim in (down, across))

    ax = canvas.axes(ax, max(4.0, 1.1 * len(columns) + 1), max(2.0, 0.5 * len(rows) + 1.3))
    from matplotlib.patches import Rectangle

    holders = [tuple(sorted(row & column)) for row in rows for column in columns]
    distinct = sorted(set(holders))
    colours = dict(zip(distinct, canvas.colours(len(distinct)), strict=True))
    places = itertools.product(range(len(rows)), range(len(columns)))
    for (i, j), ranks in zip(places, holders, strict=True):
        ax.add_patch(Rectangle((j, i), 1, 1, facecolor=colours[ranks], edgecolor="white", lw=2))
        ax.text(j + 0.5, i + 0.5, _label(ranks, mesh), ha="center", va="center", size=9)
    for axis, dim, count in (ax.yaxis, down, len(rows)), (ax.xaxis, across, len(columns)):
        if dim is None:
            axis.set_ticks([])
        else:
            axis.set_ticks(
                range(count + 1), [str(shape[dim] * i // count) for i in range(count + 1)]
            )
            label = f"dim {dim}" + f", cut by {' x '.join(cuts[dim])}" * bool(cuts[dim])
            axis.set_label_text(label, **canvas.VERBATIM)
    sizes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
    ax.set(xlim=(0, len(columns)), ylim=(len(rows), 0))
    ax.set_title(f"{shape} on {sizes}\n{spec}", size=10, **canvas.VERBATIM)
    ax.spines[:].set_visible(False)
    return ax


def _pieces(mesh: Mesh, spec: P, dim: int | None) -> list[set[int]]:
    """For each of a dimension's equal pieces, in order, the ranks that hold some of it."""
    axes = spec.dims[dim] if dim is not None and dim < len(spec.dims) else ()
    ranks = np.arange(mesh.size).reshape(*mesh.shape.values())
    ranks = np.moveaxis(ranks, [list(mesh.shape).index(axis) for axis in axes], range(len(axes)))
    pieces = ranks.reshape(math.prod(mesh.shape[axis] for axis in axes), -1).tolist()
    return [set(piece) for piece in pieces] * (1 if dim is None else spec.parts.get(dim, 1))


def _label(ranks: tuple[int, ...], mesh: Mesh) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) == mesh.size:
        return "every rank"
    listed = ranks if len(ranks) <= 8 else (*ranks[:3], "…", ranks[-1])
    return textwrap.fill("ranks " + ", ".join(map(str, listed)), 16)
