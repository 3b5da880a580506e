"""The five bilinear kernels, each on the backend that suits its operands."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.reference.composed import Bilinear


def _kernel(job: str, name: str) -> Callable[..., Tensor]:
    def run(x: Tensor, *args: Any) -> Tensor:
        return getattr(backend.load(job, x.device), name)(x, *args)

    return run


KERNELS = Bilinear(
    *(_kernel("permute", name) for name in ("gather", "combine", "row_dot")),
    *(_kernel("matmul", name) for name in ("grouped_matmul", "grouped_outer")),
)
