"""The ``pvary`` that is inserted where a replicated value meets a varying one.

Its backward pass sums the ranks' gradients. But a loss that itself varies along an axis is each
rank's own, and so is its gradient: along such axes the ranks keep their *shares*.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals
from puremoe.pure.primitive import Operation, batch_at, multilinear
from puremoe.pure.tracking import audit
from puremoe.pure.tracking.marks import Line

Dims = Sequence[int | None]


class _Backward(threading.local):
    shared: tuple[str, ...] = ()


_backward = _Backward()


def shared() -> tuple[str, ...]:
    """The keys of the lines along which the running backward pass keeps shares."""
    return _backward.shared


@contextmanager
def sharing(keys: tuple[str, ...]) -> Iterator[None]:
    before, _backward.shared = _backward.shared, keys
    try:  # A device's own thread would not see the keys.
        with torch.autograd.set_multithreading_enabled(False) if keys else nullcontext():
            yield
    finally:
        _backward.shared = before


def lifted(x: Tensor, lines: Sequence[Sequence[object]], label: str) -> Tensor:
    """A copy of ``x`` that varies along ``lines``. Real ranks sum its gradient in one message."""
    meshes: dict[str, list[str]] = {}
    for line in map(Line._make, lines):
        if line.level:
            index = internals.mapped_at(line.level, line.size, x.device)
            x = _lift(x, index, line.key, label, True)
        else:
            meshes.setdefault(line.key.partition(":")[0], []).append(line.key)
    for keys in meshes.values():
        x = _lift(x, None, " ".join(keys), label, True)
    return x


def summed(g: Tensor, keys: Sequence[str], label: str) -> Tensor:
    """A lift's backward pass on real ranks."""
    return _total(g, None, " ".join(keys), label, False)


def may_get_gradient(x: Tensor) -> bool:
    return torch.is_grad_enabled() and internals.may_be_recorded(x)


def _summed(keys: str, may_share: bool) -> str:
    return " ".join([key for key in keys.split() if not (may_share and key in _backward.shared)])


def _address(keys: str) -> str:
    dims = [key.partition(":")[2] for key in keys.split()]
    return f"{keys.partition(':')[0]}:{','.join(dims)}"


def _lift_kernel(x: Tensor, index: None, keys: str, label: str, may_share: bool) -> Tensor:
    if may_share:
        audit.note(x, keys.split(), label)
    return x.clone(memory_format=torch.contiguous_format)


def _lift_back(
    g: Tensor, x: Tensor, index: Tensor | None, keys: str, label: str, may_share: bool
) -> Tensor:
    keys = _summed(keys, may_share)
    return _total(g, index, keys, label, may_share) if keys else g


def _total_kernel(g: Tensor, index: None, keys: str, label: str, may_share: bool) -> Tensor:
    # A compiled backward pass was traced before its loss was known, so this asks again.
    if keys := _summed(keys, may_share):
        return channel(_address(keys)).sum(g, f"the gradient of {label}")
    return g.clone(memory_format=torch.contiguous_format)


def _lift_batch(size: int, dims: Dims, x: Tensor, *rest: object) -> tuple[Tensor, int | None]:
    if dims[1] is None:
        return _lift(x, *rest), dims[0]
    return batch_at(x, dims[0], size).clone(), 0


def _total_batch(size: int, dims: Dims, g: Tensor, *rest: object) -> tuple[Tensor, int | None]:
    if dims[1] is None:
        return _total(g, *rest), dims[0]
    return batch_at(g, dims[0], size).sum(0), None


# Simulated ranks pass an ``index`` that is mapped at their level, and are served by the vmap rule.
_OPERANDS = "(Tensor x, Tensor? index, str keys, str label, bool may_share) -> Tensor"

_lift: Operation = multilinear(
    f"lift{_OPERANDS}",
    kernel=_lift_kernel,
    fake=lambda x, *_: x.new_empty(x.shape),
    batch=_lift_batch,
    transposes=[_lift_back],
)
_total: Operation = multilinear(
    f"lift_back{_OPERANDS}",
    kernel=_total_kernel,
    fake=lambda g, *_: g.new_empty(g.shape),
    batch=_total_batch,
    transposes=[lambda g, x, index, keys, label, _: _lift(g, index, keys, label, False)],
)
