"""Telling whether ``remat``'s second run gave what its first did, without keeping the results."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.pure import internals
from puremoe.pure.assertion import require

_DIFFERS = (
    "remat: the function's second run gave another result than its first, so the gradient would be "
    "wrong. It reads a global, an attribute, a container or a tensor that has since changed. Pass "
    "that value as an argument."
)

# How far rounding may move a result, relative and in norm, with room for long sums.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Witness:
    """Keeps a sketch of each result. ``dtypes`` are those that the function may compute in."""

    def __init__(self, dtypes: Iterable[Any]) -> None:
        self.tolerance = max([_TOLERANCES.get(x, 0.0) for x in (*dtypes, _tf32())])
        self.seen: list[tuple[torch.Size, torch.dtype, Tensor | None]] = []

    def see(self, outputs: Sequence[Tensor]) -> None:
        """The first run's plain results, with the axes of any ``vmap`` in front."""
        for y in outputs:
            real = _real_values(y)
            sketch = None if real is None else backend.load("sketch", y.device).sketch(real)
            self.seen.append((y.shape, y.dtype, sketch))

    def confirm(self, outputs: Sequence[Tensor], used: Iterable[int]) -> None:
        """Raise unless the ``used`` ones among a later run's results are as they were."""
        if len(outputs) != len(self.seen):
            raise ValueError(_DIFFERS)
        with internals.outside_transforms():
            for i in used:
                y, (shape, dtype, before) = internals.batch_axes_first(outputs[i]), self.seen[i]
                if y.shape != shape or y.dtype != dtype:
                    raise ValueError(_DIFFERS)
                if before is not None and (real := _real_values(y)) is not None:
                    tolerance = max(
                        self.tolerance, _TOLERANCES[real.dtype], _TOLERANCES.get(_tf32(), 0)
                    )
                    is_near = backend.load("sketch", y.device).compare(real, before, tolerance)
                    if is_near is not None:
                        require(is_near, _DIFFERS)


def _tf32() -> Any:
    """A dtype that rounds as TF32 does, if that is on. It may be for only one of the runs."""
    return torch.float16 if internals.matmul_precision() == "tf32" else None


def _real_values(y: Tensor) -> Tensor | None:
    """A tracer's tensors, and other subclasses, have none that a kernel could read."""
    if type(y) is not Tensor or y.layout != torch.strided or internals.dispatch_modes():
        return None
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return y if y.dtype in _TOLERANCES and y.numel() and not y.is_meta else None
