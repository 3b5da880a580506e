"""Telling that ``move_experts`` has renumbered a layer, which some routers would get wrong.

The mark must pass through every transform and optimizer, and yet leave the tree's keys and leaves
as they were. So the gate's parameters become a ``defaultdict``: pytree libraries keep its factory,
and match it with a plain dict.
"""

from collections import defaultdict
from typing import Any, NoReturn

from puremoe.pure import tree
from puremoe.pure.routers.routing import traits_of
from puremoe.pure.tree import Tree


def renumbered() -> NoReturn:
    raise KeyError("the gate has no such parameter")


def mark(layer: dict[str, Any]) -> None:
    layer["router"] = defaultdict(renumbered, layer["router"])


def is_marked(node: Any) -> bool:
    return isinstance(node, defaultdict) and node.default_factory is renumbered


def layers(x: Tree) -> dict[str, dict[str, Any]]:
    """The layers' parameters within ``x``, by their paths."""
    pairs = zip(tree.paths(x, "", is_leaf=is_layer), tree.leaves(x, is_leaf=is_layer), strict=True)
    return {name: node for name, node in pairs if is_layer(node)}


def is_layer(node: Any) -> bool:
    return isinstance(node, dict) and {"router", "experts"} <= node.keys()


def check_router(gate: Any, router: Any) -> None:
    if is_marked(gate) and not traits_of(router).symmetric:
        raise ValueError(
            f"moe: move_experts has renumbered these experts, and {type(router).__name__} may "
            "choose by the old numbers. If it means the new ones, as a later recording does, say "
            'so with params["router"] = dict(params["router"]).'
        )
