"""An optimizer whose state is divided among the ranks that hold copies of the parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure import tracking, tree
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.donation import check_donation
from puremoe.pure.optim.groups import Leaves
from puremoe.pure.optim.optimizers import Optimizer, scheme_of
from puremoe.pure.optim.recipe import difference
from puremoe.pure.optim.state import SLOTS, OptimizerState, float_problem
from puremoe.pure.optim.step import have_memory, is_transformed
from puremoe.pure.optim.whole import on_whole_values
from puremoe.pure.sharding.collectives import psum, psum_scatter, shard, unshard
from puremoe.pure.sharding.mesh import Axis, Mesh, axis_names
from puremoe.pure.sharding.process import ProcessMesh
from puremoe.pure.sharding.specs import P, check_spec, finer, leaf_names, leaf_specs
from puremoe.pure.tree import Tree

_WHO = "shard_optimizer"


class ShardedOptimizer(NamedTuple):
    """An ``Optimizer``'s two functions, for use inside ``shard_map``, and the state's specs."""

    init: Callable[[Tree], OptimizerState]
    step: Callable[..., tuple[Tree, OptimizerState]]
    state_specs: Tree


class _Cut(NamedTuple):
    """How a leaf is cut beyond its own spec. With no ``dim`` it fits nowhere, and stays whole."""

    axes: tuple[str, ...]
    dim: int | None


def state_specs(state: Tree, specs: Tree) -> Tree:
    """The specs of an optimizer's ``state``, if its parameters have ``specs``.

    Each part of the state that has the parameters' structure gets theirs. Scalars, and all that
    lies outside such a part, are replicated.
    """

    def of_part(part: Tree) -> Tree:
        leaves, structure = tree.flatten(part)
        pairs = zip(leaves, leaf_specs("state_specs", specs, part, "state"), strict=True)
        return tree.unflatten(structure, [spec if _shape(x) else P() for x, spec in pairs])

    if isinstance(state, OptimizerState):
        return _for_slots(of_part, state)
    return tree.map_parts(of_part, lambda _: P(), state, partial(tree.is_prefix, specs))


def _for_slots(of_part: Callable[[Tree], Tree], state: OptimizerState) -> Tree:
    fields = state._asdict().items()
    specs: Any = [of_part(x) if key in SLOTS and tree.leaves(x) else P() for key, x in fields]
    return OptimizerState(*specs)


def _specs_for(optimizer: Optimizer, stand_ins: Tree, specs: Tree) -> Tree:
    """The state's specs, where only a leaf with its parameter's shape is cut."""
    state = optimizer.init(stand_ins)

    def of_leaf(p: Tensor, spec: P, kept: Tree) -> Tree:
        return tree.map(lambda x: spec if _shape(x) == _shape(p) else P(), kept)

    of_part = partial(tree.map, of_leaf, stand_ins, specs)
    if isinstance(state, OptimizerState):
        return _for_slots(of_part, state)
    return tree.map_parts(of_part, lambda _: P(), state, partial(tree.is_prefix, stand_ins))


def _takes_shards(optimizer: Optimizer) -> bool:
    if scheme := scheme_of(optimizer):
        return all(recipe.rule.takes_shards for recipe in scheme.recipes if recipe)
    step = optimizer.step
    return getattr(step, "elementwise", getattr(getattr(step, "func", None), "elementwise", False))


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(getattr(x, "shape", ()))


def _whole_stand_in(p: Tensor, spec: P, mesh: Mesh) -> Tensor:
    shape = list(p.shape)
    for dim, axes in enumerate(spec.dims if isinstance(mesh, ProcessMesh) else ()):
        shape[dim] *= math.prod([mesh.shape[axis] for axis in axes])
    return p.new_empty(shape, device="meta")


def shard_optimizer(
    optimizer: Optimizer,
    params: Tree,
    mesh: Mesh,
    specs: Tree,
    *,
    axis: Axis,
    sum_over: Axis | None = None,
) -> ShardedOptimizer:
    """Have each rank along ``axis`` keep the state for, and update, only a part of each leaf.

    A step is a reduce-scatter, the optimizer's own step and an all-gather. The state's whole
    values are those of ``optimizer``, so a checkpoint of either loads into the other.

    Args:
        optimizer: Such as ``adamw(...)``. One of your own that is not marked as elementwise gets
            whole values at each step, so only its state at rest is divided.
        params: What this process holds of them (see ``to_local``). Only their shapes are kept.
        mesh: The mesh that ``init`` and ``step`` will run on.
        specs: Those of the parameters, and of their gradients.
        axis: The axes to divide the state along. A leaf is divided along those that its spec does
            not name, in the first dimension that allows it; if none does, it stays whole.
        sum_over: Those of them along which ``step`` is given each rank's share of the gradients,
            and must sum them. By default, those along which a gradient is known to vary.
    """
    axes, summed = axis_names(_WHO, axis), axis_names(_WHO, sum_over or ())
    for name in axes:
        if name not in mesh.shape:
            raise ValueError(f'{_WHO}: there is no axis "{name}" in {mesh}')
    if not set(summed) <= set(axes):
        raise ValueError(f"{_WHO}: sum_over is {summed}, but must be among the axes {axes}")
    leaves, structure = tree.flatten(params)
    own, names = leaf_specs(_WHO, specs, params, "params"), leaf_names(params, "params")
    cuts = [_cut(*row, mesh, axes) for row in zip(names, leaves, own, strict=True)]
    fine = tree.unflatten(structure, map(_finer, own, cuts))
    # Stand-ins show which parts the state has, and check the dtypes, without its memory.
    if _takes_shards(optimizer):
        empty = tree.map(lambda p: p.new_empty([0] * p.ndim), params)
        layout = _specs_for(optimizer, empty, fine)
    else:
        whole = [_whole_stand_in(p, spec, mesh) for p, spec in zip(leaves, own, strict=True)]
        layout = _specs_for(optimizer, tree.unflatten(structure, whole), fine)
        optimizer = on_whole_values(optimizer, fine, layout)

    def move(f: Callable[[list[Tensor], str, int | None], Any], values: Tree, order: Any) -> Tree:
        """Apply a collective along each axis in turn, to all the leaves that are cut alike."""
        moved = tree.flatten_up_to(structure, values)
        tracking.assume(moved, [spec.axes for spec in own])
        for cut in dict.fromkeys(cuts):
            members = [i for i, other in enumerate(cuts) if other == cut]
            part = [moved[i] for i in members]
            for name in order(cut.axes):
                if mesh.shape[name] > 1:
                    part = tracking.untracked(f, part, name, cut.dim)
            for i, x in zip(members, part, strict=True):
                moved[i] = x
        return tree.unflatten(structure, moved)

    def keep(x: list[Tensor], name: str, dim: int | None) -> Any:
        return x if dim is None else shard(x, name, dim=dim)

    def reduce(x: list[Tensor], name: str, dim: int | None) -> Any:
        flags = _are_shares(x, name, None if sum_over is None else name in summed)
        shares, complete = (
            [g for g, on in zip(x, flags, strict=True) if on == want] for want in (True, False)
        )
        sums = iter(psum(shares, name) if dim is None else psum_scatter(shares, name, dim=dim))
        kept = iter(keep(complete, name, dim))
        return [next(sums if on else kept) for on in flags]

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
        apart = None
        if options.get("donate") and not is_transformed():
            # The optimizer will check only the shards, which are copies.
            columns = [tree.flatten_up_to(structure, x) for x in (grads, params)]
            whole = Leaves([*columns, [], [], []], params)
            check = partial(check_donation, _WHO, whole, has_memory=have_memory(whole))
            apart = tracking.untracked(check)
        shards, grads = move(keep, params, iter), move(reduce, grads, iter)
        shards, new_state = optimizer.step(shards, grads, state, specs=fine, **options)
        new_params = move(join, shards, reversed)
        if new_state is not state:
            return new_params, new_state
        with torch.no_grad():  # The state was donated, so the parameters are too.
            if apart is not None:
                new_params = tree.map(
                    lambda p, q: q.where(apart.to(p.device), p), params, new_params
                )
            tracking.untracked(tree.map, Tensor.copy_, params, new_params)
        written, order = tree.flatten(params)
        tracking.inherit(written, [[x] for x in tree.flatten_up_to(order, new_params)])
        return params, state

    return ShardedOptimizer(init, step, layout)


def _are_shares(grads: list[Tensor], axis: str, declared: bool | None) -> list[bool]:
    shares = [axis in axes for axes in tracking.axes_with(grads, tracking.VARIES)]
    if declared is None:
        return shares
    wholes = tracking.axes_with(grads, tracking.WHOLE, tracking.VARIES)
    if any(axis in axes for axes in wholes) if declared else any(shares):
        found = "complete" if declared else "each rank's share"
        raise ValueError(
            f'{_WHO}: along mesh axis "{axis}" the gradients are {found}, which sum_over '
            "contradicts. Leave it out."
        )
    return [declared] * len(grads)


def _cut(name: str, x: Tensor, spec: P, mesh: Mesh, axes: tuple[str, ...]) -> _Cut:
    if not isinstance(x, Tensor):  # The optimizer checks the rest, since it may freeze the leaf.
        raise TypeError(f"{_WHO}: {name} {float_problem(x)}")
    check_spec(_WHO, name, x, spec, mesh.shape)
    free = tuple([axis for axis in axes if axis not in spec.axes])
    dims = [*spec.dims, *[()] * (x.ndim - len(spec.dims))]
    # Dimensions that are not yet cut go first: their length is the same on any mesh.
    for dim in sorted(range(x.ndim), key=lambda dim: bool(dims[dim])):
        along = free if isinstance(mesh, ProcessMesh) else dims[dim] + free
        if dim not in spec.parts and x.shape[dim] % math.prod([mesh.shape[a] for a in along]) == 0:
            return _Cut(free, dim)
    return _Cut(free, None)


def _finer(spec: P, cut: _Cut) -> P:
    return spec if cut.dim is None else finer(spec, cut.dim, cut.axes)
