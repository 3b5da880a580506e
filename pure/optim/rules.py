"""Update rules: what is left of an optimizer once all that they share is taken out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import Columns
from puremoe.kernels.reference.adam import Options, Scalars, updated
from puremoe.pure import tree
from puremoe.pure.optim import primitives
from puremoe.pure.tree import Tree

Scalar = float | Tensor


class UpdateRule(NamedTuple):
    """How one parameter moves, for ``optimizer``. Both functions are plain torch.

    Attributes:
        init: ``init(param)`` gives the parameter's first state, any pytree of tensors.
        update: ``update(grad, state, param, count)`` gives ``(direction, state)``, and the step
            subtracts the rate times that direction. The gradient is already unscaled and clipped,
            both tensors have at least float32, and ``count`` is the steps taken before.
        elementwise: No entry's direction needs another entry, so the rule may run on shards.
    """

    init: Callable[[Tensor], Tree]
    update: Callable[[Tensor, Tree, Tensor, Tensor], tuple[Tensor, Tree]]
    elementwise: bool = False

    @property
    def moments(self) -> "Moments | None":
        return None

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        """The parameter's ``mu`` and ``nu``."""
        state = self.init(p.to(torch.promote_types(p.dtype, torch.float32)))
        if not all(isinstance(x, Tensor) for x in tree.leaves(state)):
            raise TypeError(f"optimizer.init: the rule's state is {state!r:.80}; use only tensors")
        return tree.map(Tensor.clone, state), ()  # It may be the parameter, or one tensor twice.

    def apply(self, columns: Columns, scalars: Scalars, options: Options) -> Sequence[Tree]:
        """The columns from the parameters on, after a step, end to end."""
        grads, params, states, _, residuals = columns
        flat = [tree.flatten(states[i] if states else ()) for i in range(len(params))]

        def direction(i: int, g: Tensor, p: Tensor) -> tuple[Tensor, list[Tensor]]:
            old, structure = flat[i]
            move, state = self.update(g, tree.unflatten(structure, old), p, scalars.steps)
            new, found = tree.flatten(state)
            shapes = [[tuple(x.shape) for x in xs] for xs in ([move, *new], [p, *old])]
            if found.paths() != structure.paths() or shapes[0] != shapes[1]:
                raise ValueError(
                    f"optimizer.step: the rule gave a direction and a state {found} of shapes "
                    f"{shapes[0]}, but must give {structure} and {shapes[1]}"
                )
            return move, new

        kept = [leaves for leaves, _ in flat]
        rows = list(updated(grads, params, kept, residuals, scalars, options, direction))
        mu = [tree.unflatten(flat[i][1], row[1]) for i, row in enumerate(rows) if states]
        return [*(row[0] for row in rows), *mu, *(x for row in rows for x in row[2])]


class Moments(NamedTuple):
    """The rule of Adam with two running means, and of SGD with one or none. It has kernels."""

    count: int  # type: ignore[assignment]
    b1: Scalar
    b2: Scalar = 0.0
    eps: Scalar = 0.0
    bias_correction: bool = False
    elementwise: bool = True

    @property
    def moments(self) -> "Moments":
        return self

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        return zeros() if self.count > 0 else (), zeros() if self.count > 1 else ()

    def apply(self, columns: Columns, scalars: Scalars, options: Options) -> Sequence[Tree]:
        return primitives.update(*columns, *scalars, *options)
