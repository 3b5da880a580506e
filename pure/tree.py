"""Pytrees: optree's speed, and every node that ``torch.func`` would open.

``None`` is an empty node, and a dict's leaves come in the order of its sorted keys.
"""

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree
import torch

from puremoe.kernels.cpu.columns import columns
from puremoe.pure import internals

Tree = Any
Structure = optree.PyTreeSpec
IsLeaf = Callable[[Any], bool] | None

_NAMESPACE = "puremoe"
_adopted: dict[type, Any] = {}


@internals.run_while_tracing
def _adopt_torch_nodes() -> None:
    """Teach optree the classes that were registered only with torch since the last call."""
    if _adopted == internals.TORCH_NODES:
        return
    for cls, node in list(internals.TORCH_NODES.items()):
        if isinstance(cls, type) and not optree.register_pytree_node.get(cls, namespace=_NAMESPACE):
            _adopt(cls, node)
    _adopted.clear()
    _adopted.update(internals.TORCH_NODES)


def _adopt(cls: type, node: Any) -> None:
    optree.register_pytree_node(
        cls,
        node.flatten_fn,
        lambda context, children: node.unflatten_fn(children, context),
        namespace=_NAMESPACE,
    )


def flatten(tree: Tree, *, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and the structure that ``unflatten`` puts them back into."""
    _adopt_torch_nodes()
    if torch.compiler.is_compiling():
        internals.trace_constant_dicts()
    return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)


def of_type(kind: type) -> IsLeaf:
    """An ``is_leaf`` for the usual leaves, which takes half the time of optree's own search."""
    return None if torch.compiler.is_compiling() else type.__instancecheck__.__get__(kind)


def types(values: Iterable[Any]) -> set[type]:
    if torch.compiler.is_compiling():
        return {type(x) for x in values}
    return {*builtins.map(type, values)}  # Twice as quick.


def flatten_up_to(structure: Structure, tree: Tree) -> list[Any]:
    """What ``tree`` holds where ``structure`` has leaves; ``ValueError`` if they do not match."""
    if torch.compiler.is_compiling():
        # Dynamo 2.11 cannot compare two dataclass types, as optree's own check does.
        values, found = flatten(tree)
        if found.paths() == structure.paths():
            return values
    return structure.flatten_up_to(tree)


def plain_columns(trees: list[Tree]) -> list[list[Any]] | None:
    """The first tree's leaves, and ``flatten_up_to`` of the others, without finding a structure.

    Of ``()`` that is an empty list. The result is ``None`` unless the rest match, and the first has
    only tensors in Python's own containers.
    """
    return None if torch.compiler.is_compiling() else columns(trees)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    return optree.tree_unflatten(structure, leaves)


def leaves(tree: Tree, *, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf=is_leaf)[0]


def map(f: Callable[..., Any], tree: Tree, *others: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Apply ``f`` to each leaf of ``tree`` and to what ``others`` hold in the same place."""
    values, structure = flatten(tree, is_leaf=is_leaf)
    beside = [flatten_up_to(structure, other) for other in others]
    return unflatten(structure, [f(*row) for row in zip(values, *beside, strict=True)])


def broadcast(prefix: Tree, tree: Tree, *, is_leaf: IsLeaf = None) -> list[Any]:
    """One value for each leaf of ``tree``: the leaf of ``prefix`` that stands above it.

    Here ``None`` in ``prefix`` is a value. Raises ``ValueError`` if ``prefix`` is not a prefix.
    """
    values, structure = flatten(
        prefix, is_leaf=lambda x: x is None or (is_leaf is not None and is_leaf(x))
    )
    return [values[i] for i in owners(structure, tree)]


def owners(prefix: Structure, tree: Tree, structure: Structure | None = None) -> list[int]:
    """For each leaf of ``tree``, the number of the leaf of ``prefix`` that stands above it.

    They are matched by path, since an ``OrderedDict`` has its leaves in another order than a dict.
    ``structure`` is that of ``tree``, if it is known.
    """
    structure = flatten(tree)[1] if structure is None else structure
    if not torch.compiler.is_compiling() and prefix == structure:
        return [*range(structure.num_leaves)]  # Listing the paths would take a step's time.
    flatten_up_to(prefix, tree)  # For its ValueError.
    numbers = {path: i for i, path in enumerate(prefix.paths())}

    def above(path: tuple[Any, ...]) -> int:
        while path and path not in numbers:
            path = path[:-1]
        return numbers[path]

    return [above(path) for path in structure.paths()]


def map_parts(
    f: Callable[[Tree], Tree], rest: Callable[[Any], Any], x: Tree, is_part: Callable[[Any], bool]
) -> Tree:
    """``f`` of each outermost subtree that ``is_part``, and ``rest`` of every other leaf."""
    return map(lambda node: f(node) if is_part(node) else rest(node), x, is_leaf=is_part)


def is_prefix(prefix: Tree, tree: Tree) -> bool:
    """As for ``broadcast``."""
    try:
        flatten_up_to(flatten(prefix, is_leaf=lambda x: x is None)[1], tree)
    except ValueError:
        return False
    return True


def paths(tree: Tree, root: str, *, is_leaf: IsLeaf = None) -> list[str]:
    """Each leaf's name as a user would type it, for error messages.

    >>> paths({"experts": {"up": 0}, "scales": [1]}, "params")
    ['params["experts"]["up"]', 'params["scales"][0]']
    """
    accessors: Sequence[Any] = flatten(tree, is_leaf=is_leaf)[1].accessors()
    return [accessor.codify(root).replace("'", '"') for accessor in accessors]
