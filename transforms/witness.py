"""Telling whether ``remat``'s second run gave what its first did, without keeping the results."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import FLOATS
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

    def __init__(self, dtypes: Iterable[torch.dtype | None]) -> None:
        self.tolerance = max([0.0, *(_TOLERANCES[x] for x in dtypes if x in _TOLERANCES)])
        self.kinds: list[tuple[torch.Size, torch.dtype]] = []
        self.sketches: list[Tensor | None] = []

    def see(self, outputs: Sequence[Tensor]) -> None:
        """The first run's plain results, with the axes of any ``vmap`` in front."""
        self.kinds = [(y.shape, y.dtype) for y in outputs]
        self.sketches = [
            backend.load("sketch", y.device).sketch(_real(y)) if _has_values(y) else None
            for y in outputs
        ]

    def confirm(self, outputs: Sequence[Tensor], used: Iterable[int]) -> None:
        """Raise unless the ``used`` ones among a later run's results are as they were."""
        if len(outputs) != len(self.kinds):
            raise ValueError(_DIFFERS)
        with internals.outside_transforms(), torch.no_grad():
            for i in used:
                y, before = internals.batch_axes_first(outputs[i]), self.sketches[i]
                if (y.shape, y.dtype) != self.kinds[i]:
                    raise ValueError(_DIFFERS)
                if before is not None and _has_values(y):
                    y = _real(y)
                    tolerance = max(self.tolerance, _TOLERANCES[y.dtype])
                    require(
                        backend.load("sketch", y.device).is_near(y, before, tolerance), _DIFFERS
                    )


def _has_values(y: Tensor) -> bool:
    """A tracer's tensors, and other subclasses, have none that a kernel could read."""
    is_plain = type(y) is Tensor and y.layout == torch.strided and not internals.dispatch_modes()
    return is_plain and y.dtype.to_real() in FLOATS and y.numel() > 0 and not y.is_meta


def _real(y: Tensor) -> Tensor:
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.resolve_neg()
