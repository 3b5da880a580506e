"""Following every torch call while a mesh runs, and lifting operands where they need it."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from puremoe.pure import internals, tree
from puremoe.pure.tracking import buckets, marks, opaque, traced
from puremoe.pure.tracking.lifting import lifted, may_get_gradient, shared, sharing
from puremoe.pure.tracking.marks import VARIES, Line, Scope, running
from puremoe.pure.tracking.rules import (
    Backward,
    Rule,
    after_lift,
    joined,
    mark_gradient,
    mark_written,
    rule_for,
    tensors_in,
)

T = TypeVar("T")
Operation = Callable[..., Any]


class _State(threading.local):
    # A value that is used twice is lifted once, so that its gradient is summed once. The copy is
    # forgotten with its last use, which may have been on only one rank, as for a log.
    lifts: Any = None
    of_leaves: tuple[buckets.Lift, ...] = ()


_state = _State()


# Most calls only read one of these.
_ATTRIBUTES = {
    getattr(Tensor, name).__get__
    for name in "shape ndim dtype device layout is_nested is_cpu is_cuda requires_grad".split()  # noqa: SIM905
}


class Tracker(TorchFunctionMode):
    @internals.never_compiled_alone
    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            traced.follow()
            return f(*args, **kwargs or {})
        if f in _ATTRIBUTES:
            return f(*args)
        is_opaque = opaque.is_running()
        out = _handler(f)(f, args, kwargs or {})
        if is_opaque:
            opaque.saw(tensors_in([*args, *(kwargs or {}).values()]), tensors_in([out]))
        return out


class _Before(NamedTuple):
    scope: Scope
    lifts: tuple[Any, Any]
    modes: list[Any]


@internals.never_compiled_alone
def enter(lines: Callable[[T], list[Line]], axes: T) -> _Before:
    """Track along ``lines(axes)``, until ``leave`` is given the result."""
    before = _Before(running.scope, (_state.lifts, _state.of_leaves), _without_tracker())
    running.scope, _state.lifts, _state.of_leaves = Scope(lines(axes)), WeakIdKeyDictionary(), ()
    if running.scope.lines:
        internals.set_function_modes([*internals.function_modes(), Tracker()])
    return before


@internals.never_compiled_alone
def leave(before: _Before) -> None:
    internals.set_function_modes(before.modes)
    running.scope, (_state.lifts, _state.of_leaves) = before.scope, before.lifts


def untracked(f: Callable[..., T], *args: Any) -> T:
    """Call ``f`` at full speed. It must need no lift, and its caller must declare its results."""
    if torch.compiler.is_dynamo_compiling() or not running.scope.lines:
        return f(*args)
    modes = _without_tracker()
    try:
        return f(*args)
    finally:
        _restore(modes)


def as_one(f: Callable[..., T], *args: Any) -> T:
    """Call ``f``, which runs none of the user's code, as one operation. That is quicker."""
    if torch.compiler.is_dynamo_compiling() or not running.scope.lines:
        return f(*args)

    def run() -> T:
        leaves, structure = tree.flatten(args)
        leaves, _, operands, mark = _met(leaves, {})
        out = f(*tree.unflatten(structure, leaves))
        _finish(tree.leaves(out), mark, operands)
        return out

    return untracked(run)


@internals.never_compiled_alone
def _without_tracker() -> list[Any]:
    modes = internals.function_modes()
    internals.set_function_modes([mode for mode in modes if type(mode) is not Tracker])
    return modes


@internals.never_compiled_alone
def _restore(modes: list[Any]) -> None:
    internals.set_function_modes(modes)


@lru_cache(4096)
def _handler(f: Operation) -> Callable[[Operation, Any, dict[str, Any]], Any]:
    name = getattr(f, "__name__", "")
    if name == "__get__":
        return _attribute
    return _make_dual if name == "_make_dual" else _HANDLERS[rule_for(name)]


def _pass(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    return f(*args, **kwargs)


def _attribute(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    out = f(*args)
    if isinstance(out, Tensor) and internals.memory_of(out) is internals.memory_of(args[0]):
        marks.store_results([out], marks.stored(args[0]), args)
    return out


def _first(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    out = f(*args, **kwargs)
    _finish(out, _joined_marks(args[:1]), args[:1])
    return out


def _meet(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None:  # Autograd refuses it, so there is nothing to lift.
        given = tensors_in([*args, *(x for key, x in kwargs.items() if key != "out")])
        for y in tensors_in([kwargs["out"]]):
            marks.store_written(y, _joined_marks(given))
        return f(*args, **kwargs)
    args, kwargs, operands, mark = _met(args, kwargs)
    out = f(*args, **kwargs)
    _finish(out, mark, operands)
    return out


def _write(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not isinstance(target := args[0], Tensor):
        return _meet(f, args, kwargs)
    scope, own = running.scope, running.scope.mark_of(target)
    rest, kwargs, _, mark = _met(args[1:], kwargs, own)
    if (missing := mark & ~own & scope.bits) and may_get_gradient(target):
        traced.lift_in_place(target, scope.select(missing), _label())
        mark |= after_lift(scope, own, missing)
    out = f(target, *rest, **kwargs)
    mark_written(scope, target, mark)
    return out


def _each(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = tensors_in([*args, *kwargs.values()])
    one = _write if f.__name__.partition(".")[0].endswith("_") else _meet
    if len({running.scope.mark_of(x) for x in operands}) <= 1:
        return _meet(f, args, kwargs)

    def at(i: int) -> Any:
        def call(first: Tensor, *rest: Any, **kwargs: Any) -> Any:
            return f([first], *rest, **kwargs)

        rest = [x[i : i + 1] if isinstance(x, (list, tuple)) else x for x in args[1:]]
        return one(call, (args[0][i], *rest), kwargs)

    results = [at(i) for i in range(len(args[0]))]
    return args[0] if one is _write else tuple(result[0] for result in results)


def _make_dual(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result shares the primal's memory, so that must be a copy if only the tangent varies."""
    if missing := _joined_marks(args[1:2]) & ~_joined_marks(args[:1]) & running.scope.bits:
        args = _lift(args[0], missing), *args[1:]
    return _meet(f, args, kwargs)


def _backward(f: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    scope, is_grad = running.scope, f.__name__ == "grad"
    outputs = list(args[0]) if isinstance(args[0], (list, tuple)) else [args[0]]
    name = next((x for x in ("grad_outputs", "grad_tensors", "gradient") if x in kwargs), "")
    if (given := kwargs.get(name)) is not None:
        seeds = list(given) if isinstance(given, (list, tuple)) else [given]
        with torch.enable_grad():
            for i, pair in enumerate(zip(outputs, seeds, strict=False)):
                outputs[i], seeds[i] = _met(pair, {})[0]
        kwargs = {**kwargs, name: seeds[0] if isinstance(given, Tensor) else seeds}
    backward = Backward(scope, _joined_marks(tensors_in(outputs)))
    roots = outputs[0] if isinstance(args[0], Tensor) else outputs
    lifts, _state.of_leaves = _state.of_leaves, ()
    _state.lifts.clear()  # The pass frees their records.
    with sharing(backward.shared):
        if is_grad:
            grads = _gradients(f, roots, args[1], kwargs, lifts)
        else:
            leaves = _leaves(outputs)
            f(roots, *args[1:], **kwargs)

    def mark(x: Any, g: Tensor) -> int:
        return backward.mark(g, scope.mark_of(x) if isinstance(x, Tensor) else 0)

    if is_grad:
        pairs = zip(args[1], grads, strict=True)
        return tuple([g if g is None else mark_gradient(g, mark(x, g)) for x, g in pairs])
    for x in leaves:
        if x.grad is not None:  # It may be a view of a bucket, so it stays where it is.
            marks.store_view(x.grad, mark(x, x.grad))
    return None


def _gradients(
    f: Operation, roots: Any, inputs: Any, kwargs: dict[str, Any], lifts: Sequence[buckets.Lift]
) -> Sequence[Tensor | None]:
    """``torch.func`` and ``value_and_grad`` allow unused inputs, which a bucket makes of some."""
    if not kwargs.get("allow_unused") or kwargs.get("is_grads_batched"):
        return f(roots, inputs, **kwargs)
    with closing(buckets.Bucket(lifts, inputs, shared())) as bucket:
        grads = f(roots, inputs, **kwargs)
    with torch.set_grad_enabled(kwargs.get("create_graph", False)):
        return bucket.finish(grads)


_HANDLERS = {
    Rule.MEET: _meet,
    Rule.WRITE: _write,
    Rule.FIRST: _first,
    Rule.EACH: _each,
    Rule.NONE: _pass,
    Rule.BACKWARD: _backward,
}


def _met(args: Any, kwargs: dict[str, Any], mark: int = 0) -> tuple[Any, Any, list[Tensor], int]:
    """The arguments, with a lift where one is needed; their tensors; and the result's mark."""
    scope = running.scope
    operands = tensors_in([*args, *kwargs.values()] if kwargs else args)
    given = [*map(scope.mark_of, operands)]
    mark = reduce(or_, given, mark)
    if given.count(mark) == len(given):
        return args, kwargs, operands, mark
    varying, replaced = mark & scope.bits, {}
    for x, own in zip(operands, given, strict=True):
        if varying & ~own and may_get_gradient(x):
            replaced[id(x)] = y = _lift(x, varying & ~own)
            mark |= marks.stored(y)
    if replaced:
        args, operands = _replace(args, replaced), _replace(operands, replaced)
        kwargs = {key: _replace(x, replaced) for key, x in kwargs.items()}
    return args, kwargs, operands, mark


def _lift(x: Tensor, missing: int) -> Tensor:
    scope, own = running.scope, running.scope.mark_of(x)
    state = missing, internals.versions([x]), internals.stage(x)
    known, held = _state.lifts.get(x, (None, None))
    if known != state or (y := held()) is None or internals.versions([y]) != [0]:
        lines, label = scope.select(missing), _label()
        y = lifted(x, lines, label)
        _state.of_leaves += (*buckets.candidate(x, y, lines, label),)
        is_recorded = internals.is_recorded(x)
        marks.store(y, after_lift(scope, own, missing) if is_recorded else own | missing * VARIES)
        _state.lifts[x] = state, ref(y)
    return y


def _replace(x: Any, replaced: dict[int, Tensor]) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_replace(y, replaced) for y in x])
    if isinstance(x, tuple) and any(id(y) in replaced for y in x):  # Named, or from torch.max.
        return tuple(_replace(list(x), replaced))
    return replaced.get(id(x), x)


def _joined_marks(tensors: Iterable[Tensor]) -> int:
    return joined(map(running.scope.mark_of, tensors))


def _finish(out: Any, mark: int, operands: Sequence[Tensor]) -> None:
    if operands:
        marks.store_results([out] if isinstance(out, Tensor) else tensors_in([out]), mark, operands)


def _leaves(outputs: Sequence[Any]) -> list[Tensor]:
    """The tensors whose ``grad`` a backward pass fills."""
    pending = [y.grad_fn for y in outputs if isinstance(y, Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [edge[0] for edge in node.next_functions]
    return [x for x in map(internals.leaf_of, seen) if x is not None]


def _label() -> str:
    """Where the operand is used. Ranks that lift at different places must not sum together."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return f"an operand at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


_OURS = "torch.", "puremoe.pure."
