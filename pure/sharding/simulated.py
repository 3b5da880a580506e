"""All the ranks of a mesh in one process: each axis is a ``vmap``.

A value that varies along an axis is batched at that axis's level, and a replicated one is not. So
``vmap`` itself keeps track of which is which. A primitive is given the axis's index, which is
batched at that level and at no other, and thereby knows the level from the user's own ``vmap``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.primitive import Rule, batch_at, multilinear
from puremoe.pure.sharding.mesh import Frame, Group, Mesh, call_within, frames
from puremoe.pure.sharding.segments import starts_of, take_segments

T = TypeVar("T")
Dims = Sequence[int | None]


def simulated_mesh(**sizes: int) -> Mesh:
    """A mesh whose ranks all run in this process, on the device of the arguments.

    Args:
        sizes: The size of each axis, by name.

    >>> simulated_mesh(dp=2, ep=4).size
    8
    """
    return SimulatedMesh("simulated_mesh", sizes)


class SimulatedMesh(Mesh):
    def run(self, f: Callable[[], T], device: torch.device | None) -> T:
        """The result of ``f`` must be replicated along every axis."""
        results: list[T] = []

        def enter(indices: dict[str, Tensor]) -> None:
            if len(indices) == len(self.shape):
                results.append(call_within((*frames(), Frame(self, indices)), f))
                return
            axis, size = list(self.shape.items())[len(indices)]

            # The result is not batched, so it need not pass through vmap, which would expand it.
            def rank(index: Tensor) -> Tensor:
                enter({**indices, axis: index})
                return index

            torch.vmap(rank, randomness="different")(torch.arange(size, device=device))

        enter({})
        return results.pop()

    def group(self, axes: tuple[str, ...], indices: Mapping[str, Tensor]) -> "SimulatedGroup":
        return SimulatedGroup(axes, [self.shape[a] for a in axes], [indices[a] for a in axes])

    def key(self, axis: str, depth: int) -> str:
        return f"{depth}/{axis}"

    def replicated(self, x: Tensor, axes: tuple[str, ...], label: str, *, compare: bool) -> Tensor:
        for axis in axes:
            x = _replicated(x, frames()[-1].indices[axis], axis, label)
        return x


class SimulatedGroup(Group):
    def __init__(self, axes: tuple[str, ...], sizes: list[int], indices: list[Tensor]) -> None:
        super().__init__(axes, sizes, indices[0].device)
        self.indices = indices

    def stack(self, x: Tensor) -> Tensor:
        for index in self.indices[::-1]:
            x = _stack(x, index)
        return x.flatten(0, len(self.indices) - 1)

    def pick(self, x: Tensor) -> Tensor:
        x = x.reshape(*self.sizes, *x.shape[1:])
        for index in self.indices:
            x = _pick(x, index)
        return x

    def ragged(self, rows: Tensor, table: Tensor, capacity: int | None) -> Tensor:
        height = rows.shape[0]
        starts = starts_of(table) + height * torch.arange(self.size, device=table.device)[:, None]
        capacity = self.size * height if capacity is None else capacity
        return self.pick(take_segments(self.stack(rows).flatten(0, 1), starts.T, table.T, capacity))


def _escaped(*args: Any) -> NoReturn:
    """These primitives are all vmap rule. Only a call that outlives its mesh reaches a kernel."""
    raise RuntimeError("a collective was run after its simulated mesh had returned")


def _stack_batch(size: int, dims: Dims, x: Tensor, index: Tensor) -> tuple[Tensor, int | None]:
    x = batch_at(x, dims[0], size)
    return (_stack(x, index), 1) if dims[1] is None else (x.clone(), None)


def _pick_batch(size: int, dims: Dims, x: Tensor, index: Tensor) -> tuple[Tensor, int]:
    if dims[1] is None:
        return _pick(batch_at(x, dims[0], size, 1), index), 0
    if dims[0] is not None:  # The ranks hold different values, and each picks from its own.
        x = batch_at(x, dims[0], size).diagonal().movedim(-1, 0)
    return x.clone(), 0


def _replicated_batch(
    size: int, dims: Dims, x: Tensor, index: Tensor, axis: str, label: str
) -> tuple[Tensor, int | None]:
    if dims[1] is None:
        return _replicated(x, index, axis, label), dims[0]
    if dims[0] is None:
        return x, None
    # A gradient that Dynamo has worked out lacks the lifts. The graph has them, and is checked.
    if size == 1 or internals.is_making_stand_ins():
        return x.select(dims[0], 0), None
    raise ValueError(
        f'{label} is declared replicated, but each of the {size} ranks of mesh axis "{axis}" has '
        "its own. Name the axis in the spec, or make the value with psum, pmean or unshard (not "
        "all_gather). If it is a gradient, take the pmean or the psum of the loss."
    )


def _linear(schema: str, batch: Rule, transpose: Rule) -> Rule:
    return multilinear(
        f"simulated_{schema} -> Tensor",
        kernel=_escaped,
        fake=_escaped,
        batch=batch,
        transposes=[lambda g, x, *rest: transpose(g, *rest)],
    )


_stack: Rule = _linear("stack(Tensor x, Tensor index)", _stack_batch, lambda *args: _pick(*args))
_pick: Rule = _linear("pick(Tensor x, Tensor index)", _pick_batch, _stack)
_replicated: Rule = _linear(
    "replicated(Tensor x, Tensor index, str axis, str label)", _replicated_batch, lambda g, *_: g
)
