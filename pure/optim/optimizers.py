"""Adam, AdamW and SGD, and the same around your own rule."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from puremoe.pure.optim.recipe import Recipe, Scheme, check_recipe
from puremoe.pure.optim.rules import Moments, Option, Scalar, UpdateRule
from puremoe.pure.optim.state import OptimizerState, init
from puremoe.pure.optim.step import step
from puremoe.pure.tree import Tree


class Step(Protocol):
    def __call__(
        self,
        params: Tree,
        grads: Tree,
        state: OptimizerState,
        *,
        donate: bool = False,
        loss_scale: Scalar | None = None,
        grad_norm: Tensor | None = None,
        specs: Tree = None,
    ) -> tuple[Tree, OptimizerState]: ...


class Optimizer(NamedTuple):
    """Two pure functions. ``optimizer`` makes them from a rule; ones that you write by hand may
    keep any pytree as their state.

    If such a step treats each entry alone, set ``step.elementwise = True``. ``shard_optimizer``
    then runs it on shards, with ``specs``, instead of on whole values.

    Attributes:
        init: ``init(params)`` gives the first state.
        step: ``step(params, grads, state)`` gives the next ``(params, state)``. Its keywords:

            - ``donate``: overwrite ``params`` and ``state``, return them and record no history.
              Under a transform this is ignored, so always use the results.
            - ``loss_scale``: what the loss was multiplied by. The gradients are divided by it,
              and the step is skipped if any is infinite or NaN.
            - ``grad_norm``: the norm to clip and skip by, in place of ``global_norm(grads)``.
            - ``specs``: those of ``params``, as for ``global_norm``. On shards, all ranks clip and
              skip by the norm of the whole gradients.
    """

    init: Callable[[Tree], OptimizerState]
    step: Step


def adamw(
    lr: Option,
    *,
    b1: Option = 0.9,
    b2: Option = 0.999,
    eps: Option = 1e-8,
    eps_root: Option = 0.0,
    weight_decay: Option = 0.01,
    state_dtype: torch.dtype | None = None,
    bias_correction: bool = True,
    decay_mask: Tree | Callable[[Tree], Tree] = None,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
    offload: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay.

    Any number here may be a scalar tensor; a schedule, which maps the number of steps taken to a
    value; or a tree of those, with the structure of the parameters or of their top levels.

    Args:
        lr: The learning rate. Like ``weight_decay``, it may have a value for each expert, ``[E]``.
        b1: The share of the gradients' running mean that each step keeps.
        b2: The same for their squares.
        eps: Added to the root of the mean square.
        eps_root: Added inside that root, which bounds the derivatives of a step.
        weight_decay: Each step takes ``lr * weight_decay`` of a parameter away.
        state_dtype: The moments' dtype; by default the parameter's, but at least float32.
            Unless it has 16 bits, a 16-bit parameter also keeps what rounding took from it.
        bias_correction: Make up for the moments' start at zero.
        decay_mask: Which leaves decay: such a tree of bools, or a function that
            makes one from the parameters. By default all do.
        max_grad_norm: Clip the gradients to this global norm.
        skip_nonfinite: Skip a step in which any gradient is infinite or NaN.
        offload: Keep the state of GPU parameters in pinned host memory, and update it there.

    >>> optimizer, params = adamw(0.1, weight_decay=0.0), {"w": torch.ones(2)}
    >>> optimizer.step(params, {"w": torch.tensor([5.0, -5.0])}, optimizer.init(params))[0]
    {'w': tensor([0.9000, 1.1000])}
    """
    rule = Moments(2, {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root})
    options = decay_mask, max_grad_norm, skip_nonfinite, state_dtype, offload, bias_correction
    return around("adamw", Recipe(rule, lr, weight_decay, True, *options))


def adam(
    lr: Option,
    *,
    b1: Option = 0.9,
    b2: Option = 0.999,
    eps: Option = 1e-8,
    eps_root: Option = 0.0,
    weight_decay: Option = 0.0,
    state_dtype: torch.dtype | None = None,
    bias_correction: bool = True,
    decay_mask: Tree | Callable[[Tree], Tree] = None,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
    offload: bool = False,
) -> Optimizer:
    """Adam with L2 decay: ``weight_decay`` times a parameter is added to its clipped gradient.

    The other arguments are those of ``adamw``.
    """
    rule = Moments(2, {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root})
    options = decay_mask, max_grad_norm, skip_nonfinite, state_dtype, offload, bias_correction
    return around("adam", Recipe(rule, lr, weight_decay, False, *options))


def sgd(
    lr: Option,
    *,
    momentum: Option = 0.0,
    weight_decay: Option = 0.0,
    state_dtype: torch.dtype | None = None,
    decay_mask: Tree | Callable[[Tree], Tree] = None,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
    offload: bool = False,
) -> Optimizer:
    """Gradient descent with L2 decay: ``mu = momentum * mu + g``, then ``p = p - lr * mu``.

    If ``momentum`` is the number 0, no ``mu`` is kept. The other arguments are those of ``adamw``.

    >>> optimizer, w = sgd(0.1), torch.ones(2)
    >>> optimizer.step(w, torch.tensor([5.0, -5.0]), optimizer.init(w))[0]
    tensor([0.5000, 1.5000])
    """
    rule = Moments(0 if isinstance(momentum, Real) and momentum == 0 else 1, {"momentum": momentum})
    options = decay_mask, max_grad_norm, skip_nonfinite, state_dtype, offload
    return around("sgd", Recipe(rule, lr, weight_decay, False, *options))


def optimizer(
    rule: UpdateRule,
    lr: Option,
    *,
    weight_decay: Option = 0.0,
    decay_mask: Tree | Callable[[Tree], Tree] = None,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Your own rule, with the options and the decoupled decay of ``adamw``.

    Its state for each parameter is kept in ``mu``.

    >>> sign = UpdateRule(lambda p: (), lambda g, state, p, count: (g.sign(), state), True)
    >>> descent, w = optimizer(sign, 0.1), torch.ones(2)
    >>> descent.step(w, torch.tensor([5.0, -5.0]), descent.init(w))[0]
    tensor([0.9000, 1.1000])
    """
    if not isinstance(rule, UpdateRule):
        raise TypeError(f"optimizer: rule is a {type(rule).__name__}; pass an UpdateRule")
    options = decay_mask, max_grad_norm, skip_nonfinite
    return around("optimizer", Recipe(rule, lr, weight_decay, True, *options))


def around(name: str, recipe: Recipe) -> Optimizer:
    check_recipe(name, recipe)
    return following(Scheme(name, (recipe,)))


def following(scheme: Scheme) -> Optimizer:
    return Optimizer(partial(init, scheme), partial(step, scheme))


def scheme_of(optimizer: Optimizer) -> Scheme | None:
    """``None`` for one that was written by hand."""
    own = getattr(optimizer, "step", None)
    return own.args[0] if isinstance(own, partial) and own.func is step else None
