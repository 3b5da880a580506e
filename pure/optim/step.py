"""One step around any rule: clipping, scaling, skipping, schedules, masks and donation."""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from puremoe.kernels import adam
from puremoe.kernels.precision import double
from puremoe.kernels.reference.adam import root
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import refuse_dtensor
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.donation import check_donation
from puremoe.pure.optim.groups import (
    Group,
    Leaves,
    check_leaf,
    group,
    line_up,
    structure_of,
    survey,
)
from puremoe.pure.optim.jobs import Call, prepare, run
from puremoe.pure.optim.norm import cuts_of
from puremoe.pure.optim.recipe import FIXED, Scheme, check_scalar
from puremoe.pure.optim.rules import Moments, Scalar
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.sharding.process import mesh_of_shards
from puremoe.pure.sharding.specs import known_spec, remember_spec
from puremoe.pure.tree import Tree


def step(
    scheme: Scheme,
    params: Tree,
    grads: Tree,
    state: OptimizerState,
    *,
    donate: bool = False,
    loss_scale: Scalar | None = None,
    grad_norm: Tensor | None = None,
    specs: Tree = None,
) -> tuple[Tree, OptimizerState]:
    may_skip = loss_scale is not None or scheme.skips
    call = Call(scheme, params, state, loss_scale, grad_norm, specs, may_skip, [], [])
    _check(call)
    leaves = line_up(scheme, params, grads, state)
    if mesh := mesh_of_shards(f"{scheme.name}.step", *leaves.columns[:2]):
        stepped = mesh.run(lambda: _on_a_mesh(call, leaves, donate), None)
        if not (is_transformed() or _is_traced()):
            _lay_out(line_up(scheme, stepped[0], grads, stepped[1]), leaves.columns[1])
        return stepped
    if frames() or specs is not None:
        return _on_a_mesh(call, leaves, donate)
    return _take(call, leaves, donate)


def _lay_out(stepped: Leaves, params: list[Tensor]) -> None:
    """Outside ``shard_map`` no spec says how the results lie, and ``save`` has to know."""
    for column in stepped.columns[1:]:
        for entry, p in zip(column, params, strict=False):
            for x in [x for x in tree.leaves(entry) if x.shape == p.shape]:
                tracking.inherit([x], [[p]])
                remember_spec(x, known_spec(p))


def _on_a_mesh(call: Call, leaves: Leaves, donate: bool) -> tuple[Tree, OptimizerState]:
    grads, params, *_ = leaves.columns
    for i in range(len(params)):
        if not (isinstance(grads[i], Tensor) and isinstance(params[i], Tensor)):
            check_leaf(call.scheme, leaves, i)
    cuts = cuts_of(f"{call.scheme.name}.step", "params", call.params, call.specs, grads, params)
    call = call._replace(cuts=cuts)
    if donate and call.has_kernels and not (is_transformed() or _is_traced()):
        stepped = tracking.untracked(_take, call, leaves, donate)  # It writes by address.
        scalars = tree.leaves((call.scheme, call.loss_scale, call.grad_norm))
        shared = [x for x in scalars if isinstance(x, Tensor) and not x.ndim]
        tracking.inherit(params, [[g, *shared] for g in grads])
    else:
        stepped = _take(call, leaves, donate)
    results = tree.flatten_up_to(structure_of(call.params), stepped[0])
    tracking.remove(results, tracking.SUMMED | tracking.POOLED)
    for i in [i for i, axes in enumerate(cuts) if axes and results[i] is not params[i]]:
        remember_spec(results[i], known_spec(params[i]))  # For the next step.
    return stepped


def _take(call: Call, leaves: Leaves, donate: bool) -> tuple[Tree, OptimizerState]:
    scheme, params, state, cuts = call.scheme, call.params, call.state, call.cuts
    if not donate or is_transformed():
        return _new_values(call, leaves, group(scheme, leaves, cuts))

    with torch.set_grad_enabled(False):
        has_memory, apart = True, None
        # Ranks that talk within a rule must keep apart the leaves that are cut differently.
        talks = any(cuts) and not call.has_kernels
        if _is_traced() or talks or (groups := survey(scheme, leaves)) is None:
            groups, has_memory = group(scheme, leaves, cuts), have_memory(leaves)
            apart = check_donation(f"{scheme.name}.step", leaves, has_memory=has_memory)
        if apart is not None:
            count = state.count * apart.to(state.count.device)
            call = call._replace(state=state._replace(count=count))
        if has_memory:
            _overwrite(call, leaves, groups)
        else:  # A tracer or a tensor subclass has to see the writes, so they go through torch.
            results = _new_values(call, leaves, groups)
            tree.map(lambda old, new: new is old or old.copy_(new), (params, state), results)
    return params, state


def _new_values(call: Call, leaves: Leaves, groups: list[Group]) -> tuple[Tree, OptimizerState]:
    squares, jobs = prepare(call, leaves, groups)
    columns = [list(column) for column in leaves.columns[1:]]
    stepped = {i for x in groups for i in x.positions}
    for i in [i for i in range(len(columns[0])) if i not in stepped]:
        # A later donation must not reach the old one. None ever writes to what is fixed.
        for column in [x for x in columns if x and leaves.parts[i] != FIXED]:
            column[i] = tree.map(lambda x: x.clone(), column[i])
    for job in jobs:
        written = [new for new, old in zip(columns, job.group.columns[1:], strict=True) if old]
        for i, row in run(call, leaves, job):
            for column, result in zip(written, row, strict=True):
                column[job.group.positions[i]] = result
    structure = structure_of(call.params)
    params = tree.unflatten(structure, columns[0])
    mu, nu, residual = (tree.unflatten(structure, x) if x else () for x in columns[1:])
    taken, norm = _outcome(call, squares, root)
    norm = call.state.grad_norm.clone() if norm is None else norm
    return params, OptimizerState(call.state.count + taken, mu, nu, residual, norm)


def _overwrite(call: Call, leaves: Leaves, groups: list[Group]) -> None:
    squares, jobs = prepare(call, leaves, groups)
    in_torch = [
        (x.group, run(call, leaves, x, True)) for x in jobs if not isinstance(x.rule, Moments)
    ]
    for job in jobs:
        if isinstance(job.rule, Moments):
            adam.update_in_place(job.group.columns, job.group.table, job.scalars, job.options)
    for x, rows in in_torch:
        for i, row in rows:
            tree.map(Tensor.copy_, [column[i] for column in x.columns[1:] if column], [*row])
    taken, norm = _outcome(call, squares, torch.sqrt)
    call.state.count.add_(taken)
    if norm is not None:
        call.state.grad_norm.copy_(norm)


def _outcome(
    call: Call, squares: Tensor | None, sqrt: Callable[[Tensor], Tensor]
) -> tuple[Tensor | int, Tensor | None]:
    """Whether the step was taken, and the gradients' true norm if it is known."""
    if squares is None:
        return 1, None
    norm, taken = sqrt(squares), squares < math.inf if call.may_skip else 1
    if call.loss_scale is not None:
        norm = norm / double(call.loss_scale)
    return taken, norm.float().to(call.state.count.device)


def _check(call: Call) -> None:
    caller, state, norm = f"{call.scheme.name}.step", call.state, call.grad_norm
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
    if norm is not None:
        if not isinstance(norm, Tensor) or norm.ndim:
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
