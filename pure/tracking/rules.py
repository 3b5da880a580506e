"""How marks pass through an operation, and through a backward pass."""

from collections.abc import Iterable
from enum import Enum, auto
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.tracking import marks
from puremoe.pure.tracking.marks import (
    CUT,
    HISTORY,
    IDENTITY,
    LIFTED,
    POOLED,
    RELIFTED,
    SENT,
    SHARE,
    SUMMED,
    UNLIFTED,
    VARIES,
    Scope,
)

UNSEEN_MEETING = (
    "a replicated tensor met a varying one along mesh axis {axes} where no pvary could be "
    "inserted: in an autograd.Function, in a reentrant checkpoint, or in the backward pass of a "
    "loss that varies. Its gradient would be wrong, so pass that tensor through pvary first."
)
_NUMBERS = {int, float, bool, type(None), torch.Size, torch.dtype, torch.device}


class Rule(Enum):
    """Which of an operation's tensors count."""

    MEET = auto()  # All, and the result is new or a view of one.
    WRITE = auto()  # All, and the first is overwritten.
    FIRST = auto()  # The others give only a shape, a dtype or a level.
    EACH = auto()  # They come in lists, and only those at the same place meet.
    NONE = auto()
    BACKWARD = auto()


def _rules(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_IN_PLACE = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_BY_NAME = {
    **_rules(Rule.WRITE, "setitem __setitem__ _set_tensor_requires_grad"),
    **{f"{x}i{name}{x}": Rule.WRITE for name in _IN_PLACE.split() for x in ("", "__")},
    **_rules(Rule.MEET, "and_ or_ not_ is_"),
    **_rules(Rule.FIRST, "to type_as view_as expand_as reshape_as resize_as_"),
    **_rules(Rule.FIRST, "simulated_stack simulated_pick simulated_replicated lift lift_back"),
    **_rules(Rule.NONE, "new_zeros new_ones new_full new_tensor __set__ __hash__ __len__"),
    **_rules(Rule.NONE, "broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d"),
    **_rules(Rule.NONE, "size dim numel stride is_floating_point is_complex is_contiguous"),
    **_rules(Rule.BACKWARD, "backward grad _autograd_grad"),
}


def rule_for(name: str) -> Rule:
    name = name.partition(".")[0]  # An overload's.
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return Rule.EACH
    return Rule.WRITE if name.endswith("_") and not name.endswith("__") else Rule.MEET


def tensors_in(values: Iterable[Any], kind: type = Tensor) -> list[Any]:
    found = []
    for x in values:
        if type(x) in _NUMBERS:  # isinstance is slow to say no.
            continue
        if isinstance(x, kind):
            found.append(x)
        elif isinstance(x, (list, tuple)):
            found += tensors_in(x, kind)
    return found


def joined(given: Iterable[int]) -> int:
    return reduce(or_, given, 0)


def after_lift(scope: Scope, mark: int, lines: int) -> int:
    """The mark of a recorded value, once it has been lifted along ``lines``."""
    return mark | lines * (VARIES | LIFTED) | (lines & scope.where(mark, SENT)) * RELIFTED


def mark_written(scope: Scope, x: Tensor, mark: int) -> None:
    """After a write to ``x``. A parameter is no gradient, even if one went into it."""
    marks.store_written(x, mark)
    if x.requires_grad and x.is_leaf:
        marks.store_view(x, marks.stored(x) & ~(scope.bits * (SUMMED | POOLED)))


class Backward:
    """A backward pass from outputs that together have the mark ``root``.

    Attributes:
        shared: The keys of the lines along which the root varies, so that ranks keep shares.
    """

    def __init__(self, scope: Scope, root: int) -> None:
        self.scope, self.root = scope, root
        self.varying = scope.where(root, VARIES)
        self.shared = tuple([line.key for line in scope.select(self.varying)])
        if mixed := self.varying & scope.where(root, RELIFTED):
            raise ValueError(
                f"grad: the loss varies along mesh axis {_quoted(scope, mixed)}, but has a part "
                "that a collective made replicated, which could count once or on every rank. Take "
                "the pmean or the psum of the whole loss."
            )
        if unseen := ~self.varying & scope.where(root, UNLIFTED):
            raise ValueError(f"grad: {UNSEEN_MEETING.format(axes=_quoted(scope, unseen))}")

    def mark(self, gradient: Tensor, primal: int) -> int:
        """A gradient is laid out as its primal is."""
        scope = self.scope
        varies, cut = scope.where(primal, VARIES), scope.where(primal, CUT)
        lifted = scope.where(self.root, LIFTED) & ~varies
        shares, sums = lifted & self.varying, lifted & ~self.varying
        mark = primal & ~(scope.bits * (marks.EVERYTHING ^ IDENTITY))
        mark |= (varies & ~cut | shares) * (VARIES | SHARE) | sums * SUMMED
        if internals.is_recorded_outside(gradient):
            # Shares have met replicated values inside autograd's own formulas.
            mark |= self.root & scope.bits * HISTORY | shares * UNLIFTED | sums * SENT
        return mark


def mark_gradient(gradient: Tensor, mark: int) -> Tensor:
    """``gradient`` with that mark: a copy, if autograd has given it to another leaf too."""
    if marks.stored(gradient) not in (0, mark):
        with torch.set_grad_enabled(internals.is_recorded(gradient)):
            gradient = gradient.clone()
    marks.store(gradient, mark)
    return gradient


def follow_gradient(x: Tensor, mark: int) -> None:
    """Have the gradients of ``x`` marked, in backward passes that start outside the mesh."""
    for seen in internals.wrappings(x):
        if seen.requires_grad and not internals.has_hook(seen, _Marker):
            seen.register_hook(marker := _Marker(mark))
            if seen.is_leaf:  # Its ``grad`` may be a copy.
                seen.register_post_accumulate_grad_hook(marker.accumulated)


class _Marker:
    __torch_unserializable__ = True  # Or saving the tensor would warn that it is left behind.

    def __init__(self, mark: int) -> None:
        self.mark = mark

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or marks.running.scope.lines:  # There the pass marks its own.
            return None
        return mark_gradient(gradient, self.mark)

    def accumulated(self, x: Tensor) -> None:
        if x.grad is not None and not marks.running.scope.lines:
            marks.store_view(x.grad, self.mark)


def _quoted(scope: Scope, chosen: int) -> str:
    return " x ".join([f'"{name}"' for name in scope.names(chosen)])
