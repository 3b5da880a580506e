"""Gradients for what a layer does not return: its auxiliary loss, and its tally of choices.

They ride on its output, and so are made once in a backward pass, however often a checkpoint has
run the layer. The auxiliary loss must weigh as much as the main one, which may since have been
divided by a number of micro-batches and multiplied by a loss scale. The output's gradient does not
tell, so the main loss is *marked*, and notes its own gradient for the rest of that pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from puremoe.kernels.precision import wide
from puremoe.pure import internals
from puremoe.pure.assertion import gradient_provided, require
from puremoe.pure.primitive import Operation, batch_in_front, multilinear, primitive

_UNMARKED = (
    "MoE: this backward pass has no marked loss, so it is not known how much the balance and "
    "z-losses weigh in it. Call pm.interop.nn.mark_loss(model) once if the model returns its loss, "
    "or use loss = pm.interop.nn.mark_loss(loss) before any scaling."
)
_UNEQUAL = (
    "mark_loss: one backward pass has marked losses of different weights. Mark only their sum, or "
    "give each its own pass."
)
_FIRST_ORDER = (
    "MoE: with balance_loss or z_loss, only a first derivative in reverse mode can be taken. Leave "
    "those options out, and add the losses of the routing to your own."
)


def carried(y: Tensor, loss: Tensor | None, tally: Tensor | None, counts: Tensor | None) -> Tensor:
    """A copy of ``y``, whose backward pass also descends ``loss`` and gives ``tally`` counts."""
    return _carry_p(y, loss, tally, counts)


def marked(loss: Tensor, share: Tensor) -> Tensor:
    """A copy of ``loss``, whose gradient times ``share`` is that of every carried loss."""
    return _mark_p(loss, share)


@dataclass
class _Note:
    """The weight of a running pass. That pass holds it, so it is gone even if the pass fails."""

    weight: Tensor

    def __call__(self) -> None:
        del _notes[internals.backward_pass()]


_notes: WeakValueDictionary[int, _Note] = WeakValueDictionary()


def _note(g: Tensor, share: Tensor) -> Tensor:
    weights = (g.to(wide(g.dtype)) * share).flatten()  # Under vmap there are several.
    known = _notes.get(internals.backward_pass())
    if known or len(weights) > 1:
        first = known.weight.to(weights) if known else weights[0]
        require(weights.isclose(first, rtol=1e-6, atol=0, equal_nan=True), _UNEQUAL)
    if not known:
        _notes[internals.backward_pass()] = note = _Note(weights[0])
        internals.after_backward_pass(note)
    return g.clone(memory_format=torch.contiguous_format)


def _weight(g: Tensor, loss: Tensor) -> Tensor:
    """It takes ``g`` so that no compiler can move it before the note."""
    own = _notes.get(internals.backward_pass())
    notes = [own] if own else [*_notes.values()]  # A reentrant checkpoint's pass is within another.
    if len(notes) != 1:
        raise RuntimeError(_UNMARKED)
    return loss.new_empty(loss.shape).copy_(notes[0].weight)


def _carry_back(
    needs: Sequence[bool], g: Tensor, loss: Tensor | None, counts: Tensor
) -> Sequence[Tensor | None]:
    if needs[1] and torch.is_grad_enabled():
        g = gradient_provided(g, torch.zeros((), dtype=torch.bool, device="cpu"), _FIRST_ORDER)
    return g, _weight_p(g, loss) if needs[1] else None, counts.clone() if needs[2] else None


def _carry_forward(tangents: Sequence[Tensor | None], y: Tensor, *_: Any) -> Tensor:
    if tangents[1] is not None:
        _refuse()
    return torch.zeros_like(y) if tangents[0] is None else tangents[0].clone()


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(_FIRST_ORDER)


def _copy(x: Tensor, *_: Any) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_carry_p: Operation = primitive(
    "carry(Tensor y, Tensor? loss, Tensor? tally, Tensor? counts) -> Tensor",
    kernel=_copy,
    fake=_like,
    batch=batch_in_front(lambda: _carry_p),
    forward=lambda run, _, y, loss, tally, counts: (run(y, loss, tally, counts), (loss, counts)),
    vjp=_carry_back,
    jvp=_carry_forward,
)
_weight_p: Operation = primitive(
    "noted_weight(Tensor g, Tensor loss) -> Tensor",
    kernel=_weight,
    fake=lambda _, loss: _like(loss),
    batch=batch_in_front(lambda: _weight_p),
)
_mark_p: Operation = multilinear(
    "mark_loss(Tensor loss, Tensor share) -> Tensor",
    kernel=_copy,
    fake=_like,
    batch=batch_in_front(lambda: _mark_p),
    transposes=[lambda g, loss, share: _note_p(g, share)],
)
_note_p: Operation = primitive(
    "note_weight(Tensor g, Tensor share) -> Tensor",
    kernel=_note,
    fake=_like,
    batch=batch_in_front(lambda: _note_p),
    vjp=_refuse,
    jvp=_refuse,
)
