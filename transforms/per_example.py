"""Per-example gradients, reduced as they are made, so that they never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import cast, is_differentiable, wide
from puremoe.kernels.reference.adam import clip_factor, root
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import Checker, dtensor_problem
from puremoe.pure.frozen import Frozen
from puremoe.pure.optim.norm import cuts_of, whole_total
from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import batch_size, check_callable, take_tensors
from puremoe.transforms.gradients import (
    check_differentiable,
    scalar_of,
    trained,
    value_and_grad,
)
from puremoe.transforms.microbatches import accumulate
from puremoe.transforms.reverse import pull_back
from puremoe.transforms.squares import Squared

_SMALL = 1 << 18  # Values that are not worth cutting into chunks.


def per_example_grad_norms(
    loss: Callable[..., Any],
    params: Tree,
    *batch: Tree,
    has_aux: bool = False,
    frozen: Tree | Callable[[Tree], Tree] = None,
    chunk_size: int | None = None,
) -> Any:
    """The Euclidean norm of each example's gradient, over all of ``params``.

    Args:
        loss: ``loss(params, *example)`` gives one example's scalar loss.
        batch: Pytrees of tensors, with the examples along the first axis.
        has_aux: ``loss`` returns ``(scalar, aux)``, where ``aux`` is a pytree of tensors.
        frozen: The leaves to leave out, as for ``value_and_grad``.
        chunk_size: How many examples to take at a time; more is faster. By default, about as many
            as take 1.5 times the memory of ``params``.

    Returns:
        The norms ``[B]``, in float32, or in float64 if any parameter is. With ``has_aux`` it is
        ``(norms, aux)``, and the examples run along the first axis of ``aux``.

    >>> per_example_grad_norms(torch.dot, torch.ones(2), torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
    tensor([5., 1.])
    """
    norms, aux = _norms("per_example_grad_norms", loss, params, batch, has_aux, frozen, chunk_size)
    return (norms, aux) if has_aux else norms


def clipped_grad_sum(
    loss: Callable[..., Any],
    params: Tree,
    *batch: Tree,
    max_norm: Scalar,
    has_aux: bool = False,
    frozen: Tree | Callable[[Tree], Tree] = None,
    chunk_size: int | None = None,
) -> tuple[Any, ...]:
    """The sum of the examples' gradients, each first scaled to a norm of at most ``max_norm``.

    It finds the norms, and then takes one gradient of the losses weighted by their scales. The
    arguments are those of ``per_example_grad_norms``; a ``chunk_size`` bounds both passes. An
    example whose norm is infinite or NaN adds nothing.

    Returns:
        The sum, like ``params``, and the norms ``[B]`` before clipping; with ``has_aux``, also
        the examples' ``aux``.

    >>> examples = torch.tensor([[3.0, 4.0], [0.0, 0.5]])
    >>> clipped_grad_sum(torch.dot, torch.ones(2), examples, max_norm=1.0)
    (tensor([0.6000, 1.3000]), tensor([5.0000, 0.5000]))
    """
    who = "clipped_grad_sum"
    check_scalar(who, "max_norm", max_norm, below=None)
    norms, aux = _norms(who, loss, params, batch, has_aux, frozen, chunk_size)
    count, others = norms.shape[0], (norms, aux) if has_aux else (norms,)
    if count == 0:  # Poisson sampling can draw an empty batch.
        return value_and_grad(lambda _: norms.sum(), frozen=frozen)(params)[1], *others

    def weighted(params: Tree, scales: Tensor, batch: Tree) -> Tensor:
        losses = torch.vmap(lambda x: scalar_of(who, loss(params, *x), has_aux))(batch)
        return (losses * scales).sum() * (count / scales.shape[0])  # ``accumulate`` takes a mean.

    gradient = value_and_grad(weighted, frozen=frozen)
    if chunk_size is not None and chunk_size < count:
        gradient = accumulate(gradient, microbatches=-(-count // chunk_size), in_dims=(None, 0, 0))
    # A scale of zero would not stop NaN, so a sound example stands in for each that is not.
    is_sound = norms.isfinite()
    order = torch.arange(count, device=norms.device).where(is_sound, is_sound.byte().argmax())
    batch = tree.map(lambda x: x.index_select(0, order.to(x.device)), batch)
    scales = clip_factor(norms.where(is_sound, 0), max_norm).where(is_sound, 0)
    sums, structure = tree.flatten(gradient(params, scales, batch)[1], is_leaf=_is_frozen)
    any_sound = is_sound.any()
    for i, g in enumerate(sums):  # One at a time, so that there is no second copy of all.
        if is_differentiable(g) and not _is_frozen(g):
            sums[i] = _zeroed_unless(any_sound.to(g.device), g)
    return tree.unflatten(structure, sums), *others


def _zeroed_unless(keeps: Tensor, g: Tensor) -> Tensor:
    """In place where nothing is watching, since ``g`` may be most of the peak."""
    is_plain = not torch.compiler.is_compiling() and internals.is_ordinary([g, keeps])
    if not (is_plain and g.is_contiguous()) or g.requires_grad:
        return g.where(keeps, g.new_zeros(()))
    backend.load("clearing", g.device).clear_unless(keeps, g)
    return g


def _is_frozen(x: Any) -> bool:
    return isinstance(x, Frozen)


def _norms(
    who: str,
    loss: Callable[..., Any],
    params: Tree,
    batch: Tree,
    has_aux: bool,
    frozen: Any,
    chunk_size: int | None,
) -> tuple[Tensor, Tree]:
    check_callable(who, loss)
    check_differentiable(who, "params", params)
    for name, values in ("params", params), ("batch", batch):
        for i, x in enumerate(tree.leaves(values)):
            if problem := dtensor_problem(x):  # vmap cannot batch one.
                raise TypeError(f"{who}: {tree.paths(values, name)[i]} {problem}")
    if chunk_size is not None:
        Checker(who).count("chunk_size", chunk_size)
    leaves = tree.leaves(batch)
    count = batch_size(who, leaves, [0] * len(leaves), batch, "batch")
    tensors, template = take_tensors(params)
    wanted = [i for i, on in enumerate(trained(who, params, frozen, tree.leaves(params))) if on]
    dtype, device = wide(*[x.real.dtype for x in tensors]), leaves[0].device
    squared = Squared(wanted, [])

    def norm(example: Any) -> tuple[Tensor, Tree]:
        def flat(tensors: list[Tensor]) -> tuple[list[Tensor], Tree]:
            value = scalar_of(who, result := loss(template.fill(tensors), *example), has_aux)
            _check_alone(who, value, [*tensors, *take_tensors(example)[0]])
            return [value], result[1] if has_aux else ()

        aux, found = pull_back(flat, tensors, wanted, squared=squared)
        squares = [x for x in found if x is not None]
        total = whole_total(squares, cuts_of(who, "params", None, None, squares), device)
        return cast(root(total), dtype).to(device), aux

    if count == 0:
        if not has_aux:
            return torch.zeros(0, dtype=dtype, device=device), ()
        blank = tree.map(lambda x: x.new_zeros((1, *x.shape[1:])), batch)  # For the shapes of aux.
        return tree.map(lambda x: x[:0], torch.vmap(norm)(blank))
    if chunk_size is not None:
        return _mapped(norm, batch, count, chunk_size)
    # The first chunk is small enough to form every gradient, and shows what an example takes.
    room = max(3 * sum([x.numel() for x in tensors]) // 2, _SMALL)
    first = room // max([1, *[tensors[i].numel() for i in wanted]])
    if count <= first or torch.compiler.is_compiling():
        return _mapped(norm, batch, count, first)
    head = torch.vmap(norm)(tree.map(lambda x: x[:first], batch))
    later = max(first, room // max([1, *squared.sizes]))
    rest = _mapped(norm, tree.map(lambda x: x[first:], batch), count - first, later)
    return tree.map(lambda *parts: torch.cat(parts), head, rest)


def _mapped(f: Callable[[Tree], Any], batch: Tree, count: int, chunk_size: int) -> Any:
    return torch.vmap(f, chunk_size=chunk_size if chunk_size < count else None)(batch)


def _check_alone(who: str, loss: Tensor, inputs: list[Tensor]) -> None:
    if not frames():
        return
    sent, *before = tracking.axes_with([loss, *inputs], tracking.SENT)
    for axis in tracking.axes_with([loss], tracking.VARIES)[0]:
        if axis in sent and not any(axis in axes for axes in before):
            raise ValueError(
                f'{who}: each rank of mesh axis "{axis}" has its own loss, and a collective along '
                "it would mix their examples' gradients. Give those ranks whole parameters, with "
                "no pvary or axis= inside the loss."
            )
