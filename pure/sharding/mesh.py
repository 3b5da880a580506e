"""Meshes, and how a collective finds its ranks from the name of an axis."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from puremoe.kernels.precision import cast
from puremoe.kernels.runtime.communication import computable
from puremoe.pure import tracking

T = TypeVar("T")

# One axis, or several as one: the first varies slowest.
Axis = str | tuple[str, ...]
# Waits for an exchange that has been started, and gives its result. It is called once.
Later = Callable[[], Tensor]


class Group(ABC):
    """The ``n`` ranks along an axis, as one of them sees it. Every method is differentiable.

    ``stack`` and ``pick`` are each other's backward, and define the other collectives, gradients
    included. Real ranks override those definitions with ones that move less.
    """

    # Whether it pays to pack small leaves into one message.
    packs = False
    # Whether ranks compare what they send, and so need to know each leaf's name.
    checks = False

    def __init__(self, axes: tuple[str, ...], sizes: Sequence[int], device: torch.device) -> None:
        self.axes, self.sizes, self.size, self.device = axes, sizes, math.prod(sizes), device

    @property
    def name(self) -> str:
        return " x ".join([f'"{axis}"' for axis in self.axes])

    def labelled(self, label: str) -> "Group":
        """The same group, whose errors speak of ``label``."""
        return self

    def index(self) -> Tensor:
        """This rank's position."""
        index = self.pick(torch.arange(self.size, device=self.device))
        tracking.sent([index], [index], self.axes, tracking.VARIES | tracking.CUT)
        return index

    @abstractmethod
    def stack(self, x: Tensor) -> Tensor:
        """Every rank's ``x``, as a replicated ``[n, ...]``."""

    @abstractmethod
    def pick(self, x: Tensor) -> Tensor:
        """This rank's row of a replicated ``[n, ...]``."""

    @abstractmethod
    def ragged(self, rows: Tensor, table: Tensor, capacity: int | None) -> Tensor:
        """Send ``table[i, j]`` rows from rank ``i`` to rank ``j``. The table is taken on trust."""

    def sum(self, x: Tensor) -> Tensor:
        rows = self.stack(cast(x, computable(x.dtype)))
        return cast(rows.sum(0, dtype=rows.dtype), x.dtype)

    def vary(self, x: Tensor) -> Tensor:
        wide = cast(x, computable(x.dtype))  # For the sum in backward.
        return cast(self.pick(wide.expand(self.size, *x.shape)), x.dtype)

    def max(self, x: Tensor) -> Tensor:
        return self.stack(x).amax(0)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's ``x``, as each rank's own ``[n, ...]``."""
        return self.vary(self.stack(x))

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's row of the sum of ``[n, ...]``."""
        return self.pick(self.sum(x))

    def exchange(self, x: Tensor) -> Tensor:
        """Row ``j`` of rank ``i`` becomes row ``i`` of rank ``j``."""
        return self.pick(self.stack(x).transpose(0, 1))

    def permute(self, x: Tensor, sources: list[int]) -> Tensor:
        """Rank ``i`` gets the ``x`` of rank ``sources[i]``, or zeros if that is -1."""
        rows = self.stack(x).unbind()
        rows = (*rows, torch.zeros_like(rows[0]))
        return self.pick(torch.stack([rows[source] for source in sources]))

    # Sizes. Real ranks that run eagerly can let them differ and depend on data; others cannot.

    def lengths(self, mine: int) -> list[int]:
        """Every rank's integer. Compiled ranks take them for equal; see ``same_length``."""
        return [mine] * self.size

    def same_length(self, x: Tensor, length: int) -> Tensor:
        """Raise if compiled ranks differ in ``length``. Use the result, ``x``, so that it runs."""
        return x

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether each flag is set on any rank."""
        return flags

    def may_read_counts(self, rows: Tensor) -> bool:
        """Whether ``ragged`` can send ``rows``, which it cannot if a CUDA graph forbids a wait."""
        return True

    def readable(self, counts: Tensor) -> Tensor:
        """``counts``, where ``room`` and ``ragged`` can read them without a wait for the device."""
        return counts

    def room(self, counts: Tensor, worst: int) -> int:
        """This rank's entry of ``counts [n]``, or ``worst`` where shapes must be static."""
        return worst


class Mesh(ABC):
    """Ranks arranged along named axes. Made by ``simulated_mesh`` or ``process_mesh``.

    Attributes:
        shape: The size of each axis, by name. Ranks are numbered with the last axis fastest.
        size: The number of ranks.
    """

    def __init__(self, who: str, sizes: Mapping[str, int]) -> None:
        if not sizes:
            raise ValueError(f"{who}: name at least one axis, as in {who}(dp=2, ep=4)")
        for name, size in sizes.items():
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise ValueError(f'{who}: axis "{name}" has size {size!r}, not a positive integer')
        self.shape = dict(sizes)
        self.size = math.prod(sizes.values())
        self._description = f"{who}({', '.join(f'{name}={n}' for name, n in sizes.items())})"

    def __repr__(self) -> str:
        return self._description

    @abstractmethod
    def run(self, f: Callable[[], T], device: torch.device | None) -> T:
        """Call ``f`` on every rank, with its tensors on ``device``."""

    @abstractmethod
    def group(self, axes: tuple[str, ...], indices: Mapping[str, Tensor]) -> Group:
        """The ranks along ``axes``, for a function that ``run`` called with these indices."""

    @abstractmethod
    def key(self, axis: str, depth: int) -> str:
        """What sets ``axis`` apart from those of other meshes, when so many run around this one."""

    @abstractmethod
    def replicated(self, x: Tensor, axes: tuple[str, ...], label: str, *, compare: bool) -> Tensor:
        """Within ``run``: ``x``, or an error if it differs along ``axes``.

        Real ranks can only tell by communicating, which ``compare`` allows.
        """


class Frame(NamedTuple):
    """A mesh that is running a function. Simulated ranks are told apart by ``indices``."""

    mesh: Mesh
    indices: dict[str, Tensor]
    parts: tuple[tuple[str, int], ...] = ()  # In how many parts each axis cuts any argument.


class _Scope(threading.local):
    def __init__(self) -> None:
        self.frames: tuple[Frame, ...] = ()


_scope = _Scope()


def frames() -> tuple[Frame, ...]:
    """The running meshes, outermost first. Whatever calls a function later must save these."""
    return _scope.frames


def call_within(active: tuple[Frame, ...], f: Callable[..., T], *args: Any) -> T:
    """Call ``f`` with exactly these meshes running."""
    before = _scope.frames
    _scope.frames = active
    try:
        return tracking.within(_axes(active), _axes(before), f, *args)
    finally:
        _scope.frames = before


def call_on_shards(parts: tuple[tuple[str, int], ...], f: Callable[..., T], *args: Any) -> T:
    """Call ``f`` with these ``parts`` in the innermost frame."""
    before = _scope.frames
    _scope.frames = (*before[:-1], Frame(before[-1].mesh, before[-1].indices, parts))
    try:
        return f(*args)
    finally:
        _scope.frames = before


def _axes(active: tuple[Frame, ...]) -> list[tracking.Running]:
    return [
        (name, size, mesh.key(name, depth), indices.get(name))
        for depth, (mesh, indices, _) in enumerate(active)
        for name, size in mesh.shape.items()
    ]


def axis_names(who: str, axis: Axis) -> tuple[str, ...]:
    """``axis`` as a tuple of distinct names."""
    names = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{who}: an axis is a name or a tuple of names, not {axis!r}")
        if names.count(name) > 1:
            raise ValueError(f'{who}: mesh axis "{name}" is used twice in {axis!r}')
    return names


def group_of(who: str, axis: Axis) -> Group:
    """The ranks along ``axis`` in the innermost running mesh that has it."""
    names, active = axis_names(who, axis), frames()
    if not names:
        raise ValueError(f"{who}: the tuple of axes is empty")
    if not active:
        raise RuntimeError(
            f"{who}: axis {axis!r} is used outside a mesh. "
            "Collectives belong in a function that is run by shard_map."
        )
    for mesh, indices, _ in active[::-1]:
        if any(name in mesh.shape for name in names):
            for name in names:
                if name not in mesh.shape:
                    raise ValueError(f'{who}: there is no axis "{name}" in {mesh}')
            return mesh.group(names, indices)
    running = " or ".join([repr(frame.mesh) for frame in active])
    raise ValueError(f'{who}: there is no axis "{names[0]}" in {running}')
