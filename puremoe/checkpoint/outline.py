"""What a manifest says of its tree, which stands in for ``like`` or fills the open parts of one."""

from collections import OrderedDict, namedtuple
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from puremoe.checkpoint import nodes
from puremoe.checkpoint.manifest import NAME, Json
from puremoe.checkpoint.settings import DTYPES
from puremoe.checkpoint.share import ARRAYS
from puremoe.checkpoint.ties import lookalikes
from puremoe.pure import tree
from puremoe.pure.tree import Tree

DEEPEST = 100


class _Unknown(Exception):
    """The checkpoint has nothing by this name, or cannot say what holds its leaves."""


class Outline:
    def __init__(self, folder: Path, contents: Json) -> None:
        self.folder, self.leaves = folder, contents["leaves"]
        self.nodes, self.ties = contents.get("nodes", {}), contents.get("ties", {})
        self._has_ties = "nodes" in contents
        self._tensors: dict[str, Tensor] = {}
        self._seen: set[str] = set()

    def completed(self, like: Tree) -> Tree:
        """``like``, with what is stored in the place of each ``...``, and its lists' lengths."""
        try:
            return self._completed(like, "")
        except _Unknown as error:
            raise ValueError(f"load: {self.folder} {error}") from None
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"load: {self.folder / NAME} is corrupted: it describes no tree: {error!r:.200}"
            ) from None

    def is_whole(self, x: Any) -> bool:
        """Whether ``x`` is one of the stand-ins, which have the shapes of whole values."""
        return id(x) in self._ids

    def check_untied(self, loaded: dict[str, Any]) -> None:
        """A file from version 0.1.0 does not say whether leaves with equal values were one."""
        if self._has_ties:
            return
        names = [x for x in self._tensors if x in loaded and not x.endswith(".clean_logits")]
        if pair := lookalikes({name: loaded[name] for name in names}):
            raise ValueError(
                f"load: tree{pair[0]} and tree{pair[1]} have the same values, and {self.folder} is "
                "too old to say whether they were tied. Give them in like, tied or not."
            )

    @cached_property
    def _ids(self) -> set[int]:
        return {*map(id, self._tensors.values())}

    @cached_property
    def _inferred(self) -> Json:
        return nodes.inferred(self.leaves)

    def _completed(self, like: Tree, root: str) -> Tree:
        members, structure = tree.flatten(like, is_leaf=_is_open)
        if not any(map(_is_open, members)):
            return like
        names = tree.paths(like, root, is_leaf=_is_open)
        return tree.unflatten(structure, map(self._filled, members, names))

    def _filled(self, x: Any, name: str) -> Tree:
        if x is ...:
            return self._stored(name, 0)
        if not _is_open(x):
            return x
        node = self._node(name) or {}
        length = node["length"] if node.get("type") == "list" else len(x)
        if name not in self.nodes:  # The names of leaves do not show entries that have none.
            length = max(length, len(x))
        return [
            self._completed(x[i] if i < len(x) else ..., nodes.item_name(name, i))
            for i in range(length)
        ]

    def _node(self, name: str) -> Json | None:
        return self.nodes.get(name) or self._inferred.get(name)

    def _stored(self, name: str, depth: int) -> Tree:
        if depth > DEEPEST:
            raise _Unknown(f"is nested more than {DEEPEST} deep, which is the limit without like")
        if name in self._seen:
            raise ValueError(f"tree{name} occurs twice")
        self._seen.add(name)
        if name in self.leaves:
            return self._leaf(name)
        if (node := self._node(name)) is None:
            if any(leaf.startswith((f"{name}[", f"{name}.")) for leaf in self.leaves):
                raise _Unknown(f"has keys or a class of your own at tree{name}; give it in like")
            raise _Unknown(f"has nothing for like{name}")
        children = [self._stored(child, depth + 1) for child in nodes.child_names(name, node)]
        made = _container(node, children)
        if node["type"] == "Routing" and name not in self.nodes and made.clean_logits is not None:
            return made._replace(chosen=torch.empty_like(made.kept))  # Version 0.1.0 had none.
        return made

    def _leaf(self, name: str) -> Any:
        if "value" in self.leaves[name]:
            return 0  # Any value stands for any other.
        x, kind = self._tensor(name), self.nodes.get(name, {}).get("type")
        return x if kind is None else x.numpy() if kind == "array" else x.numpy()[()]

    def _tensor(self, name: str) -> Tensor:
        """It has no values, but shares its memory as the saved one did."""
        if name not in self._tensors:
            leaf = self.leaves[name]
            if (tie := self.ties.get(name)) is None:
                device = "cpu" if name in self.nodes else "meta"  # NumPy has no meta device.
                x = torch.empty(
                    leaf["shape"], dtype=DTYPES[f"torch.{leaf['dtype']}"], device=device
                )
            else:
                x = self._tensor(tie["base"])
                x = x if tie["view"] is None else x.as_strided(*tie["view"])
            self._tensors[name] = x
        return self._tensors[name]


def _is_open(x: Any) -> bool:
    """A list of a model's layers has matrices, and another length would be another model."""
    if type(x) is not list:
        return x is ...
    return not any(isinstance(y, (Tensor, *ARRAYS)) and y.ndim > 1 for y in tree.leaves(x))


def _container(node: Json, children: list[Any]) -> Any:
    kind = node["type"]
    if kind in ("dict", "OrderedDict"):
        return (dict if kind == "dict" else OrderedDict)(zip(node["keys"], children, strict=True))
    if kind == "namedtuple":
        return _named_tuple(*node["fields"])(*children)
    if kind in nodes.OURS:
        cls = nodes.OURS[kind]
        empty = dict.fromkeys(cls._fields, () if kind == "OptimizerState" else None)
        return cls(**empty | dict(zip(node["fields"], children, strict=True)))
    return {"list": children, "tuple": tuple(children), "None": None}[kind]


@cache
def _named_tuple(*fields: str) -> Any:
    """The saved class is code, and so cannot come back. One with the same fields does."""
    return namedtuple("Saved", fields)  # type: ignore[misc]
