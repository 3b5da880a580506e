"""What the library asks about tensors, and declares of its results, by the names of axes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals
from puremoe.pure.tracking import audit, eager, marks, traced
from puremoe.pure.tracking.lifting import lifted, may_get_gradient
from puremoe.pure.tracking.marks import (
    CUT,
    EVERYTHING,
    HISTORY,
    IDENTITY,
    SENT,
    SHARE,
    VARIES,
    WHOLE,
    Line,
    Scope,
    running,
)
from puremoe.pure.tracking.rules import after_lift, follow_gradient, joined
from puremoe.pure.tracking.traced import on_marks

T = TypeVar("T")
Axes = tuple[str, ...]
# An axis of a running mesh: its name, size and key, and for simulated ranks their index.
Running = tuple[str, int, str, Tensor | None]


def within(axes: list[Running], outer: list[Running], f: Callable[..., T], *args: Any) -> T:
    """Call ``f``, tracking along ``axes`` in place of ``outer``."""
    if torch.compiler.is_dynamo_compiling():
        _trace_along(axes)
        try:  # Dynamo cannot resume inside it, so after a graph break the lines below run instead.
            return f(*args)
        finally:
            _trace_along(outer)
    before = eager.enter(_lines, axes)
    try:
        return f(*args)
    finally:
        eager.leave(before)


def _lines(axes: list[Running]) -> list[Line]:
    return [
        marks.line(name, size, key, 0 if index is None else internals.mapped_levels(index)[0])
        for name, size, key, index in axes
        if size > 1
    ]


@on_marks
def _trace_along(axes: list[Running]) -> None:
    running.scope = Scope(_lines(axes), is_traced=True)


@on_marks
def axes_with(xs: Sequence[Tensor], kind: int, unless: int = 0) -> tuple[Axes, ...]:
    """For each tensor, the running axes along which it has that kind of mark, and not the other."""
    scope = running.scope

    def names(mark: int) -> Axes:
        return scope.names(scope.where(mark, kind) & ~(unless and scope.where(mark, unless)))

    found = [*map(scope.mark_of, xs)]
    known = {mark: names(mark) for mark in {*found}}
    return tuple([known[mark] for mark in found])


def cuts(xs: Sequence[Tensor]) -> tuple[Axes, ...]:
    """The axes along which each is a piece of a larger value."""
    return axes_with(xs, CUT, SHARE)


@on_marks
def lacking(xs: Sequence[Tensor], axes: Axes) -> tuple[Axes, ...]:
    """For each, those of ``axes`` along which it does not vary. One of a single rank never is."""
    scope = running.scope
    pairs = [(axis, scope.named([axis])) for axis in axes]
    return tuple(
        [tuple([axis for axis, bit in pairs if bit & ~mark]) for mark in map(scope.mark_of, xs)]
    )


@on_marks
def kinds(xs: Sequence[Any]) -> tuple[int, ...]:
    """A number for each. Tensors with the same one may be joined without blurring their marks."""
    scope, numbers = running.scope, dict[int, int]()
    told = scope.bits * (EVERYTHING ^ HISTORY ^ WHOLE)
    found = [scope.mark_of(x) & told if isinstance(x, Tensor) else 0 for x in xs]
    return tuple([numbers.setdefault(mark, len(numbers)) for mark in found])


def lift(xs: Sequence[Tensor], axes: Axes, label: str) -> list[Tensor]:
    """``xs``, ready to meet what varies along ``axes``."""
    results = list(xs)
    for i, lines in _to_lift(results, axes):
        results[i] = lifted(xs[i], lines, label)
        _was_lifted(results[i], xs[i], axes)
    return results


@on_marks
def _to_lift(xs: list[Tensor], axes: Axes) -> tuple[tuple[int, Any], ...]:
    scope = running.scope
    missing = [scope.named(axes) & ~scope.mark_of(x) for x in xs]
    wanted = [i for i, x in enumerate(xs) if missing[i] and may_get_gradient(x)]
    return tuple([(i, tuple(map(tuple, scope.select(missing[i])))) for i in wanted])


@on_marks
def _was_lifted(y: Tensor, x: Tensor, axes: Axes) -> None:
    scope, mark = running.scope, running.scope.mark_of(x)
    marks.store(y, after_lift(scope, mark, scope.named(axes) & ~mark))


@on_marks
def sent(results: Sequence[Tensor], xs: Sequence[Tensor], axes: Axes, kind: int) -> None:
    """Each result is new, from a collective over ``axes``, along which it is now ``kind``.

    With no kind it has only changed hands.
    """
    scope, lines = running.scope, running.scope.named(axes)
    cleared = lines * (EVERYTHING ^ HISTORY) if kind else 0
    for y, x in zip(results, xs, strict=True):
        history = SENT if internals.is_recorded(y) else 0
        marks.store(y, scope.mark_of(x) & ~cleared | lines * (kind or VARIES) | lines * history)


@on_marks
def add(xs: Sequence[Tensor], axes: Axes, kind: int) -> None:
    """Each of ``xs`` is also ``kind`` along ``axes``."""
    for x in xs:
        marks.store_view(x, running.scope.mark_of(x) | running.scope.named(axes) * kind)


@on_marks
def remove(xs: Sequence[Tensor], kind: int) -> None:
    for x in xs:
        marks.store_view(x, running.scope.mark_of(x) & ~(running.scope.bits * kind))


@on_marks
def inherit(results: Sequence[Tensor], sources: Sequence[Sequence[Tensor]]) -> None:
    """Each result was made or overwritten, untracked, from its sources."""
    for y, xs in zip(results, sources, strict=True):
        marks.store_written(y, joined(map(running.scope.mark_of, xs)))


@on_marks
def assume(xs: Sequence[Tensor], axes: Sequence[Axes]) -> None:
    """Take a caller's word for the axes that cut each, where real ranks know nothing else."""
    scope = running.scope
    real = marks.bits([line for line in scope.lines if not line.level])
    for x, its in zip(xs, axes, strict=True):
        mark = marks.stored(x)
        if unknown := real & scope.named(its) & ~mark & ~scope.where(mark, WHOLE):
            marks.store_view(x, mark | unknown * (VARIES | CUT))


@partial(on_marks, overwrites=True)
def place(xs: Sequence[Tensor], cut: Sequence[Axes], axes: Axes) -> tuple[int, ...]:
    """Forget what is known along ``axes``: each is now ``cut`` along some, and else whole.

    Returns:
        The positions of those that a later one has overruled, being the same tensor.
    """
    scope, lines = running.scope, running.scope.named(axes)
    pieces = {its: scope.named(its) for its in map(tuple, cut)}
    own = {its: bits * (VARIES | CUT) | (lines ^ bits) * WHOLE for its, bits in pieces.items()}
    found = [*map(marks.stored, xs)]
    kept = ~(lines * EVERYTHING)
    wanted = [mark & kept | own[tuple(its)] for mark, its in zip(found, cut, strict=True)]
    if wanted == found:  # As at every step of a training run but the first.
        return ()
    for x, mark in zip(xs, wanted, strict=True):
        marks.store_view(x, mark)
    return tuple([i for i, x in enumerate(xs) if marks.stored(x) != wanted[i]])


@on_marks
def shard_keys(xs: Sequence[Any]) -> tuple[str, ...]:
    """The keys of the real ranks' axes that cut any of ``xs``, whether or not their mesh runs."""
    mark = joined([marks.stored(x) for x in xs if isinstance(x, Tensor)])
    return tuple([key for key in marks.keys(mark // CUT & ~(mark // SHARE)) if ":" in key])


@on_marks
def mark_gradients(xs: Sequence[Any]) -> None:
    """Have the gradients that reach these shards marked like them, even after the mesh has run."""
    for x in [x for x in xs if isinstance(x, Tensor) and marks.stored(x) & running.scope.bits]:
        follow_gradient(x, marks.stored(x) & running.scope.bits * IDENTITY)


def checked(
    calls: list[None], keys: list[str], same: list[tuple[Tensor, str, str]], f: Callable[[], T]
) -> T:
    """``f()`` on real ranks. The first time, this checks what they take for replicated.

    Args:
        calls: Gets an entry once that is done. A compiled graph keeps its own count.
        keys: Of the mesh's axes.
        same: The arguments to compare, each with a channel's address and its name.
    """
    if torch.compiler.is_dynamo_compiling():
        try:  # As in ``within``.
            return f()
        finally:
            _check_first_run(keys, same)
    if calls:
        return f()
    _compare(same)
    with audit.auditing(keys):
        result = f()
    calls.append(None)
    return result


@partial(on_marks, overwrites=True)
def _check_first_run(keys: list[str], same: list[tuple[Tensor, str, str]]) -> None:
    trace = traced.current()
    trace.audited |= dict.fromkeys(keys)
    trace.replicated += [(internals.unwrapped(x), *rest) for x, *rest in same]  # type: ignore[misc]


@internals.never_compiled_alone
def _compare(same: list[tuple[Tensor, str, str]]) -> None:
    with internals.outside_function_modes(), internals.on_plain_values():
        for x, address, label in same:
            if internals.has_values(x := internals.unwrapped(x)):
                channel(address).expect_equal(x.detach(), label)


@on_marks
def expect_replicated(x: Tensor, label: str) -> None:
    """On a first call, compare ``x`` along the axes that it is not known to vary along."""
    keys = [line.key for line in running.scope.select(~running.scope.mark_of(x))]
    with internals.on_plain_values():
        if internals.has_values(x := internals.unwrapped(x)):
            audit.note(x, keys, label)


@on_marks
def read(xs: Sequence[Tensor]) -> tuple[int, ...]:
    """Their marks, for ``write`` to put on what stands in for them."""
    return tuple(map(marks.stored, xs))


@on_marks
def cut_marks(xs: Sequence[Tensor]) -> tuple[int, ...]:
    """Of their marks, only what tells a shard from a whole value outside a mesh."""
    told = marks.all_bits() * (VARIES | CUT | SHARE)
    return tuple([marks.stored(x) & told for x in xs])


@on_marks
def write(xs: Sequence[Tensor], found: Sequence[int]) -> None:
    for x, mark in zip(xs, found, strict=True):
        marks.store_view(x, mark)


@on_marks
def have_history(xs: Sequence[Tensor]) -> tuple[bool, ...]:
    """Whether autograd has recorded an operation behind each, at any level."""
    return tuple([any(y.grad_fn for y in internals.wrappings(x)) for x in xs])


@on_marks
def shapes(xs: Sequence[Tensor], start: int) -> str:
    """Their shapes as text, which traced code could not make without fixing them."""
    return ", ".join([str(list(x.shape[start:])) for x in xs])
