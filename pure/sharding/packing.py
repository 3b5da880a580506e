"""Applying a collective to many leaves, the small ones in one message."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from puremoe.kernels.runtime.communication import IMMOVABLE
from puremoe.pure import tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.sharding.mesh import Group
from puremoe.pure.sharding.specs import leaf_names
from puremoe.pure.tree import Tree

# Up to here a message's latency outweighs the two copies that packing takes.
SMALL_BYTES = 1 << 18
# Bounds the memory of those copies, in multiples of the largest small leaf.
_PER_MESSAGE = 64


class Leaves:
    """The tensors that a collective was given, and the group that it sends them in."""

    def __init__(self, who: str, values: Tree, group: Group, root: str = "x") -> None:
        self.who, self.values, self.group, self.root = who, values, group, root
        # A lone tensor is the common case, and torch.compile is slow to trace any flattening.
        lone = isinstance(values, Tensor)
        self.structure: tree.Structure | None
        self.tensors, self.structure = ([values], None) if lone else tree.flatten(values)
        for i, x in enumerate(self.tensors):
            if problem := _problem(x):
                raise TypeError(f"{who}: {self.name(i)} {problem}")

    def name(self, i: int) -> str:
        return leaf_names(self.values, self.root)[i]

    def rebuild(self, tensors: list[Tensor]) -> Tree:
        return tensors[0] if self.structure is None else tree.unflatten(self.structure, tensors)

    def send(
        self,
        collective: Callable[[Group, Tensor], Tensor],
        tensors: list[Tensor],
        *,
        leading: int = 0,
        small: int = SMALL_BYTES,
    ) -> list[Tensor]:
        """Apply ``collective``, which acts alike on all entries behind the ``leading`` dimensions.

        Packing is made of differentiable operations, so gradients travel together as well.
        """
        group = self.group
        if group.checks:
            labels = [f"{name} in {self.who}" for name in leaf_names(self.values, self.root)]
            pairs = zip(labels, tensors, strict=True)
            return [collective(group.labelled(label), x) for label, x in pairs]
        if len(tensors) == 1 or not group.packs:
            return [collective(group, x) for x in tensors]
        results = list(tensors)
        widths = [math.prod(x.shape[leading:]) for x in tensors]
        for members in _messages(tensors, widths, small):
            if len(members) == 1:
                results[members[0]] = collective(group, tensors[members[0]])
                continue
            flat = [tensors[i].reshape(*tensors[i].shape[:leading], widths[i]) for i in members]
            parts = collective(group, torch.cat(flat, -1)).split([widths[i] for i in members], -1)
            for i, part in zip(members, parts, strict=True):
                # As views, the results would be misaligned and would keep each other alive.
                results[i] = part.reshape(part.shape[:-1] + tensors[i].shape[leading:]).clone()
        return results


def _problem(x: object) -> str | None:
    """Why no collective can take ``x``."""
    if not isinstance(x, Tensor):
        return f"is a {type(x).__name__}, not a tensor"
    if x.is_nested:
        return "is a nested tensor; pad it, or send its rows with ragged_all_to_all"
    if x.layout != torch.strided:
        return f"has layout {x.layout}, but must be dense: call to_dense()"
    if x.dtype in IMMOVABLE:
        remedy = "call dequantize()" if x.is_quantized else "view it as torch.uint8"
        return f"is {x.dtype}, which cannot be sent; {remedy}"
    return dtensor_problem(x)


def _messages(tensors: list[Tensor], widths: list[int], small: int) -> list[list[int]]:
    """Which leaves share a message. Ranks must agree on it, so only what they share may count."""
    messages: list[list[int]] = []
    filling: dict[tuple[torch.dtype, str], tuple[list[int], int]] = {}
    for i, x in enumerate(tensors):
        size, kind = widths[i] * x.element_size(), (x.dtype, str(x.device))
        if size > small:
            messages.append([i])
            continue
        members, used = filling.get(kind, ([], 0))
        if not members or used + size > _PER_MESSAGE * small:
            members, used = [], 0
            messages.append(members)
        members.append(i)
        filling[kind] = members, used + size
    return messages
