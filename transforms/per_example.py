"""Per-example gradients, reduced as they are made, so that they never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.adam import clip_factor, root
from puremoe.pure import tracking, tree
from puremoe.pure.checks import Checker, dtensor_problem
from puremoe.pure.optim.norm import cuts_of, whole_total
from puremoe.pure.optim.primitives import sum_squares
from puremoe.pure.optim.recipe import check_scalar
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import batch_size, check_callable, take_tensors
from puremoe.transforms.gradients import check_differentiable, check_scalar_loss, value_and_grad
from puremoe.transforms.microbatches import accumulate
from puremoe.transforms.reverse import pull_back

_SMALL = 1 << 18  # Gradient entries that are not worth cutting into chunks.


def per_example_grad_norms(
    loss: Callable[..., Tensor], params: Tree, *batch: Tree, chunk_size: int | None = None
) -> Tensor:
    """The Euclidean norm of each example's gradient, over all of ``params``.

    Args:
        loss: ``loss(params, *example)`` gives one example's scalar loss.
        batch: Pytrees of tensors, with the examples along the first axis.
        chunk_size: How many examples to take at a time; more is faster. By default, as many as
            keep their gradients for the largest leaf within 1.5 times the size of ``params``.

    Returns:
        ``[B]``, in float32, or in float64 if any parameter is.

    >>> per_example_grad_norms(torch.dot, torch.ones(2), torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
    tensor([5., 1.])
    """
    return _norms("per_example_grad_norms", loss, params, batch, chunk_size)


def clipped_grad_sum(
    loss: Callable[..., Tensor],
    params: Tree,
    *batch: Tree,
    max_norm: Scalar,
    chunk_size: int | None = None,
) -> tuple[Tree, Tensor]:
    """The sum of the examples' gradients, each first scaled to a norm of at most ``max_norm``.

    It finds the norms, and then takes one gradient of the losses weighted by their scales. The
    arguments are those of ``per_example_grad_norms``; a ``chunk_size`` bounds both passes. An
    example whose norm is infinite or NaN adds nothing.

    Returns:
        The sum, like ``params``, and the norms ``[B]`` before clipping.

    >>> examples = torch.tensor([[3.0, 4.0], [0.0, 0.5]])
    >>> clipped_grad_sum(torch.dot, torch.ones(2), examples, max_norm=1.0)
    (tensor([0.6000, 1.3000]), tensor([5.0000, 0.5000]))
    """
    check_scalar("clipped_grad_sum", "max_norm", max_norm, below=None)
    norms = _norms("clipped_grad_sum", loss, params, batch, chunk_size)
    count = norms.shape[0]
    if count == 0:  # Poisson sampling can draw an empty batch.
        return value_and_grad(lambda _: norms.sum())(params)[1], norms

    def weighted(params: Tree, scales: Tensor, batch: Tree) -> Tensor:
        losses = torch.vmap(lambda example: loss(params, *example))(batch)
        return (losses * scales).sum() * (count / scales.shape[0])  # ``accumulate`` takes a mean.

    gradient = value_and_grad(weighted)
    if chunk_size is not None and chunk_size < count:
        gradient = accumulate(gradient, microbatches=-(-count // chunk_size), in_dims=(None, 0, 0))
    # A scale of zero would not stop NaN, so a sound example stands in for each that is not.
    is_sound = norms.isfinite()
    order = torch.arange(count, device=norms.device).where(is_sound, is_sound.byte().argmax())
    batch = tree.map(lambda x: x.index_select(0, order.to(x.device)), batch)
    scales = clip_factor(norms.where(is_sound, 0), max_norm).where(is_sound, 0)
    summed, any_sound = gradient(params, scales, batch)[1], is_sound.any()
    return tree.map(lambda g: g.where(any_sound.to(g.device), g.new_zeros(())), summed), norms


def _norms(
    who: str, loss: Callable[..., Tensor], params: Tree, batch: Tree, chunk_size: int | None
) -> Tensor:
    check_callable(who, loss)
    check_differentiable(who, "params", params)
    for name, values in ("params", params), ("batch", batch):
        for i, x in enumerate(tree.leaves(values)):
            if problem := dtensor_problem(x):  # vmap cannot batch one.
                raise TypeError(f"{who}: {tree.paths(values, name)[i]} {problem}")
    leaves = tree.leaves(batch)
    count = batch_size(who, leaves, [0] * len(leaves), batch, "batch")
    tensors, template = take_tensors(params)
    wanted = [i for i, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]
    dtype, device = wide(*[x.real.dtype for x in tensors]), leaves[0].device
    if chunk_size is None:
        sizes = [1, *[tensors[i].numel() for i in wanted]]
        chunk_size = max(3 * sum(sizes) // 2, _SMALL) // max(sizes)
    Checker(who).count("chunk_size", chunk_size)
    if count == 0:
        return torch.zeros(0, dtype=dtype, device=device)

    def squared_norm(example: Any) -> Tensor:
        def flat(tensors: list[Tensor]) -> tuple[list[Tensor], None]:
            value = check_scalar_loss(who, loss(template.fill(tensors), *example))
            _check_alone(who, value, [*tensors, *take_tensors(example)[0]])
            return [value], None

        squares = [
            x for x in pull_back(flat, tensors, wanted, summary=_squared)[1] if x is not None
        ]
        return whole_total(squares, cuts_of(who, "params", None, None, squares), device)

    squares = torch.vmap(squared_norm, chunk_size=chunk_size if chunk_size < count else None)(batch)
    return cast(root(squares), dtype).to(device)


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


def _squared(grad: Tensor) -> Tensor:
    return sum_squares([grad.abs() if grad.is_complex() else grad], 0)
