"""Telling whether ``remat``'s second run is its first, without keeping what that computed.

The results are compared, and so are the constants that autograd recorded: another factor on a
weight that is zero changes no result, and does change the gradient.
"""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.pure import internals
from puremoe.pure.assertion import require
from puremoe.transforms.fence import Record

_DIFFERS = (
    "the function's second run gave another result than its first, or other derivatives. "
    "It reads a global, an attribute, a container or a tensor that has since changed. Pass that "
    "value as an argument."
)

# How far rounding may move a result, relative and in norm, with room for long sums.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Axes and sizes. Under vmap one run may record them with the batch axis, and another without.
_LAYOUT = re.compile(
    r"_saved_(.*dim\d?|dimension|axis|.*_sym_.*|.*stride0|storage_offset|groups?|[NCHW]|HxW)"
)

# Numbers, and tensors, by their node and name.
Constants = tuple[dict[Any, float], dict[Any, Tensor]]


class _Seen(NamedTuple):
    """What is kept of a tensor. ``sketch`` is ``None`` if it has no values to compare."""

    kind: tuple[torch.Size, torch.dtype, torch.device]
    sketch: Tensor | None = None
    kernels: Any = None


class Witness:
    """Remembers a first run. ``dtypes`` are those that the function may compute in."""

    def __init__(self, who: str, dtypes: Iterable[Any], is_mapped: bool) -> None:
        self.who, self.is_mapped = who, is_mapped
        self.tolerance = _with_tf32(max(map(_TOLERANCES.get, dtypes, repeat(0.0))))
        self.results: list[_Seen] = []
        self.constants: dict[tuple[str, ...], Constants] = {}  # By a level's operations.
        self.versions: dict[int, list[int]] = {}
        self.reached: set[int] = set()

    @property
    def message(self) -> str:
        return f"{self.who}: {_DIFFERS}"

    def see(self, outputs: Sequence[Tensor], records: list[Record]) -> None:
        """This empties ``records``."""
        with internals.outside_transforms():
            self.results = [*map(_see, map(internals.batch_axes_first, outputs))]
        weak = []
        while records:  # What outlives them is closed over, and costs nothing to keep.
            if found := self._note(records.pop()):
                weak.append((found, _weaken(found)))
        for found, references in weak:
            found |= {place: x for place, held in references if (x := held()) is not None}
            self.versions |= {id(x): internals.versions([x]) for x in found.values()}

    def confirm(
        self, outputs: Sequence[Tensor], used: Iterable[int], record: Record, wanted: Iterable[int]
    ) -> None:
        """Raise unless a later run's ``used`` results, and its record, are as they were."""
        if len(outputs) != len(self.results) or self.reached.intersection(wanted) != record.reached:
            raise ValueError(self.message)
        with internals.outside_transforms():
            for i in used:
                self._compare(internals.batch_axes_first(outputs[i]), self.results[i])
            # A run with other operations, such as a sum in another order, has only its results.
            if (before := self.constants.get(record.operations)) is not None:
                places, nodes = [*before[0], *before[1]], record.nodes
                saved = {(i, name): internals.saved_as(nodes[i], name) for i, name in places}
                self._compare_constants(before, _constants(saved))

    def _note(self, record: Record) -> dict[Any, Tensor]:
        """Keep a level's constants, and return the tensors among them."""
        self.reached |= record.reached
        if record.operations in self.constants:
            return {}
        found = self.constants[record.operations] = _constants(internals.saved_by(record.nodes))
        return found[1]

    def _compare_constants(self, before: Constants, now: Constants) -> None:
        for place, number in before[0].items() if before[0] != now[0] else ():
            is_near = math.isclose(number, now[0].get(place, number), rel_tol=self.tolerance)
            may_differ = self.is_mapped and _LAYOUT.fullmatch(str(place[1]))
            if not (is_near or may_differ or math.isnan(number)):
                raise ValueError(self.message)
        for place, old in before[1].items():
            if internals.versions([old]) != self.versions[id(old)]:
                raise ValueError(self.message)
            new = now[1].get(place, old)
            if new is not old and _kind(new) == _kind(old):
                self._compare(new, _see(old))

    def _compare(self, y: Tensor, seen: _Seen) -> None:
        if _kind(y) != seen.kind:
            raise ValueError(self.message)
        if seen.sketch is not None and (real := _real_values(y)) is not None:
            tolerance = _with_tf32(max(self.tolerance, _TOLERANCES[real.dtype]))
            if (is_near := seen.kernels.compare(real, seen.sketch, tolerance)) is not None:
                require(is_near, self.message)


def _constants(saved: dict[Any, Any]) -> Constants:
    numbers: dict[Any, float] = {}
    tensors: dict[Any, Tensor] = {}
    for place, x in saved.items():
        if isinstance(x, (int, float)):
            numbers[place] = x
        elif x is not None and isinstance(x, Tensor) and not x.requires_grad:
            if type(x := internals.unwrapped(x)) not in (Tensor, torch.nn.Parameter):
                continue
            if x.ndim or not x.is_cpu or x.is_complex() or internals.dispatch_modes():
                tensors[place] = x
            else:
                with internals.outside_transforms():
                    numbers[place] = float(x.detach())
    return numbers, tensors


def _weaken(tensors: dict[Any, Tensor]) -> list[tuple[Any, ref[Tensor]]]:
    """Take out all but the scalars."""
    return [(place, ref(tensors.pop(place))) for place, x in [*tensors.items()] if x.numel() > 1]


def _kind(y: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return y.shape, y.dtype, y.device


def _see(y: Tensor) -> _Seen:
    if (real := _real_values(y)) is None or not real.numel():
        return _Seen(_kind(y))
    kernels = backend.load("sketch", y.device)
    return _Seen(_kind(y), kernels.sketch(real), kernels)


def _with_tf32(tolerance: float) -> float:
    """TF32 rounds as float16 does. It may be on for only one of the runs."""
    its = _TOLERANCES[torch.float16]
    return its if tolerance < its and internals.matmul_precision() == "tf32" else tolerance


def _real_values(y: Tensor) -> Tensor | None:
    """A tracer's tensors, and other subclasses, have none that a kernel could read."""
    if internals.dispatch_modes() or not internals.has_values(y):
        return None
    if y.dtype in _TOLERANCES:
        return y
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else None
