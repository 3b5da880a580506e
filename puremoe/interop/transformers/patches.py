"""Code of the user's that runs in a model's forward pass, and that its weights say nothing of."""

import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from puremoe.interop.transformers.parts import modules_of
from puremoe.pure import internals

_MAKERS = {"transformers", "torch"}
# Their hooks and decorators record, move or compile, and leave the values as they are.
_HARMLESS = {*_MAKERS, "accelerate", "kernels", "puremoe", *sys.stdlib_module_names} - {"builtins"}
_ACTIVATIONS = ".act.", ".act_fn.", ".activation_fn."


def patch_in(root: nn.Module, prefix: str = "") -> str | None:
    """Names a hook, or a method that is not the one that transformers or torch wrote."""
    for inner, module in modules_of(root).items():
        name = (prefix + inner)[:-1] or "the model"
        if any(_is_foreign(hook, None) for hook in internals.forward_hooks(module)):
            return f"{name} has a hook"
        # An activation of any class is taken over as it is.
        owners = [module] if f".{inner}".endswith(_ACTIVATIONS) else [module, *type(module).__mro__]
        for method in _methods(type(module)):
            found = [vars(x)[method] for x in owners if method in vars(x)]
            if found and _is_foreign(found[0], module):
                return f"{name}.{method} has been replaced"
    return None


def _methods(kind: type) -> Iterator[str]:
    """Those that a forward pass may call."""
    yield from ("forward", "__call__")
    for base in kind.__mro__:
        if base is not nn.Module and _package(base.__module__) in _MAKERS:
            for name, x in vars(base).items():
                if isinstance(x, FunctionType) and not name.startswith("__"):
                    yield name


def _is_foreign(f: Any, module: nn.Module | None) -> bool:
    """A function goes by its globals, since ``functools.wraps`` gives it another's module."""
    if isinstance(f, MethodType):
        is_anothers = module is not None and f.__self__ is not module
        return is_anothers or _is_foreign(f.__func__, module)
    if hasattr(f, "__wrapped__") and _is_foreign(f.__wrapped__, module):
        return True
    if isinstance(f, partial):
        return _is_foreign(f.func, module)
    home = f.__globals__.get("__name__") if isinstance(f, FunctionType) else type(f).__module__
    return _package(home) not in _HARMLESS or (module is not None and isinstance(f, nn.Module))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]
