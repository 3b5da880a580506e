"""A fence around ``remat``'s first run, whose record is thrown away.

A tensor may leave that run by any side door: a list, an attribute, a hook. No search finds them
all, but autograd follows each one back to the inputs, where the fence refuses its gradient.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

from puremoe.pure import internals

_NODE = itemgetter(0)  # Of an edge. It is ``None`` where no gradient goes.


class Fence:
    """Made at a call, and used inside its ``autograd.Function``, which suspends the transforms.

    The stand-ins for ``tensors`` show their batch axes, as that function's own inputs do. With
    ``records=False`` they are constants, and only the closure is checked.

    In forward mode it stands only at the ``innermost_grads``. To it, the values that the other
    transforms see are the plain ones.
    """

    def __init__(self, who: str, tensors: Sequence[Tensor], *, records: bool) -> None:
        self._who, self._levels = who, internals.levels()
        self._own = internals.innermost_grads() if internals.in_forward_mode() else []
        self._levels = self._levels[-len(self._own) :]
        if records:
            pairs = zip(tensors, internals.apply(_Refuse, who, *tensors), strict=True)
            constant = self._plain if self._own else Tensor.detach
            self._inputs = [y if is_trained(x) else constant(y) for x, y in pairs]
        else:
            self._inputs = [*map(self._plain, tensors)]

    def run(
        self, f: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> tuple[list[Tensor], list["Record"]]:
        """The plain values of ``f`` on the stand-ins, and what each level recorded."""
        with internals.resume(self._levels), internals.grad_modes(reverse=True, forward=True):
            outputs = f(self._inputs)
        inputs = _by_level(self._inputs)
        records = [
            walk(roots.values(), inputs.get(level, {}))
            for level, roots in _by_level(outputs).items()
            if level in self._own or not self._own
        ]
        is_mapped = not self._own and any(map(internals.is_mapped, outputs))
        if is_mapped or any(x.escapes for x in records):
            raise ValueError(
                f"{self._who}: the function closes over a tensor that is being differentiated or "
                "mapped, which the backward pass could not follow. Pass that tensor as an argument."
            )
        return [*map(self._plain, outputs)], records

    def _plain(self, x: Tensor) -> Tensor:
        if self._own:
            return internals.without_levels(x, self._own)
        return internals.unwrapped(x).detach()


def is_trained(x: Tensor) -> bool:
    """Whether ``x`` is recorded at a level where ``remat`` can stand."""
    if not internals.in_forward_mode():
        return internals.is_recorded(x)
    own = internals.innermost_grads()
    return any(y.requires_grad and internals.level_of(y) in own for y in internals.wrappings(x))


class Record(NamedTuple):
    """What one level of autograd holds between a function's results and its arguments."""

    nodes: list[Node]
    operations: tuple[str, ...]
    reached: set[int]  # The positions of the arguments that a gradient would get to.
    escapes: bool  # Whether one would get to any other leaf.


def walk(outputs: Iterable[Tensor], inputs: Mapping[int, Tensor]) -> Record:
    """The record of ``outputs``, back to the ``inputs`` at their positions."""
    positions = {_edge(x): i for i, x in inputs.items()}
    pending = [_edge(y) for y in outputs if y.requires_grad]
    nodes: dict[Any, str] = {}
    reached, escapes = set(), False
    while pending:
        node, _ = edge = pending.pop()
        if (leaf := internals.leaf_of(node)) is not None:
            node, _ = edge = None, id(leaf)
        if edge in positions:
            reached.add(positions[edge])
        elif node is None:
            escapes = True
        elif node not in nodes:
            # torch.func gives an autograd.Function another name.
            nodes[node] = type(node).__name__.replace("Generated", "")
            pending += filter(_NODE, node.next_functions)
    return Record([*nodes], (*nodes.values(),), reached, escapes)


def _edge(x: Tensor) -> tuple[Any, int]:
    node = x.grad_fn
    return node, id(x) if node is None else x.output_nr


def _by_level(tensors: Sequence[Tensor]) -> dict[int, dict[int, Tensor]]:
    """The ``tensors`` that each level records, as it sees them, by their positions."""
    found: dict[int, dict[int, Tensor]] = {}
    for i, x in enumerate(tensors):
        for seen in internals.wrappings(x):
            if seen.requires_grad:
                found.setdefault(internals.level_of(seen), {})[i] = seen
    return found


class _Refuse(torch.autograd.Function):
    @staticmethod
    @internals.with_signature
    def forward(who: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors if internals.in_forward_mode() else tuple(x.detach() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.who = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> NoReturn:
        raise ValueError(
            f"{ctx.who}: a gradient has reached a tensor that the function stored, as in an "
            "attribute or a list. Only what it returns can be differentiated, so return it."
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, who: str, *tensors: Tensor) -> tuple[Any, Any]:
        return internals.apply(_Refuse, who, *tensors), (None,) * len(tensors)
