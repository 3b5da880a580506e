"""One optimizer for each part of a tree."""

from collections.abc import Callable, Hashable, Mapping

from puremoe.pure import tree
from puremoe.pure.optim.optimizers import Optimizer, following, scheme_of
from puremoe.pure.optim.recipe import Recipe, Scheme, check_recipe, for_each_leaf
from puremoe.pure.optim.rules import Option
from puremoe.pure.tree import Tree

_FROZEN = Scheme("", (None,))


def partition(
    optimizers: Mapping[Hashable, Optimizer | None],
    labels: Tree | Callable[[Tree], Tree],
    *,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Give each labelled part of the parameters its own optimizer, with one state for all.

    Every norm is that of all the gradients but the frozen ones, and a step that one part would
    skip is skipped by all. A tree among a part's options still describes all the parameters.

    Args:
        optimizers: For each label, one of ours; or ``None``, which freezes the part and keeps no
            state for it.
        labels: A tree with the structure of the parameters or of their top levels, or a function
            that makes one from the parameters.
        max_grad_norm: Takes the place of each optimizer's own.

    >>> both = partition({"fast": sgd(1.0), "frozen": None}, ["fast", "frozen"])
    >>> params = [torch.ones(1), torch.ones(1)]
    >>> both.step(params, params, both.init(params))[0]
    [tensor([0.]), tensor([1.])]
    """
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError("partition: optimizers must be a dict from labels to optimizers or None")
    recipes: list[Recipe | None] = []
    schemes: dict[Hashable, tuple[int, Scheme]] = {}
    for label, optimizer in optimizers.items():
        if (scheme := _FROZEN if optimizer is None else scheme_of(optimizer)) is None:
            raise TypeError(
                f"partition: optimizers[{label!r}] is not one of ours. Make your own with "
                "pm.optimizer, and put shard_optimizer around the partition."
            )
        schemes[label] = len(recipes), scheme
        recipes += scheme.recipes
    for i, recipe in enumerate(recipes):
        if recipe is not None:
            limit = recipe.max_grad_norm if max_grad_norm is None else max_grad_norm
            skips = skip_nonfinite or recipe.skip_nonfinite
            recipes[i] = changed = recipe._replace(max_grad_norm=limit, skip_nonfinite=skips)
            check_recipe("partition", changed)

    def assign(params: Tree) -> list[int]:
        found = for_each_leaf("partition", "labels", labels, params, None, lambda x: x is None)
        for i, label in enumerate(found):
            if label not in schemes:
                raise ValueError(
                    f"partition: {tree.paths(params, 'params')[i]} has the label {label!r}, but "
                    f"there are optimizers only for {list(schemes)}"
                )
        parts = {label: scheme.parts(params, len(found)) for label, (_, scheme) in schemes.items()}
        return [schemes[label][0] + parts[label][i] for i, label in enumerate(found)]

    return following(Scheme("partition", tuple(recipes), assign))
