"""A fence around ``remat``'s first run, whose record is thrown away.

A tensor may leave that run by any side door: a list, an attribute, a hook. No search finds them
all, but autograd follows each one back to the inputs, where the fence refuses its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

from puremoe.pure import internals


class Fence:
    """Made at a call, and used inside its ``autograd.Function``, which suspends the transforms.

    The stand-ins for ``tensors`` show their batch axes, as that function's own inputs do. With
    ``records=False`` they are constants, and only the closure is checked.
    """

    def __init__(self, tensors: Sequence[Tensor], *, records: bool) -> None:
        self._levels = internals.levels()
        if records:
            pairs = zip(tensors, _Refuse.apply(*tensors), strict=True)
            self._inputs = [y if internals.is_recorded(x) else y.detach() for x, y in pairs]
        else:
            self._inputs = [internals.unwrapped(x).detach() for x in tensors]

    def run(self, f: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[Tensor]:
        """The plain values of ``f`` on the stand-ins."""
        posts = _nodes(self._inputs)
        with internals.resume(self._levels), internals.grad_modes(reverse=True, forward=True):
            outputs = f(self._inputs)
        if _reaches_a_leaf(_nodes(outputs), posts) or any(map(internals.is_mapped, outputs)):
            raise ValueError(
                "remat: the function closes over a tensor that is being differentiated or mapped, "
                "which the backward pass could not follow. Pass that tensor as an argument."
            )
        return [internals.unwrapped(y).detach() for y in outputs]


def _reaches_a_leaf(roots: set[Node | None], posts: set[Node | None]) -> bool:
    """Whether a gradient could get from the ``roots`` to a leaf without passing the ``posts``."""
    pending, seen = roots - posts, roots | posts
    while pending:
        node = pending.pop()
        if node is None or not (edges := node.next_functions):
            return True
        new = {parent for parent, _ in edges if parent is not None} - seen
        pending |= new
        seen |= new
    return False


def _nodes(tensors: Sequence[Tensor]) -> set[Node | None]:
    """What made the ``tensors``, at each level that records them. A leaf has ``None``."""
    return {seen.grad_fn for x in tensors for seen in internals.wrappings(x) if seen.requires_grad}


class _Refuse(torch.autograd.Function):
    @staticmethod
    @internals.with_signature
    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> NoReturn:
        raise ValueError(
            "remat: a gradient has reached a tensor that the function stored, as in an attribute "
            "or a list. Only what it returns can be differentiated, so return that tensor."
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, *tensors: Tensor) -> tuple[Any, Any]:
        return _Refuse.apply(*tensors), (None,) * len(tensors)
