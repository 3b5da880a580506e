"""The containers of a tree as JSON, each by its path, so that it can be loaded without ``like``.

A node has a ``type``. A ``dict`` or an ``OrderedDict`` has ``keys``, a ``list`` or a ``tuple`` a
``length``, and a named tuple ``fields``. ``None``, ``array`` and ``scalar`` have nothing more: the
last two say that a leaf was NumPy's.
"""

import ast
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from puremoe.checkpoint.manifest import Json
from puremoe.pure import tree
from puremoe.pure.layer.statistics import RoutingStats
from puremoe.pure.optim import LossScale, OptimizerState
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.routers.routing import Routing
from puremoe.pure.tree import Tree
from puremoe.pure.weights import STAND_INS

OURS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (LossScale, OptimizerState, Plan, Routing, RoutingStats, *STAND_INS)
}

_KEYS = (type(None), bool, int, float, str)
_STEP = re.compile(r'\.\w+|\[-?\d+\]|\["(?:[^"\\]|\\.)*"\]')
# The fields that always have a leaf, where others may be empty.
_TELLING = {"OptimizerState": {"count", "grad_norm"}, "Routing": {"experts", "weights"}}


def item_name(name: str, key: Any) -> str:
    """As ``tree.paths`` writes it."""
    return name + f"[{key!r}]".replace("'", '"')


def child_names(name: str, node: Json) -> Iterator[str]:
    if "fields" in node:
        return (f"{name}.{field}" for field in node["fields"])
    keys = node["keys"] if "keys" in node else range(node.get("length", 0))
    return (item_name(name, key) for key in keys)


def described(values: Tree) -> Json:
    """The nodes of ``values``. Classes of the user's own are left out, with all that they hold."""
    nodes, pending = {}, [("", values)]
    while pending:
        name, x = pending.pop()
        if (node := _node(x)) is not None:
            nodes[name] = node
            if isinstance(x, (dict, list, tuple)):
                children = x.values() if isinstance(x, dict) else x
                pending += zip(child_names(name, node), children, strict=True)
    return nodes


def _node(x: Any) -> Json | None:
    kind = type(x)
    if kind in (dict, OrderedDict, defaultdict) and all(type(key) in _KEYS for key in x):
        return {"type": "OrderedDict" if kind is OrderedDict else "dict", "keys": list(x)}
    if kind in (list, tuple):
        return {"type": kind.__name__, "length": len(x)}
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        is_ours = OURS.get(kind.__name__) is kind
        return {"type": kind.__name__ if is_ours else "namedtuple", "fields": list(x._fields)}
    if isinstance(x, (np.ndarray, np.generic)) and x.dtype.name != "bfloat16":
        return {"type": "array" if isinstance(x, np.ndarray) else "scalar"}
    if x is None:
        return {"type": "None"}
    return None if tree.leaves(x) else {"type": "tuple", "length": 0}


def inferred(names: Iterable[str]) -> Json:
    """The nodes that leaves' names show, for a checkpoint or a class that has none.

    A node is left out if one of its keys cannot be read from a name.
    """
    steps: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        at = 0
        while at < len(name):
            step = match[0] if (match := _STEP.match(name, at)) else name[at:]
            steps[name[:at]][step] = None
            at += len(step)
    nodes = {}
    for name, found in steps.items():
        with suppress(SyntaxError, ValueError):
            nodes[name] = _inferred_node([*found])
    return nodes


def _inferred_node(steps: list[str]) -> Json:
    if not all(map(_STEP.fullmatch, steps)):
        raise ValueError
    if all(step[0] == "." for step in steps):
        fields = [step[1:] for step in steps]
        for name, cls in OURS.items():
            if _TELLING.get(name, {*cls._fields}) <= {*fields} <= {*cls._fields}:
                return {"type": name, "fields": fields}
        return {"type": "namedtuple", "fields": fields}
    keys = [ast.literal_eval(step[1:-1]) for step in steps]
    if {*keys} == {*range(len(keys))}:
        return {"type": "list", "length": len(keys)}
    return {"type": "dict", "keys": keys}
