"""A run's checkpoint, which resumes under any layout.

A pipeline keeps its blocks stacked, and any other layout keeps a list of them. Each saves what it
has, and reads the other form by asking only for what this rank will hold.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import optree
from torch import Tensor

import puremoe as pm

Run = tuple[Any, Any, Any]  # The parameters, the optimizer's state and the routers' memory.

_STACKED = ", stacked"


def save(folder: Path, kind: str, run: Run, mesh: Any, specs: Any) -> None:
    """``kind`` has the flags that the shapes do not show."""
    saved = {"model": kind + _STACKED * _is_stacked(run), "run": run}
    pm.save(folder, saved, mesh=mesh, specs=mesh and {"model": None, "run": specs})


def load(folder: Path, kind: str, run: Run, mesh: Any, specs: Any) -> Run:
    """This rank's part of the saved run, in the form of ``run``, which it may overwrite."""
    head = pm.load(folder, like={"model": kind, "run": (None, None, ...)}, mesh=mesh, partial=True)
    if (flags := head["model"].removesuffix(_STACKED)) != kind:
        raise ValueError(f"{folder} was trained with {flags}, not {kind}")
    if (layers := len(head["run"][2])) != len(run[2]):
        raise ValueError(f"{folder} was trained with --layers {layers}, not {len(run[2])}")
    specs = optree.tree_broadcast_prefix(specs or pm.P(), run)  # type: ignore[arg-type]

    def read(like: Run, specs: Any, partial: bool = False) -> Run:
        like_all, all_specs = {"model": kind, "run": like}, mesh and {"model": None, "run": specs}
        return pm.load(folder, like=like_all, mesh=mesh, specs=all_specs, partial=partial)["run"]

    def listed(f: Callable[..., Any], *trees: Any) -> Any:
        return _on_blocks(lambda *xs: [_each(f, *xs, layer=i) for i in range(layers)], *trees)

    if head["model"].endswith(_STACKED) == _is_stacked(run):
        return read(run, specs)
    if _is_stacked(run):
        views = listed(lambda x, spec, layer: _own_layer(x, spec, layer, mesh), run, specs)
        values = read(views, listed(lambda spec, layer: pm.P(*spec.dims[1:]), specs), partial=True)
    else:
        like = _on_blocks(lambda blocks: _each(_blank_stack, blocks[0], layers=layers), run)
        cuts = _on_blocks(lambda cuts: _each(lambda spec: pm.P(None, *spec.dims), cuts[0]), specs)
        views, values = run, listed(lambda x, layer: x[layer], read(like, cuts))
    _each(Tensor.copy_, views, values)
    return run


def _is_stacked(run: Run) -> bool:
    return not isinstance(run[0]["blocks"], list)


def _each(f: Callable[..., Any], *trees: Any, **options: Any) -> Any:
    return optree.tree_map(lambda *leaves: f(*leaves, **options), *trees)


def _on_blocks(f: Callable[..., Any], *trees: Any) -> Any:
    """The first tree, with ``f`` of the blocks in each part that is shaped like the model."""

    def is_model(node: Any) -> bool:
        return isinstance(node, dict) and "blocks" in node

    def one(*nodes: Any) -> Any:
        first = nodes[0]
        return {**first, "blocks": f(*(x["blocks"] for x in nodes))} if is_model(first) else first

    return optree.tree_map(one, *trees, is_leaf=is_model)


def _blank_stack(x: Tensor, layers: int) -> Tensor:
    return x.new_empty(()).expand(layers, *x.shape)


def _own_layer(stack: Tensor, spec: pm.P, layer: int, mesh: Any) -> Tensor | None:
    """That layer's entry in this rank's part of a stack, if it has one."""
    piece = 0
    for axis in spec.dims[0] if hasattr(mesh, "coordinates") else ():  # Simulated ranks hold all.
        piece = piece * mesh.shape[axis] + mesh.coordinates[axis]
    return stack[layer % len(stack)] if layer // len(stack) == piece else None
