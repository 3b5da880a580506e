"""The activations that have names, and the text for any activation that the kernels can run."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.pure import internals
from puremoe.pure.activations.deriving import as_text
from puremoe.pure.activations.recording import UntraceableError, record

Function = Callable[[Tensor], Tensor]

_PLAIN: dict[str, Function] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
NAMES = (*GATED, *_PLAIN)


def activate(pre: Tensor, f: str | Function) -> Tensor:
    """The hidden units, in plain torch. Under a gated name, the gate is the first half."""
    if not isinstance(f, str):
        return f(pre)
    if f not in GATED:
        return _PLAIN[f](pre)
    gate, up = pre.chunk(2, -1)
    return _PLAIN[GATED[f]](gate) * up


def text_of(f: str | Function, like: Tensor, parts: int, width: int) -> tuple[str, str]:
    """The text, or else why there is none. While compiling, a function has neither as yet."""
    if isinstance(f, str):
        return named(f), ""
    return ("", "") if torch.compiler.is_dynamo_compiling() else _traced(f, like, parts, width)


def activate_and_read(pre: Tensor, f: str | Function, refusal: str) -> tuple[Tensor, str, str]:
    """``activate``; and while compiling, ``text_of`` the operations that Dynamo saw in it.

    So the function is guarded like any other, and if the text is used, its own nodes are dead.
    """
    pre, text = pre.view_as(pre), ""  # This node marks where the function starts.
    hidden = activate(pre, f)
    if torch.compiler.is_dynamo_compiling() and pre.ndim == 2:  # A graph break drops unused names.
        _read_traced_function()
    return hidden, text, refusal


@internals.run_while_tracing
def named(name: str) -> str:
    return _named(name)


@internals.run_while_tracing
def say_unfused(refusal: str) -> None:
    _warn_once(f"puremoe: the activation runs unfused, which is slower, because {refusal}")


@cache
def _named(name: str) -> str:
    like = torch.empty(0, device="cpu")
    return as_text(*record(partial(activate, f=name), like, 1 + (name in GATED), 8))


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _traced(f: Function, like: Tensor, parts: int, width: int) -> tuple[str, str]:
    if isinstance(f, torch.nn.Module) and any(map(internals.has_hooks, f.modules())):
        return "", "it has a hook"
    try:
        return as_text(*record(f, like, parts, width)), ""
    except UntraceableError as error:
        return "", str(error)


@internals.run_while_tracing
def _read_traced_function() -> None:
    (pre, (start,)), (hidden, ends) = map(internals.traced_local, ("pre", "hidden"))
    if not isinstance(hidden, Tensor) or hidden.ndim != 2:
        return  # The layer will refuse it.
    sizes = pre.shape[1], hidden.shape[1]
    if all(type(size) is int and size for size in sizes):
        found = _traced(partial(_replay, start, ends[0]), pre, sizes[0] // sizes[1], sizes[1])
    else:
        found = "", "its width is dynamic"
    for name, value in zip(("text", "refusal"), found, strict=True):
        internals.set_traced_local(name, value)


def _replay(start: Any, end: Any, pre: Tensor) -> Tensor:
    """All the nodes of a graph that follow ``start``, since one with no result may set a mode."""
    values, node = {start: pre}, start

    def value(node: Any) -> Tensor:
        if node not in values:
            raise UntraceableError("it uses a tensor, or a number that has changed while compiled")
        return values[node]

    try:
        while (node := node.next).op != "root":
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
            result = node.meta.get("example_value")
            if node.op not in ("call_function", "call_method") or not _is_tensors(result):
                raise UntraceableError("it does more than compute tensors")
            is_method = node.op == "call_method"
            values[node] = (getattr(Tensor, node.target) if is_method else node.target)(
                *args, **kwargs
            )
        return value(end)
    finally:
        values.clear()


def _is_tensors(x: Any) -> bool:
    return all(map(_is_tensors, x)) if isinstance(x, tuple | list) else isinstance(x, Tensor)
