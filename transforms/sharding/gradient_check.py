"""Finding a missing ``psum``, or a wrong backward rule, before it reaches a cluster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, grad_and_value

from puremoe.kernels.precision import is_differentiable
from puremoe.pure import tree
from puremoe.pure.sharding.mesh import Mesh, group_of
from puremoe.pure.sharding.simulated import simulated_mesh
from puremoe.pure.tree import Tree
from puremoe.transforms.sharding.placed import parameter_names, place_arguments, require_mesh

_WHO = "check_gradients"


def check_gradients(
    loss: Callable[..., Tensor],
    mesh: Mesh,
    *args: Any,
    in_specs: Tree,
    argnums: int | tuple[int, ...] = 0,
    reference: Callable[..., Tensor] | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise an ``AssertionError`` naming each leaf whose gradient, taken on a rank, is wrong.

    The true gradient is taken from outside a simulation of the mesh.

    Args:
        loss: A function for ``shard_map`` that returns a replicated scalar.
        mesh: Only its shape is used: the check is always simulated.
        args: Whole values, laid out by ``in_specs``.
        argnums: The arguments whose floating-point and complex leaves are checked.
        reference: The same loss written for one device, to take the truth from instead. It also
            finds a missing ``psum`` that changes the function but leaves the loss replicated.
        tolerance: The error allowed, relative to the leaf's largest gradient. By default the
            square root of the dtype's epsilon, so check in float32 or float64.
    """
    require_mesh(_WHO, mesh)
    mesh = simulated_mesh(**mesh.shape)
    names = parameter_names(loss)
    whole = place_arguments(_WHO, mesh, args, in_specs, names)
    chosen = _chosen_leaves(args, argnums)
    values = [whole.leaves[i] for i in chosen]

    def call(f: Callable[..., Any], leaves: list[Any], values: list[Tensor]) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return f(*tree.unflatten(whole.structure, [given.get(i, x) for i, x in enumerate(leaves)]))

    def by_rank(f: Callable[[list[Any]], Tree], values: list[Tensor]) -> Tree:
        """``f`` of each rank's leaves, stacked, with ``values`` in place of the chosen ones."""
        placed = place_arguments(
            _WHO, mesh, call(lambda *a: a, whole.leaves, values), in_specs, names
        )

        def on_each_rank() -> Tree:
            placed.mark(whole=True)
            placed.shard()
            return tree.map(group_of(_WHO, tuple(mesh.shape)).stack, f(placed.leaves))

        return mesh.run(on_each_rank, placed.device())

    def pick(leaves: list[Any]) -> list[Tensor]:
        return [leaves[i] for i in chosen]

    def true_loss(values: list[Tensor]) -> Tensor:
        if reference:
            return call(reference, whole.leaves, values)
        return by_rank(lambda leaves: call(loss, leaves, pick(leaves)), values).mean()

    def inside(leaves: list[Any]) -> Tree:
        return grad_and_value(lambda values: call(loss, leaves, values))(pick(leaves))

    found, losses = by_rank(inside, values)
    expected = by_rank(pick, grad(true_loss)(values))

    problems = []
    if _differs(losses, losses[:1].expand_as(losses), tolerance, 0.0):
        problems.append(
            f"the loss is not replicated, but ranges from {losses.min():.6g} to "
            f"{losses.max():.6g}: a psum is missing"
        )
    largest = max((x.abs().max().item() for x in expected if x.numel()), default=0.0)
    for i, got, truth in zip(chosen, found, expected, strict=True):
        if _differs(got, truth, tolerance, largest):
            problems.append(
                f"{whole.names[i]}: off by up to {(got - truth).abs().max():.3g}, "
                f"where the true gradient reaches {truth.abs().max():.3g}"
            )
    if problems:
        raise AssertionError(
            f"{_WHO}: the gradient on the ranks of {mesh} is not the true one.\n  "
            + "\n  ".join(problems)
        )


def _chosen_leaves(args: tuple[Any, ...], argnums: int | tuple[int, ...]) -> list[int]:
    numbers = (argnums,) if isinstance(argnums, int) else argnums
    if not all(0 <= number < len(args) for number in numbers):
        raise ValueError(f"{_WHO}: argnums is {argnums}, but there are {len(args)} arguments")
    owned = [(number, x) for number, arg in enumerate(args) for x in tree.leaves(arg)]
    chosen = [
        i for i, (number, x) in enumerate(owned) if number in numbers and is_differentiable(x)
    ]
    if not chosen:
        raise ValueError(f"{_WHO}: argnums={argnums} selects no floating-point tensor")
    return chosen


def _differs(got: Tensor, truth: Tensor, tolerance: float | None, largest: float) -> bool:
    if not truth.numel():
        return False
    eps = torch.finfo(truth.dtype).eps
    relative = eps**0.5 if tolerance is None else tolerance
    # A gradient that cancels to zero is all rounding, at the scale of the largest one.
    allowed = relative * truth.abs().max() + 16 * eps * largest
    return not (got - truth).abs().max() <= allowed  # A NaN differs.
