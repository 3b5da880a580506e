"""Refusing to overwrite leaves that share memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels.overlap import find_overlap, may_overlap_itself
from puremoe.pure import tree
from puremoe.pure.optim.groups import Leaves
from puremoe.pure.primitive import Operation, primitive

_REMEDY = (
    "share memory, so they cannot be donated. Keep a tied weight in the tree once, clone one of "
    "them, or pass donate=False."
)


def check_donation(caller: str, leaves: Leaves, *, has_memory: bool) -> Tensor | None:
    """Raise if writing one leaf would change another, itself or a gradient.

    While compiling it returns True in a tensor. Use that, or the compiler will drop the check.
    """
    found = [
        ((c, i), x)
        for c in (1, 2, 3, 4, 0)
        for i, entry in enumerate(leaves.columns[c])
        for x in ([entry] if isinstance(entry, Tensor) else tree.leaves(entry))
    ]
    places, tensors = [place for place, _ in found], [x for _, x in found]
    first_read = len(tensors) - len(leaves.columns[0])
    written, read = tensors[:first_read], tensors[first_read:]
    for place, x in zip(places, written, strict=False):
        if may_overlap_itself(x):
            raise ValueError(
                f"{caller}: {leaves.path(*place)} is a broadcast view, or has entries that share "
                "memory in another way, so it cannot be donated. Clone it, or pass donate=False."
            )
    if pair := (find_overlap if has_memory else _find_repeat)(written, read):
        first, second = (leaves.path(*places[i]) for i in pair)
        raise ValueError(f"{caller}: {first} and {second} {_REMEDY}")
    return _apart_p(written, read, caller) if written and torch.compiler.is_compiling() else None


def _find_repeat(written: Sequence[Tensor], read: Sequence[Tensor]) -> tuple[int, int] | None:
    seen: dict[Tensor, int] = {}  # By identity. Dynamo 2.11 can trace this, but not id().
    for i, x in enumerate([*written, *read]):
        if x in seen:
            return seen[x], i
        if i < len(written):
            seen[x] = i
    return None


def _check_apart(written: list[Tensor], read: list[Tensor], caller: str) -> Tensor:
    storages: dict[torch.UntypedStorage, tuple[list[Tensor], list[Tensor]]] = {}
    for side, tensors in enumerate((written, read)):
        for x in tensors:
            storages.setdefault(x.untyped_storage(), ([], []))[side].append(x)
    for mine, others in storages.values():
        if len(mine + others) > 1 and find_overlap(
            mine, others, lambda x: 1 + x.storage_offset() * x.itemsize
        ):
            raise ValueError(f"{caller}: two views among params, grads and state {_REMEDY}")
    return written[0].new_ones((), dtype=torch.bool)


# Dynamo cannot look at storages. A shape rule can while it compiles, and a kernel at every call.
_apart_p: Operation = primitive(
    "apart(Tensor[] written, Tensor[] read, str caller) -> Tensor",
    kernel=_check_apart,
    fake=lambda written, read, caller: _check_apart(written, [], caller),
    batch=lambda size, dims, *args: (_apart_p(*args), None),
)
