"""One step of any of the optimizers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from puremoe.kernels import adam
from puremoe.kernels.reference.adam import Rule
from puremoe.pure import internals, tree
from puremoe.pure.optim import primitives
from puremoe.pure.optim.groups import Group, Leaves, check_donation, group, group_quickly, line_up
from puremoe.pure.optim.norm import clip_factor, norm_from
from puremoe.pure.optim.recipe import Recipe, Scalar, check_scalar, settings, stack
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.tree import Tree


class _Scalars(NamedTuple):
    """What a step works out once for all its leaves."""

    hyper: Tensor
    rules: list[Rule]  # One for each group.
    taken: Tensor | int  # 1, or 0 if the step is skipped.
    grad_norm: Tensor | None


def step(
    recipe: Recipe,
    params: Tree,
    grads: Tree,
    state: OptimizerState,
    *,
    donate: bool = False,
    loss_scale: Scalar | None = None,
    grad_norm: Tensor | None = None,
) -> tuple[Tree, OptimizerState]:
    leaves = line_up(recipe, params, grads, state)
    if loss_scale is not None:
        check_scalar(f"{recipe.name}.step", "loss_scale", loss_scale)
        if not isinstance(loss_scale, Tensor) and loss_scale == 0:
            raise ValueError(f"{recipe.name}.step: loss_scale is 0, but must be positive")
    if grad_norm is not None and (not isinstance(grad_norm, Tensor) or grad_norm.ndim):
        raise ValueError(f"{recipe.name}.step: grad_norm is {grad_norm!r}; pass a scalar tensor")

    def scalars(groups: list[Group]) -> _Scalars:
        return _scalars(recipe, params, groups, state.count, loss_scale, grad_norm)

    if not donate or _is_transformed(state.count, (leaves.columns, recipe, loss_scale, grad_norm)):
        groups = group(recipe, leaves)
        return _new_values(leaves, groups, state, scalars(groups))

    with torch.no_grad():
        is_eager = not torch.compiler.is_compiling()
        quick = group_quickly(recipe, leaves) if is_eager else None
        groups = quick or group(recipe, leaves)
        has_memory = bool(quick) or (is_eager and _are_plain(groups))
        if not quick:
            check_donation(recipe, leaves, has_memory=has_memory)
        if has_memory:
            _overwrite(groups, state, scalars(groups))
        else:
            # A compiler or a tensor subclass has to see the writes, so they go through torch.
            results = _new_values(leaves, groups, state, scalars(groups))
            tree.map(lambda old, new: old.copy_(new), (params, state), results)
    return params, state


def _scalars(
    recipe: Recipe,
    params: Tree,
    groups: list[Group],
    count: Tensor,
    loss_scale: Scalar | None,
    norm: Tensor | None,
) -> _Scalars:
    may_skip = recipe.skip_nonfinite or loss_scale is not None
    if norm is not None:
        norm = norm.to(count.device, torch.float64)
    elif may_skip or recipe.max_grad_norm is not None:
        # This goes first: the device reads the gradients while the host prepares the rest.
        norm = norm_from([_sum_squares(x) for x in groups], count.device)

    scale: Scalar = 1.0
    skip: Scalar = 0.0
    taken: Tensor | int = 1
    if norm is not None:
        usable = norm
        if may_skip:
            taken = norm < torch.inf
            skip, usable = ~taken, torch.where(taken, norm, 0)
        if loss_scale is not None:
            scale = 1 / (loss_scale.double() if isinstance(loss_scale, Tensor) else loss_scale)
            norm, usable = norm * scale, usable * scale
        if recipe.max_grad_norm is not None:
            scale = scale * clip_factor(usable, recipe.max_grad_norm)

    pairs, chosen = settings(recipe, params, count)
    hyper = stack([recipe.b1, recipe.b2, recipe.eps, scale, skip, *pairs], count.device)
    flags = (recipe.name == "adamw", recipe.bias_correction)
    rules = [Rule([chosen[i] for i in x.positions] if chosen else [], *flags) for x in groups]
    return _Scalars(hyper, rules, taken, norm)


def _sum_squares(x: Group) -> Tensor:
    return primitives.sum_squares(x.columns[0], 0) if x.table is None else adam.sum_squares(x.table)


def _new_values(
    leaves: Leaves, groups: list[Group], state: OptimizerState, scalars: _Scalars
) -> tuple[Tree, OptimizerState]:
    columns = [list(column) for column in leaves.columns[1:]]
    for x, rule in zip(groups, scalars.rules, strict=True):
        results = primitives.update(*x.columns, scalars.hyper, state.count, *rule)
        written = [column for column, old in zip(columns, x.columns[1:], strict=True) if old]
        places = [(column, i) for column in written for i in x.positions]
        for (column, i), result in zip(places, results, strict=True):
            column[i] = result
    params = tree.unflatten(leaves.structure, columns[0])
    mu, nu, residual = (tree.unflatten(leaves.structure, x) if x else () for x in columns[1:])
    norm = state.grad_norm.clone() if scalars.grad_norm is None else scalars.grad_norm.float()
    return params, OptimizerState(state.count + scalars.taken, mu, nu, residual, norm)


def _overwrite(groups: list[Group], state: OptimizerState, scalars: _Scalars) -> None:
    for x, rule in zip(groups, scalars.rules, strict=True):
        adam.update_in_place(x.columns, x.table, scalars.hyper, state.count, rule)
    state.count.add_(scalars.taken)
    if scalars.grad_norm is not None:
        state.grad_norm.copy_(scalars.grad_norm)


def _is_transformed(probe: Tensor, inputs: Any) -> bool:
    """Whether a transform is running, or forward mode is tracking one of ``inputs``."""
    if internals.transforms_active():
        return True
    # Outside a dual level the tensor itself comes back, and no leaf need be asked.
    if torch.compiler.is_compiling() or forward_ad.unpack_dual(probe).primal is probe:
        return False
    return any(isinstance(x, Tensor) and internals.has_tangent(x) for x in tree.leaves(inputs))


def _are_plain(groups: Sequence[Group]) -> bool:
    types = {type(x) for each in groups for column in each.columns for x in column}
    return types <= {Tensor, torch.nn.Parameter}
