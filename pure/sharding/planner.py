"""The cheapest sequence of collectives from one layout to another, by Dijkstra's algorithm."""

import heapq
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from puremoe.pure.sharding.specs import Cuts

Sizes = tuple[tuple[str, int], ...]


class Move(NamedTuple):
    """A collective over ``axes`` and the layout that it leaves.

    The axes stop cutting the dimension ``joins`` and start cutting ``cuts``. A permutation does
    neither: rank ``i`` gets the shard of rank ``sources[i]``.
    """

    collective: str
    axes: tuple[str, ...]
    layout: Cuts
    joins: int = -1
    cuts: int = -1
    sources: tuple[int, ...] = ()


@lru_cache(maxsize=1024)
def cheapest(
    shape: tuple[int, ...], sizes: Sizes, source: Cuts, target: Cuts
) -> tuple[tuple[Move, Fraction], ...]:
    """The moves, each with the share of the whole tensor that the average rank receives in it.

    Among plans that move equally little, it is one with the fewest steps.
    """
    size_of, order = dict(sizes), itertools.count()
    queue: list[tuple[Fraction, int, int, Cuts, tuple[tuple[Move, Fraction], ...]]]
    queue, settled = [(Fraction(0), 0, next(order), source, ())], set()
    while True:  # Gathering everything and cutting it afresh always gets there.
        cost, steps, _, layout, plan = heapq.heappop(queue)
        if layout == target:
            return plan
        if layout in settled:
            continue
        settled.add(layout)
        for move, share in _moves(layout, size_of):
            pieces = [_count(axes, size_of) for axes in move.layout]
            fits = all(length % n == 0 for length, n in zip(shape, pieces, strict=True))
            if fits and move.layout not in settled:
                longer = (*plan, (move, share))
                heapq.heappush(queue, (cost + share, steps + 1, next(order), move.layout, longer))


def _moves(layout: Cuts, sizes: dict[str, int]) -> Iterator[tuple[Move, Fraction]]:
    used = tuple(axis for axis in sizes if any(axis in axes for axes in layout))
    held = Fraction(1, _count(used, sizes))
    for dim, axes in enumerate(layout):
        for axis in sizes:
            if axis not in used:
                after = _with(layout, dim, (*axes, axis))
                yield Move("shard", (axis,), after, cuts=dim), Fraction(0)
        # Only the innermost axes of a dimension can leave it.
        for keep in range(len(axes)):
            leaving, rest = axes[keep:], _with(layout, dim, axes[:keep])
            n = _count(leaving, sizes)
            yield Move("unshard", leaving, rest, joins=dim), held * (n - 1)
            for other in range(len(layout)):
                if other != dim:
                    after = _with(rest, other, layout[other] + leaving)
                    yield Move("all_to_all", leaving, after, dim, other), held * (n - 1) / n
    for after in _rearrangements(used, [_count(axes, sizes) for axes in layout], sizes):
        if after != layout:
            sources = _sources(used, layout, after, sizes)
            moving = Fraction(sum(i != source for i, source in enumerate(sources)), len(sources))
            yield Move("ppermute", used, after, sources=sources), held * moving


def _rearrangements(
    axes: tuple[str, ...], pieces: list[int], sizes: dict[str, int]
) -> Iterator[Cuts]:
    """Every layout of exactly these axes that cuts each dimension into so many pieces."""
    if not pieces:
        if not axes:
            yield ()
        return
    for count in range(len(axes) + 1):
        for first in itertools.permutations(axes, count):
            if _count(first, sizes) == pieces[0]:
                others = tuple(axis for axis in axes if axis not in first)
                yield from ((first, *rest) for rest in _rearrangements(others, pieces[1:], sizes))


def _sources(
    axes: tuple[str, ...], before: Cuts, after: Cuts, sizes: dict[str, int]
) -> tuple[int, ...]:
    """For each rank along ``axes``, the one that holds the block that it needs."""

    def blocks(layout: Cuts) -> list[int]:
        order = list(itertools.chain(*layout))
        strides = [_count(tuple(order[order.index(axis) + 1 :]), sizes) for axis in axes]
        offsets = [[i * s for i in range(sizes[a])] for a, s in zip(axes, strides, strict=True)]
        return [sum(place) for place in itertools.product(*offsets)]

    holder = {block: rank for rank, block in enumerate(blocks(before))}
    return tuple(holder[block] for block in blocks(after))


def _count(axes: tuple[str, ...], sizes: dict[str, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _with(layout: Cuts, dim: int, axes: tuple[str, ...]) -> Cuts:
    return (*layout[:dim], axes, *layout[dim + 1 :])
