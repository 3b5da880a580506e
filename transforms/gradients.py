"""``value_and_grad``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import is_differentiable
from puremoe.pure import tree
from puremoe.pure.frozen import mark_frozen
from puremoe.pure.tree import Tree
from puremoe.pure.weights import fixed_leaves
from puremoe.transforms.arguments import (
    as_positions,
    check_callable,
    resolve,
    take_tensors,
)
from puremoe.transforms.reverse import pull_back


def value_and_grad(
    f: Callable[..., Any],
    *,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    frozen: Tree | Callable[[Tree], Tree] = None,
) -> Callable[..., tuple[Any, Tree]]:
    """Make ``f`` return its gradient too, in the memory that ``.backward()`` takes.

    The results can be differentiated again wherever a transform or autograd is tracking the
    value. That keeps the backward pass in memory, so call it under ``torch.no_grad()`` if the
    parameters have ``requires_grad`` and no second derivative is wanted.

    Args:
        f: Returns a scalar tensor.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: ``f`` returns ``(scalar, aux)``, where ``aux`` is any pytree.
        frozen: Which leaves to leave out of the backward pass: a tree of bools with the structure
            of the gradients or of their top levels, or a function that makes one from the argument.

    Returns:
        A function that gives ``(value, grads)``, or ``((value, aux), grads)``. A frozen or integer
        tensor gets zeros that take no memory, and a leaf that is not a tensor gets ``None``.
        The optimizers leave a frozen leaf and its state as they are.

    >>> value_and_grad(lambda p: p["w"] ** p["n"])({"w": torch.tensor(3.0), "n": torch.tensor(2)})
    (tensor(9.), {'w': tensor(6.), 'n': tensor(0)})
    """
    check_callable("value_and_grad", f)
    positions = as_positions("value_and_grad", "argnums", argnums)

    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        chosen = resolve("value_and_grad", "argnums", positions, len(args))
        for i in chosen:
            check_differentiable("value_and_grad", f"args[{i}]", args[i])
        varied = args[chosen[0]] if isinstance(argnums, int) else tuple([args[i] for i in chosen])
        others = [None if i in chosen else x for i, x in enumerate(args)]
        leaves, structure = tree.flatten(varied)
        is_wanted = trained("value_and_grad", varied, frozen, leaves)
        # Keywords go as a list, as Dynamo cannot flatten a dict that holds only constants.
        tensors, template = take_tensors((varied, others, list(kwargs.values())))

        def flat(tensors: list[Tensor]) -> tuple[list[Tensor], Any]:
            varied, args, keywords = template.fill(tensors)
            for i, x in zip(chosen, [varied] if isinstance(argnums, int) else varied, strict=True):
                args[i] = x
            result = f(*args, **dict(zip(kwargs, keywords, strict=True)))
            return [scalar_of("value_and_grad", result, has_aux)], result

        result, grads = pull_back(flat, tensors, [i for i, on in enumerate(is_wanted) if on])
        computed, wanted = iter(grads), iter(is_wanted)

        def gradient(x: Any) -> Tensor | None:
            if not isinstance(x, Tensor):
                return None
            if not next(wanted):
                zeros = x.new_zeros(()).expand(x.shape)
                return mark_frozen(zeros) if is_differentiable(x) else zeros
            grad = next(computed)
            return torch.zeros_like(x) if grad is None else grad

        return result, tree.unflatten(structure, [gradient(x) for x in leaves])

    return with_gradient


def check_differentiable(who: str, name: str, values: Tree) -> None:
    leaves = tree.leaves(values)
    if leaves and not any(is_differentiable(x) for x in leaves):
        seen = leaves[0].dtype if isinstance(leaves[0], Tensor) else type(leaves[0]).__name__
        raise TypeError(
            f"{who}: {name} holds no floating-point tensor to differentiate, only {seen}. "
            "Pass tensors in dicts, lists, tuples or registered classes."
        )


def scalar_of(who: str, result: Any, has_aux: bool) -> Tensor:
    """The loss in what a function returned."""
    if has_aux and (not isinstance(result, (tuple, list)) or len(result) != 2):
        raise TypeError(f"{who}: with has_aux=True, the function must return (value, aux)")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor):
        remedy = "" if has_aux else "; for a pair, pass has_aux=True"
        raise TypeError(
            f"{who}: the function returned a {type(value).__name__}, not a scalar tensor{remedy}"
        )
    if value.ndim or not value.is_floating_point():
        raise ValueError(
            f"{who}: the function returned a {value.dtype} tensor of shape {list(value.shape)}, "
            "not a floating-point scalar"
        )
    return value


def trained(who: str, values: Tree, frozen: Any, leaves: Sequence[Any]) -> list[bool]:
    """For each tensor among the ``leaves`` of ``values``, whether its gradient is wanted."""
    flags = fixed_leaves(values)
    if frozen is not None:
        flags = [a or b for a, b in zip(flags, _frozen_leaves(who, frozen, values), strict=True)]
    pairs = zip(leaves, flags, strict=True)
    return [is_differentiable(x) and not is_off for x, is_off in pairs if isinstance(x, Tensor)]


def _frozen_leaves(who: str, frozen: Any, values: Tree) -> list[bool]:
    mask = frozen(values) if callable(frozen) else frozen
    try:
        flags = tree.broadcast(mask, values)
    except ValueError as error:
        raise ValueError(
            f"{who}: frozen must have the structure of the gradients, or of their top levels. "
            f"{error}"
        ) from None
    for flag in flags:
        if not isinstance(flag, bool):
            raise TypeError(f"{who}: frozen holds {flag!r:.60}, but must hold only bools")
    return flags
