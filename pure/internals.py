"""All our uses of torch's private API, so that a new torch breaks one file, at import."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _require(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"puremoe needs torch.{path}, which torch {torch.__version__} does not have. "
            "Install a torch from 2.11 to 2.16, or a newer puremoe."
        ) from None


# An autograd.Function that acts on one transform's level, as a built-in operation's rule does.
SingleLevelFunction = _require("autograd.function._SingleLevelFunction")
allow_single_level = _require("_functorch.utils.enable_single_level_autograd_function")
below_autograd = _require("_C._AutoDispatchBelowAutograd")
transforms_active: Callable[[], bool] = _require("_C._are_functorch_transforms_active")
forward_mode_enabled: Callable[[], bool] = _require("_C._is_fwd_grad_enabled")
TORCH_NODES: dict[type, Any] = _require("utils._pytree.SUPPORTED_NODES")

_set_forward_mode = _require("_C._set_fwd_grad_enabled")
_set_reverse_mode = _require("_C._set_grad_enabled")
_unpack_dual = _require("_unpack_dual")


@contextmanager
def grad_modes(*, reverse: bool, forward: bool) -> Iterator[None]:
    """Switch the two modes of differentiation on or off."""
    before = torch.is_grad_enabled(), forward_mode_enabled()
    _set_reverse_mode(reverse)
    _set_forward_mode(forward)
    try:
        yield
    finally:
        _set_reverse_mode(before[0])
        _set_forward_mode(before[1])


def primal(x: Tensor) -> Tensor:
    """``x`` without its tangent at the current level; outer transforms keep theirs."""
    return _unpack_dual(x, 0)[0]


def has_tangent(x: Tensor) -> bool:
    """Whether forward mode is tracking ``x`` at the current level."""
    return x.is_floating_point() and _unpack_dual(x, 0)[1] is not None


def run_while_tracing(f: F) -> F:
    """``torch.compiler.assume_constant_result``, without the second it takes to import Dynamo."""
    f._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return f
