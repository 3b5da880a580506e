"""An optimizer whose state is divided among the ranks that hold copies of the parameters."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure import tree
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.donation import check_donation
from puremoe.pure.optim.groups import Leaves
from puremoe.pure.optim.optimizers import Optimizer
from puremoe.pure.optim.recipe import difference
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.optim.step import have_memory, is_transformed
from puremoe.pure.sharding.collectives import psum, psum_scatter, shard, unshard
from puremoe.pure.sharding.mesh import Axis, Mesh, axis_names
from puremoe.pure.sharding.process import ProcessMesh
from puremoe.pure.sharding.specs import P, check_spec, leaf_specs
from puremoe.pure.tree import Tree

_WHO = "shard_optimizer"


class ShardedOptimizer(NamedTuple):
    """An ``Optimizer``'s two functions, for use inside ``shard_map``, and the state's specs."""

    init: Callable[[Tree], OptimizerState]
    step: Callable[..., tuple[Tree, OptimizerState]]
    state_specs: OptimizerState


class _Cut(NamedTuple):
    """How a leaf is cut beyond its own spec. With no ``dim`` it fits nowhere, and stays whole."""

    axes: tuple[str, ...]
    dim: int | None


def state_specs(state: OptimizerState, specs: Tree) -> OptimizerState:
    """The specs of an optimizer's ``state``, if its parameters have ``specs``."""
    if not isinstance(state, OptimizerState):
        raise TypeError(f"state_specs: state is a {type(state).__name__}; pass what init returned")
    slots = [specs if tree.leaves(slot) else P() for slot in (state.mu, state.nu, state.residual)]
    return OptimizerState(P(), *slots, P())  # type: ignore[arg-type, call-arg]


def shard_optimizer(
    optimizer: Optimizer, params: Tree, mesh: Mesh, specs: Tree, *, axis: Axis, sum_over: Axis
) -> ShardedOptimizer:
    """Have each rank along ``axis`` keep the state for, and update, only a part of each leaf.

    A step is a reduce-scatter, the optimizer's own step and an all-gather. The state's whole
    values are those of ``optimizer``, so a checkpoint of either loads into the other.

    Args:
        optimizer: Such as ``adamw(...)``.
        params: What this process holds of them (see ``to_local``). Only their shapes are kept.
        mesh: The mesh that ``init`` and ``step`` will run on.
        specs: Those of the parameters, and of their gradients.
        axis: The axes to divide the state along. A leaf is divided along those that its spec does
            not name, in the first dimension that allows it; if none does, it stays whole.
        sum_over: Those of them along which ``step`` is given each rank's share of the gradients,
            and must sum them. Pass ``()`` if the gradients are complete, as after a ``pvary``.
    """
    axes, summed = axis_names(_WHO, axis), axis_names(_WHO, sum_over)
    for name in axes:
        if name not in mesh.shape:
            raise ValueError(f'{_WHO}: there is no axis "{name}" in {mesh}')
    if not set(summed) <= set(axes):
        raise ValueError(f"{_WHO}: sum_over is {summed}, but must be among the axes {axes}")
    leaves, structure = tree.flatten(params)
    # Empty leaves show which parts the state has, and check the dtypes, without its memory.
    outline = optimizer.init(
        tree.map(lambda p: p.new_empty(0) if isinstance(p, Tensor) else p, params)
    )
    own, names = leaf_specs(_WHO, specs, params, "params"), tree.paths(params, "params")
    cuts = [_cut(*row, mesh, axes) for row in zip(names, leaves, own, strict=True)]
    finer = tree.unflatten(structure, map(_finer, own, cuts))

    def move(f: Callable[[list[Tensor], str, int | None], Any], values: Tree, order: Any) -> Tree:
        """Apply a collective along each axis in turn, to all the leaves that are cut alike."""
        moved = tree.flatten_up_to(structure, values)
        for cut in dict.fromkeys(cuts):
            members = [i for i, other in enumerate(cuts) if other == cut]
            part = [moved[i] for i in members]
            for name in order(cut.axes):
                if mesh.shape[name] > 1:
                    part = f(part, name, cut.dim)
            for i, x in zip(members, part, strict=True):
                moved[i] = x
        return tree.unflatten(structure, moved)

    def keep(x: list[Tensor], name: str, dim: int | None) -> Any:
        return x if dim is None else shard(x, name, dim=dim)

    def reduce(x: list[Tensor], name: str, dim: int | None) -> Any:
        if name not in summed:
            return keep(x, name, dim)
        return psum(x, name) if dim is None else psum_scatter(x, name, dim=dim)

    def join(x: list[Tensor], name: str, dim: int | None) -> Any:
        return x if dim is None else unshard(x, name, dim=dim)

    def init(params: Tree) -> OptimizerState:
        return optimizer.init(move(keep, params, iter))

    def step(
        params: Tree, grads: Tree, state: OptimizerState, **options: Any
    ) -> tuple[Tree, OptimizerState]:
        paths = tree.flatten(grads, is_leaf=lambda node: isinstance(node, Frozen))[1].paths()
        if {*paths} != {*structure.paths()}:
            raise ValueError(f"{_WHO}: {difference(grads, 'grads', params)}")
        if options.get("donate") and not is_transformed():
            # The optimizer will check only the shards, which are copies.
            columns = [tree.flatten_up_to(structure, x) for x in (grads, params)]
            whole = Leaves([*columns, [], [], []], structure)
            check_donation(_WHO, whole, has_memory=have_memory(whole))
        shards, grads = move(keep, params, iter), move(reduce, grads, iter)
        shards, new_state = optimizer.step(shards, grads, state, specs=finer, **options)
        new_params = move(join, shards, reversed)
        if new_state is not state:
            return new_params, new_state
        with torch.no_grad():  # The state was donated, so the parameters are too.
            tree.map(Tensor.copy_, params, new_params)
        return params, state

    return ShardedOptimizer(init, step, state_specs(outline, finer))


def _cut(name: str, x: Tensor, spec: P, mesh: Mesh, axes: tuple[str, ...]) -> _Cut:
    check_spec(_WHO, name, x, spec, mesh.shape)
    free = tuple([axis for axis in axes if axis not in spec.axes])
    dims = [*spec.dims, *[()] * (x.ndim - len(spec.dims))]
    # Dimensions that are not yet cut go first: their length is the same on any mesh.
    for dim in sorted(range(x.ndim), key=lambda dim: bool(dims[dim])):
        along = free if isinstance(mesh, ProcessMesh) else dims[dim] + free
        if dim not in spec.parts and x.shape[dim] % math.prod(mesh.shape[a] for a in along) == 0:
            return _Cut(free, dim)
    return _Cut(free, None)


def _finer(spec: P, cut: _Cut) -> P:
    if cut.dim is None:
        return spec
    dims = [*spec.dims, *[()] * (cut.dim + 1 - len(spec.dims))]
    dims[cut.dim] += cut.axes
    return P(*dims, parts=spec.parts)
