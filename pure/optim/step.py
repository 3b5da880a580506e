"""One step around any rule: clipping, scaling, skipping, schedules, masks and donation."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import adam
from puremoe.kernels.precision import double
from puremoe.kernels.reference.adam import Options, Scalars, root
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import refuse_dtensor
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim import primitives
from puremoe.pure.optim.donation import check_donation
from puremoe.pure.optim.groups import Group, Leaves, check_leaf, group, line_up, survey
from puremoe.pure.optim.norm import cuts_of, total, whole_squares
from puremoe.pure.optim.recipe import Recipe, check_scalar, settings, stack
from puremoe.pure.optim.rules import Moments, Scalar
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.sharding.collectives import vary
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.sharding.process import mesh_of_shards
from puremoe.pure.sharding.specs import known_spec, remember_spec
from puremoe.pure.tracking import Axes
from puremoe.pure.tree import Tree


class _Call(NamedTuple):
    """A step's arguments, but for the gradients."""

    recipe: Recipe
    params: Tree
    state: OptimizerState
    loss_scale: Scalar | None
    grad_norm: Tensor | None
    cuts: list[Axes]  # The mesh axes that cut each leaf; empty outside a mesh.


def step(
    recipe: Recipe,
    params: Tree,
    grads: Tree,
    state: OptimizerState,
    *,
    donate: bool = False,
    loss_scale: Scalar | None = None,
    grad_norm: Tensor | None = None,
    specs: Tree = None,
) -> tuple[Tree, OptimizerState]:
    call = _Call(recipe, params, state, loss_scale, grad_norm, [])
    _check(call)
    leaves = line_up(recipe, params, grads, state)
    if mesh := mesh_of_shards(f"{recipe.name}.step", *leaves.columns[:2]):
        stepped = mesh.run(lambda: _on_a_mesh(call, leaves, donate, specs), None)
        if not (is_transformed() or _is_traced()):
            _lay_out(line_up(recipe, stepped[0], grads, stepped[1]), leaves.columns[1])
        return stepped
    if frames() or specs is not None:
        return _on_a_mesh(call, leaves, donate, specs)
    return _take(call, leaves, donate)


def _lay_out(stepped: Leaves, params: list[Tensor]) -> None:
    """Outside ``shard_map`` no spec says how the results lie, and ``save`` has to know."""
    for column in stepped.columns[1:]:
        for entry, p in zip(column, params, strict=False):
            for x in [x for x in tree.leaves(entry) if x.shape == p.shape]:
                tracking.inherit([x], [[p]])
                remember_spec(x, known_spec(p))


def _on_a_mesh(
    call: _Call, leaves: Leaves, donate: bool, specs: Tree
) -> tuple[Tree, OptimizerState]:
    grads, params, *_ = leaves.columns
    for i in range(len(params)):
        if not (isinstance(grads[i], Tensor) and isinstance(params[i], Tensor)):
            check_leaf(call.recipe, leaves, i)
    cuts = cuts_of(f"{call.recipe.name}.step", "params", call.params, specs, grads, params)
    call = call._replace(cuts=cuts)
    if donate and call.recipe.rule.moments and not (is_transformed() or _is_traced()):
        stepped = tracking.untracked(_take, call, leaves, donate)  # It writes by address.
        scalars = tree.leaves((call.recipe, call.loss_scale, call.grad_norm))
        shared = [x for x in scalars if isinstance(x, Tensor) and not x.ndim]
        tracking.inherit(params, [[g, *shared] for g in grads])
    else:
        stepped = _take(call, leaves, donate)
    tracking.remove(tree.leaves(stepped[0]), tracking.SUMMED | tracking.POOLED)
    return stepped


def _take(call: _Call, leaves: Leaves, donate: bool) -> tuple[Tree, OptimizerState]:
    recipe, params, state, cuts = call.recipe, call.params, call.state, call.cuts
    if any(cuts) and not recipe.rule.elementwise:
        raise ValueError(
            f"{recipe.name}.step: the rule is not elementwise, so it cannot run on shards. Use "
            "shard_optimizer, which gives it whole values."
        )
    if not donate or is_transformed():
        return _new_values(call, leaves, group(recipe, leaves, cuts))

    with torch.no_grad():
        has_memory, apart = True, None
        if _is_traced() or (groups := survey(recipe, leaves)) is None:  # Python names any fault.
            groups, has_memory = group(recipe, leaves, cuts), have_memory(leaves)
            apart = check_donation(f"{recipe.name}.step", leaves, has_memory=has_memory)
        if apart is not None:
            count = state.count * apart.to(state.count.device)
            call = call._replace(state=state._replace(count=count))
        if has_memory and recipe.rule.moments:
            _overwrite(call, leaves, groups)
        else:  # A tracer or a tensor subclass has to see the writes, so they go through torch.
            results = _new_values(call, leaves, groups)
            tree.map(lambda old, new: old.copy_(new), (params, state), results)
    return params, state


def _new_values(call: _Call, leaves: Leaves, groups: list[Group]) -> tuple[Tree, OptimizerState]:
    scalars, options = _prepare(call, leaves, groups)
    columns = [list(column) for column in leaves.columns[1:]]
    for i, g in enumerate(leaves.columns[0]):
        for column in columns if isinstance(g, Frozen) else ():
            if column:  # A later donation must not reach the old one.
                column[i] = tree.map(lambda x: x.clone(), column[i])
    for x, its in zip(groups, options, strict=True):
        written = [column for column, old in zip(columns, x.columns[1:], strict=True) if old]
        places = [(column, i) for column in written for i in x.positions]
        axes = call.cuts[x.positions[0]] if call.cuts and x.table is None else ()
        results = call.recipe.rule.apply(x.columns, _varying(scalars, axes), its)
        for (column, i), result in zip(places, results, strict=True):
            column[i] = result
    params = tree.unflatten(leaves.structure, columns[0])
    mu, nu, residual = (tree.unflatten(leaves.structure, x) if x else () for x in columns[1:])
    taken, norm = _outcome(call, scalars.squares, root)
    norm = call.state.grad_norm.clone() if norm is None else norm
    return params, OptimizerState(call.state.count + taken, mu, nu, residual, norm)


def _varying(scalars: Scalars, axes: Axes) -> Scalars:
    """The scalars are replicated, and their gradients are sums over the shards that they meet."""
    if not axes:
        return scalars
    hyper, rates = (vary([x], axes)[0] for x in scalars[:2])
    squares = None if scalars.squares is None else vary([scalars.squares], axes)[0]
    return Scalars(hyper, rates, scalars.steps, squares)


def _overwrite(call: _Call, leaves: Leaves, groups: list[Group]) -> None:
    scalars, options = _prepare(call, leaves, groups)
    for x, its in zip(groups, options, strict=True):
        adam.update_in_place(x.columns, x.table, scalars, its)
    taken, norm = _outcome(call, scalars.squares, torch.sqrt)
    call.state.count.add_(taken)
    if norm is not None:
        call.state.grad_norm.copy_(norm)


def _prepare(call: _Call, leaves: Leaves, groups: list[Group]) -> tuple[Scalars, list[Options]]:
    """What a rule needs beside the leaves: scalars for all, and options for each group."""
    recipe, count, squares = call.recipe, call.state.count, None
    if call.grad_norm is not None:
        squares = double(call.grad_norm.to(count.device)).square()
    elif _may_skip(call) or recipe.max_grad_norm is not None:
        # This goes first: the device reads the gradients while the host prepares the rest.
        squares = _squares(call, groups)

    moments = recipe.rule.moments or Moments(0, 0.0)
    unscale = 1.0 if call.loss_scale is None else 1 / double(call.loss_scale)
    max_norm = math.inf if recipe.max_grad_norm is None else recipe.max_grad_norm
    hyper = moments.b1, moments.b2, moments.eps, unscale, max_norm, recipe.weight_decay
    rates, chosen = settings(recipe, call.params, leaves.structure, count)
    flags = recipe.decoupled, moments.bias_correction, _may_skip(call)
    options = [Options([chosen[i] for i in x.positions] if chosen else [], *flags) for x in groups]
    is_fused = recipe.rule.moments is not None
    vectors = [stack(x, count.device, for_kernel=is_fused) for x in (hyper, rates)]
    return Scalars(vectors[0], vectors[1], count, squares), options


def _squares(call: _Call, groups: list[Group]) -> Tensor:
    device = call.state.count.device
    if not call.cuts:
        return total([_sum_squares(x) for x in groups], device)
    grads = [g for x in groups for g in x.columns[0]]
    return whole_squares(grads, [call.cuts[i] for x in groups for i in x.positions], device)


def _sum_squares(x: Group) -> Tensor:
    return primitives.sum_squares(x.columns[0], 0) if x.table is None else adam.sum_squares(x.table)


def _outcome(
    call: _Call, squares: Tensor | None, sqrt: Callable[[Tensor], Tensor]
) -> tuple[Tensor | int, Tensor | None]:
    """Whether the step was taken, and the gradients' true norm if it is known."""
    if squares is None:
        return 1, None
    norm, taken = sqrt(squares), squares < math.inf if _may_skip(call) else 1
    if call.loss_scale is not None:
        norm = norm / double(call.loss_scale)
    return taken, norm.float().to(call.state.count.device)


def _may_skip(call: _Call) -> bool:
    return call.recipe.skip_nonfinite or call.loss_scale is not None


def _check(call: _Call) -> None:
    caller, state, norm = f"{call.recipe.name}.step", call.state, call.grad_norm
    if not isinstance(state, OptimizerState):
        raise TypeError(f"{caller}: state is a {type(state).__name__}; pass what init returned")
    for name, dtype in ("count", torch.int64), ("grad_norm", torch.float32):
        x = getattr(state, name)
        if not isinstance(x, Tensor) or x.dtype != dtype or x.ndim:
            raise ValueError(f"{caller}: state.{name} is {x!r}, but must be a {dtype} scalar")
        refuse_dtensor(caller, f"state.{name}", x)
    if call.loss_scale is not None:
        check_scalar(caller, "loss_scale", call.loss_scale)
        if not isinstance(call.loss_scale, Tensor) and call.loss_scale == 0:
            raise ValueError(f"{caller}: loss_scale is 0, but must be positive")
    if norm is not None and (not isinstance(norm, Tensor) or norm.ndim):
        raise ValueError(f"{caller}: grad_norm is {norm!r}; pass a scalar tensor")
    refuse_dtensor(caller, "grad_norm", norm)


def is_transformed() -> bool:
    """Whether a transform is running. Forward mode counts as one while a dual level is open."""
    return internals.transforms_active() or (
        internals.in_forward_mode() and not torch.compiler.is_compiling()
    )


def _is_traced() -> bool:
    """Whether ``torch.compile`` or ``make_fx`` is recording operations."""
    if torch.compiler.is_compiling():
        return True
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # Slow to import, so only if it is.
    return fx is not None and fx.get_proxy_mode() is not None


def have_memory(leaves: Leaves) -> bool:
    """Whether the tensors can be read and written by address."""
    if _is_traced():
        return False
    types = {type(x) for column in leaves.columns for x in column if isinstance(x, Tensor)}
    return types <= {Tensor, torch.nn.Parameter, Frozen}
