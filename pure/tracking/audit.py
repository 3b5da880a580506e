"""Checking, on a function's first call, the values that real ranks took for replicated.

Marks cannot see a closure that depends on the rank, a Python number or torch's random draws. The
ranks compare at the end of the call, since code in between may run on only some of them.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels.precision import is_differentiable
from puremoe.kernels.reference.sketch import sketch
from puremoe.kernels.runtime.communication import can_read
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals

_WIDTH = 16  # Numbers that stand for a value.

Note = tuple[
    str, Tensor, float
]  # A value's label, its numbers, and how far rounding may move them.
_notes: dict[str, list[Note]] = {}  # By a line's key.


def note(x: Tensor, keys: Iterable[str], label: str) -> None:
    """The plain tensor ``x`` is taken for replicated along those lines."""
    audited = [_notes[key] for key in keys if key in _notes]
    if not audited or not is_differentiable(x) or not x.numel() or not can_read(x):
        return
    sums = sketch(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)
    sums = sums * torch.arange(len(sums), device=x.device).cos()
    numbers = F.pad(sums, (0, -len(sums) % _WIDTH)).view(-1, _WIDTH).sum(0)
    for notes in audited:
        notes.append((label, numbers, max(4 * torch.finfo(x.dtype).eps, 1e-4)))


@contextmanager
def auditing(keys: Sequence[str]) -> Iterator[None]:
    """Raise at the end if the ranks along any of these lines noted different values."""
    keys = [key for key in keys if key not in _notes]
    _notes.update({key: [] for key in keys})
    try:
        yield
    finally:
        taken = {key: _notes.pop(key) for key in keys}
    _compare(taken)


@internals.never_compiled_alone
def _compare(taken: dict[str, list[Note]]) -> None:
    problems = [_difference(key, notes) for key, notes in taken.items()]
    for key in taken:  # Ranks that share no line with the one that found it must raise too.
        problems = channel(key).texts(next(filter(None, problems), ""))
    if any(problems):
        raise ValueError(next(filter(None, problems)))


def _difference(key: str, notes: list[Note]) -> str:
    ranks, seen = channel(key), Counter[str]()
    mine: dict[str, Any] = {}
    for label, numbers, tolerance in notes:
        seen[label] += 1
        mine[f"{seen[label]} {label}"] = numbers.tolist(), tolerance
    first, *others = map(json.loads, ranks.texts(json.dumps(mine)))
    for name, (numbers, tolerance) in first.items():
        ours = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        for other in others:
            theirs = ours.new_tensor(other[name][0]) if name in other else ours
            if (ours - theirs).norm() > tolerance * ours.norm():
                return (
                    f"shard_map: {name.partition(' ')[2]} seems replicated along mesh axis "
                    f"{ranks.name}, but the ranks differ. It comes from a closure, a Python number "
                    "or a random draw that depends on the rank. Pass such a tensor as an argument "
                    "with its spec, or make it from axis_index."
                )
    return ""
