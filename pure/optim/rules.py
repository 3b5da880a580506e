"""Update rules: what is left of an optimizer once all that they share is taken out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import Columns
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.adam import Around, Options, Scalars
from puremoe.pure import tree
from puremoe.pure.optim import primitives
from puremoe.pure.sharding.specs import P
from puremoe.pure.tree import Structure, Tree

Scalar = float | Tensor
Schedule = Callable[[Tensor], Scalar]
Option = Scalar | Schedule | Tree  # A tree holds the first two.
# For some leaves, by their place in the columns: the parameter, and each slot that it has.
Rows = Iterable[tuple[int, Sequence[Tree]]]


class Whereabouts(NamedTuple):
    """Where the leaves that a rule is given lie: in the parameters' tree, and on the mesh."""

    params: Tree
    positions: Sequence[int]
    spec: Callable[[int], P]  # Of the leaf at a position.
    is_donated: bool  # Whether the rule may write its results over them, by address.

    @property
    def structure(self) -> Structure:
        return tree.flatten(self.params)[1]


class Rule(Protocol):
    @property
    def moments(self) -> int | None:
        """How many slots are like the parameter. ``None`` if the state is the rule's own affair."""

    @property
    def takes_shards(self) -> bool: ...

    @property
    def options(self) -> dict[str, Option]:
        """Its hyperparameters by name, in the order of ``Scalars.hyper``."""

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        """The parameter's first ``mu`` and ``nu``."""

    def apply(
        self, columns: Columns, scalars: Scalars, options: Options, where: Whereabouts
    ) -> Rows: ...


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
    def moments(self) -> None:
        return None

    @property
    def takes_shards(self) -> bool:
        return self.elementwise

    @property
    def options(self) -> dict[str, Option]:
        return {}

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        state = self.init(p.to(torch.promote_types(p.dtype, torch.float32)))
        if not all(isinstance(x, Tensor) for x in tree.leaves(state)):
            raise TypeError(f"optimizer.init: the rule's state is {state!r:.80}; use only tensors")
        return tree.map(Tensor.clone, state), ()  # It may be the parameter, or one tensor twice.

    def apply(self, columns: Columns, scalars: Scalars, options: Options, _: Any) -> Rows:
        _, params, states, _, residuals = columns
        dtypes = [x.dtype for x in (params[0], *tree.leaves(states[:1]), *residuals[:1])]
        around = Around(columns, scalars, options, wide(*dtypes))

        def one(i: int) -> list[Tree]:
            (g, w), (old, structure) = around.before(i), tree.flatten(states[i] if states else ())
            move, state = self.update(g, tree.unflatten(structure, old), w, scalars.steps)
            new, found = tree.flatten(state)
            shapes = [[tuple(x.shape) for x in xs] for xs in ([move, *new], [w, *old])]
            if found.paths() != structure.paths() or shapes[0] != shapes[1]:
                raise ValueError(
                    f"optimizer.step: the rule gave a direction and a state {found} of shapes "
                    f"{shapes[0]}, but must give {structure} and {shapes[1]}"
                )
            p, *rest = around.after(i, w, move, old, new)
            mu = [tree.unflatten(structure, rest[: len(old)])] if states else []
            return [p, *mu, *rest[len(old) :]]

        return [(i, one(i)) for i in range(len(params))]  # Any error comes before any write.


class Moments(NamedTuple):
    """The rule of Adam with two running means, and of SGD with one or none. It has kernels."""

    moments: int
    options: dict[str, Option]
    takes_shards: bool = True

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        return zeros() if self.moments > 0 else (), zeros() if self.moments > 1 else ()

    def apply(self, columns: Columns, scalars: Scalars, options: Options, _: Any) -> Rows:
        results, count = primitives.update(*columns, *scalars, *options), len(columns[0])
        return [(i, results[i::count]) for i in range(count)]
