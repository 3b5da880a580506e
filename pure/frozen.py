"""The gradient of a frozen leaf: zeros that tell an optimizer to leave the leaf alone."""

from typing import Any, Self

from torch import Tensor

from puremoe.pure import internals


class Frozen(Tensor):
    """A tensor like any other, and also a pytree node around a plain one.

    Whatever maps over a tree of gradients opens the node and closes it again, so the mark outlasts
    ``vmap``, collectives, clipping and accumulation. A tensor's type alone would not.
    """

    __torch_function__ = internals.plain_results  # Or ``p - lr * g`` would be frozen too.

    def __deepcopy__(self, memo: Any) -> Self:
        return mark_frozen(self.clone())


def mark_frozen(x: Any) -> Any:
    return x.as_subclass(Frozen) if isinstance(x, Tensor) else x


internals.register_node(Frozen, lambda x: ([x.view_as(x)], None), lambda xs, _: mark_frozen(*xs))
