"""One forward and one backward pass, which keep no more than an enclosing transform needs.

``torch.func`` records every backward pass in case it is differentiated in turn, and so holds all
activations and all their gradients to the end. Here it is recorded only if something is watching.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from puremoe.pure import internals
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import take_tensors
from puremoe.transforms.squares import Squared, of_gradient, with_squares

# From tensors to the outputs that are differentiated, and a tree that is only passed on.
Function = Callable[[list[Tensor]], tuple[list[Tensor], Tree]]

_NO_HOOKS = (
    "Saved-tensor hooks, which torch.utils.checkpoint uses, do not work with functional "
    "gradients. Use puremoe.remat."
)


def pull_back(
    f: Function,
    tensors: Sequence[Tensor],
    wanted: Sequence[int],
    cotangents: Sequence[Tensor] | None = None,
    squared: Squared | None = None,
) -> tuple[Tree, list[Any]]:
    """The tree that ``f`` passes on, and the gradients of the ``tensors`` at ``wanted``.

    Args:
        cotangents: One for each output. By default there is one output, a scalar.
        squared: The gradients in whose place to give the sum of their squares.

    A gradient is ``None`` if no output depends on its tensor.
    """
    if cotangents is None and torch.compiler.is_compiling():
        return _traced(f, tensors, wanted, squared)
    return _eager(f, tensors, wanted, cotangents, squared)


@internals.untraced
def _eager(
    f: Function,
    tensors: Sequence[Tensor],
    wanted: Sequence[int],
    cotangents: Sequence[Tensor] | None,
    squared: Squared | None,
) -> tuple[Tree, list[Any]]:
    may_record = torch.is_grad_enabled()
    with (
        disable_saved_tensors_hooks(_NO_HOOKS),
        internals.grad_level() as level,
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.enable_grad(),
    ):
        tensors = [internals.wrap_for_grad(x, level) for x in tensors]
        inputs = [tensors[i] for i in wanted]
        internals.track(inputs)
        hooks = internals.hooks_registered()
        outputs, aux = f(tensors)

        def outside(x: Tensor) -> Tensor:
            return internals.unwrap_for_grad(x, level)

        # Asking the outputs, and not the inputs, also covers what f closes over. Forward mode
        # needs the record too: without it torch picks backward kernels that have no derivative.
        watched = map(internals.is_recorded, [*map(outside, outputs), *(cotangents or ())])
        record = internals.in_forward_mode() or (may_record and any(watched))
        if squared is None:
            grads = _backward(outputs, cotangents, record, inputs)
        else:
            run = partial(_backward, outputs, cotangents, record)
            has_hooks = internals.hooks_registered() != hooks
            leaves = dict(zip(wanted, inputs, strict=True))
            with torch.set_grad_enabled(record):
                grads = with_squares(run, outputs, leaves, squared, has_hooks=has_hooks)
        passed_on, template = take_tensors(aux)
        return template.fill(map(outside, passed_on)), [
            g if g is None else outside(g) for g in grads
        ]


def _backward(
    outputs: list[Tensor], cotangents: Sequence[Tensor] | None, record: bool, inputs: Sequence[Any]
) -> Sequence[Tensor | None]:
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    if not live or not inputs:
        return [None] * len(inputs)
    seeds = None if cotangents is None else [cotangents[i] for i in live]
    roots = [outputs[i] for i in live]
    # Handing the pass to the device's own thread and back can double a small step's time.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(roots, inputs, seeds, create_graph=record, allow_unused=True)


def _traced(
    f: Function,
    tensors: Sequence[Tensor],
    wanted: Sequence[int],
    squared: Squared | None,
) -> tuple[Tree, list[Any]]:
    """Dynamo knows ``torch.func`` by name, and a compiled graph frees what it does not use."""
    if not wanted:
        return f(list(tensors))[1], []
    templates = []

    def scalar(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        replaced = dict(zip(wanted, inputs, strict=True))
        outputs, aux = f([replaced.get(i, x) for i, x in enumerate(tensors)])
        passed_on, template = take_tensors(aux)
        templates.append(template)
        return outputs[0], passed_on

    grads, passed_on = torch.func.grad(scalar, has_aux=True)([tensors[i] for i in wanted])
    pairs, chosen = zip(wanted, grads, strict=True), squared.positions if squared else ()
    return templates[0].fill(passed_on), [of_gradient(g) if i in chosen else g for i, g in pairs]
