"""The stable counting sort that gives each assignment a row."""

from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.pure.primitive import Operation, batch_in_front, primitive


def _fake(experts: Tensor, kept: Tensor, num_experts: int, rows: int) -> tuple[Any, ...]:
    batch = experts.shape[:-2]
    shapes = experts.shape, (*batch, rows), (*batch, num_experts + 1)
    return tuple(experts.new_empty(shape, dtype=torch.int32) for shape in shapes)


# Returns the three fields of a ``Plan``. Rows go by expert, then by choice, then by token.
sort_p: Operation = primitive(
    "sort(Tensor experts, Tensor kept, int num_experts, SymInt rows) -> (Tensor, Tensor, Tensor)",
    kernel=lambda experts, *args: backend.load("routing", experts.device).sort(experts, *args),
    fake=_fake,
    batch=batch_in_front(lambda: sort_p),
)
