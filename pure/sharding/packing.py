"""Applying a collective to many leaves, the small ones in one message."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.runtime.communication import IMMOVABLE
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import dtensor_problem
from puremoe.pure.sharding.mesh import Group
from puremoe.pure.sharding.specs import leaf_names
from puremoe.pure.tracking.buckets import PER_MESSAGE, SMALL_BYTES
from puremoe.pure.tree import Tree

Collective = Callable[[Group, Tensor], Tensor]
Reshape = Callable[[int, Tensor], Tensor]


def _same(i: int, x: Tensor) -> Tensor:
    return x


class Leaves:
    """The tensors that a collective was given, and the group that it sends them in."""

    def __init__(self, who: str, values: Tree, group: Group, root: str = "x") -> None:
        self.who, self.values, self.group, self.root = who, values, group, root
        # A lone tensor is the common case, and torch.compile is slow to trace any flattening.
        lone = isinstance(values, Tensor)
        self.structure: tree.Structure | None
        self.tensors, self.structure = ([values], None) if lone else tree.flatten(values)
        self.places = [*range(len(self.tensors))]
        for i, x in enumerate(self.tensors):
            if problem := _problem(x):
                raise TypeError(f"{who}: {self.name(i)} {problem}")

    def name(self, i: int) -> str:
        return leaf_names(self.values, self.root)[self.places[i]]

    def only(self, members: list[int], group: Group) -> "Leaves":
        """Some of the tensors, to send in another group."""
        some = Leaves(self.who, [self.tensors[i] for i in members], group, self.root)
        some.values, some.places = self.values, members
        return some

    def lift(self) -> "Leaves":
        """For a collective that takes each rank's own value."""
        self.tensors = tracking.lift(self.tensors, self.group.axes, f"the operand of {self.who}")
        return self

    def rebuild(self, tensors: list[Tensor]) -> Tree:
        return tensors[0] if self.structure is None else tree.unflatten(self.structure, tensors)

    def send(
        self,
        collective: Collective,
        gives: int,
        *,
        before: Reshape = _same,
        after: Reshape = _same,
        leading: int = 0,
        small: int = SMALL_BYTES,
    ) -> list[Tensor]:
        """Apply ``collective``, which acts alike on all entries behind the ``leading`` dimensions.

        Packing is made of differentiable operations, so gradients travel together as well.

        Args:
            gives: What the results are along the group's axes, as ``tracking.sent`` takes it.
            before: Readies each leaf, given its position.
            after: Finishes each result in the same way.
        """

        def run() -> list[Tensor]:
            ready = [before(i, x) for i, x in enumerate(self.tensors)]
            results = self._send(collective, ready, gives, leading, small)
            return [after(i, y) for i, y in enumerate(results)]

        results = tracking.untracked(run)
        tracking.sent(results, self.tensors, self.group.axes, gives)
        return results

    def _send(
        self, collective: Collective, tensors: list[Tensor], gives: int, leading: int, small: int
    ) -> list[Tensor]:
        group = self.group
        if group.checks:
            labels = [f"{self.name(i)} in {self.who}" for i in range(len(tensors))]
            pairs = zip(labels, tensors, strict=True)
            return [collective(group.labelled(label), x) for label, x in pairs]
        if len(tensors) < 2 or not group.packs:
            return [collective(group, x) for x in tensors]
        results = list(tensors)
        widths = [math.prod(x.shape[leading:]) for x in tensors]
        # A compiler would give an unused leaf a gradient of zeros, which its record may make NaN.
        is_compiling = torch.compiler.is_dynamo_compiling()
        alone = tracking.have_history(self.tensors) if is_compiling else [False] * len(tensors)
        for members in _messages(tensors, widths, tracking.kinds(self.tensors), alone, small):
            if len(members) == 1:
                results[members[0]] = collective(group, tensors[members[0]])
                continue
            flat = [tensors[i].reshape(*tensors[i].shape[:leading], widths[i]) for i in members]
            label = tracking.shapes([tensors[i] for i in members], leading)
            packed = torch.cat(flat, -1)
            arrived = collective(group.labelled(f"leaves of shapes {label}"), packed)
            for i, part in zip(
                members, arrived.split([widths[i] for i in members], -1), strict=True
            ):
                # As views, the results would be misaligned and would keep each other alive.
                results[i] = part.reshape(part.shape[:-1] + tensors[i].shape[leading:]).clone()
            if not is_compiling:
                _spare_unused(packed, [results[i] for i in members], group, gives)
        return results


def _spare_unused(packed: Tensor, results: list[Tensor], group: Group, gives: int) -> None:
    """Give no gradient, in place of zeros, to a leaf whose result no rank has used."""
    for joined, *parts in zip(*map(internals.wrappings, (packed, *results)), strict=False):
        if joined.grad_fn is None or any(x.grad_fn is None for x in parts):
            continue
        used = [False] * len(parts)

        def note(i: int, grads: Any, used: list[bool] = used) -> None:
            used[i] = grads[0] is not None

        def spare(grads: Any, _: Any, used: list[bool] = used) -> Any:
            anywhere = used[:] if gives == tracking.WHOLE else group.any(used[:])
            used[:] = [False] * len(used)
            return tuple([g if on else None for g, on in zip(grads, anywhere, strict=True)])

        for i, x in enumerate(parts):
            x.grad_fn.register_prehook(partial(note, i))  # type: ignore[union-attr]
        joined.grad_fn.register_hook(spare)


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


def _messages(
    tensors: list[Tensor],
    widths: list[int],
    kinds: Sequence[int],
    alone: Sequence[bool],
    small: int,
) -> list[list[int]]:
    """Which leaves share a message. Ranks must agree on it, so only what they share may count."""
    messages: list[list[int]] = []
    filling: dict[tuple[torch.dtype, str, int], tuple[list[int], int]] = {}
    for i, x in enumerate(tensors):
        size, kind = widths[i] * x.element_size(), (x.dtype, str(x.device), kinds[i])
        if size > small or alone[i]:
            messages.append([i])
            continue
        members, used = filling.get(kind, ([], 0))
        if not members or used + size > PER_MESSAGE * small:
            members, used = [], 0
            messages.append(members)
        members.append(i)
        filling[kind] = members, used + size
    return messages
