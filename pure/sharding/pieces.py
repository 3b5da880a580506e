"""Where a rank's shard lies in the whole value, so that the rank can draw it alone."""

import math
from collections.abc import Sequence

import torch

from puremoe.pure.keys import Piece
from puremoe.pure.sharding.mesh import group_of
from puremoe.pure.sharding.specs import P, indivisible

_WHO = "piece_of"


def piece_of(shape: Sequence[int], spec: P) -> Piece:
    """This rank's shard of a value of ``shape``, to draw inside ``shard_map``.

    Pass it as the shape to ``normal``, ``uniform``, ``bernoulli`` or ``randint``. The rank then
    draws only its own entries, with the bits that they have on one device.

    >>> from puremoe import key, normal, shard_map, simulated_mesh
    >>> def draw(key):
    ...     return normal(key, piece_of((4, 6), P(None, "dp")))
    >>> mapped = shard_map(draw, simulated_mesh(dp=2), in_specs=P(), out_specs=P(None, "dp"))
    >>> torch.equal(mapped(key(0)), normal(key(0), (4, 6)))
    True
    """
    if not isinstance(spec, P):
        raise TypeError(f"{_WHO}: spec is {spec!r}, where a P(...) belongs")
    if len(spec.dims) > len(shape) or len({*spec.axes}) < len(spec.axes):
        raise ValueError(f"{_WHO}: {spec} cannot describe a value of shape {list(shape)}")
    if not spec.dims:
        return Piece(tuple(shape), tuple(shape), None)
    device, own = group_of(_WHO, spec.axes).device, list(shape)
    starts = torch.zeros(1, dtype=torch.int64, device=device)
    for dim, axes in enumerate(spec.dims):
        group, parts = group_of(_WHO, axes) if axes else None, spec.parts.get(dim, 1)
        ranks, part = group.size if group else 1, shape[dim] // parts
        if shape[dim] % (ranks * parts):
            name = "the shape" if parts == 1 else f"each of the {parts} parts of the shape"
            raise indivisible(_WHO, name, part, dim, axes, ranks)
        own[dim] //= ranks
        # From the last cut on, the entries of each part lie end to end.
        within = torch.arange(1 if dim == len(spec.dims) - 1 else part // ranks, device=device)
        places = (part * torch.arange(parts, device=device)[:, None] + within).flatten()
        places = places + group.index() * (part // ranks) if group else places
        starts = (starts[:, None] + places * math.prod(shape[dim + 1 :])).flatten()
    return Piece(tuple(shape), tuple(own), starts)
