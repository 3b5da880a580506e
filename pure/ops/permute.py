"""The plan's sort, and three primitives that move values between tokens and rows by it.

Each one's derivatives are the other two. ``targets`` and ``sources`` are a plan's two index
tensors, and ``scale [T, K]`` is optional.
"""

from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.bilinear import KERNELS
from puremoe.kernels.precision import wide
from puremoe.pure.primitive import Operation, batch_in_front, multilinear, primitive


def _fake_gather(x: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    return x.new_empty((*sources.shape, x.shape[-1]))


def _fake_combine(rows: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    return rows.new_empty((*targets.shape[:-1], rows.shape[-1]))


gather_p: Operation = multilinear(
    "dispatch(Tensor x, Tensor? scale, Tensor targets, Tensor sources) -> Tensor",
    kernel=KERNELS.gather,
    fake=_fake_gather,
    batch=batch_in_front(lambda: gather_p),
    transposes=(
        lambda g, x, scale, *plan: combine_p(g, scale, *plan),
        lambda g, x, scale, *plan: row_dot_p(x, g, *plan),
    ),
)

combine_p: Operation = multilinear(
    "combine(Tensor rows, Tensor? scale, Tensor targets, Tensor sources) -> Tensor",
    kernel=KERNELS.combine,
    fake=_fake_combine,
    batch=batch_in_front(lambda: combine_p),
    transposes=(
        lambda g, rows, scale, *plan: gather_p(g, scale, *plan),
        lambda g, rows, scale, *plan: row_dot_p(g, rows, *plan),
    ),
)

row_dot_p: Operation = multilinear(
    "row_dot(Tensor x, Tensor rows, Tensor targets, Tensor sources) -> Tensor",
    kernel=KERNELS.row_dot,
    fake=lambda x, rows, targets, sources: x.new_empty(targets.shape, dtype=wide(x.dtype)),
    batch=batch_in_front(lambda: row_dot_p),
    transposes=(
        lambda g, x, rows, *plan: combine_p(rows, g, *plan),
        lambda g, x, rows, *plan: gather_p(x, g, *plan),
    ),
)


def _fake_sort(experts: Tensor, kept: Tensor, num_experts: int, rows: int) -> tuple[Any, ...]:
    batch = experts.shape[:-2]
    shapes = experts.shape, (*batch, rows), (*batch, num_experts + 1)
    return tuple(experts.new_empty(shape, dtype=torch.int32) for shape in shapes)


# Returns the three fields of a ``Plan``. Rows go by expert, then by choice, then by token.
sort_p: Operation = primitive(
    "sort(Tensor experts, Tensor kept, int num_experts, SymInt rows) -> (Tensor, Tensor, Tensor)",
    kernel=lambda experts, *args: backend.load("sort", experts.device).sort(experts, *args),
    fake=_fake_sort,
    batch=batch_in_front(lambda: sort_p),
)
