"""The experts, with a low-rank adapter on either weight: it stands for ``weight + b @ a``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from puremoe.kernels.reference import composed, experts, matmul, permute
from puremoe.kernels.reference.composed import AllRows, Bilinear, Gradients, Matrix
from puremoe.kernels.reference.experts import Experts

_KERNELS = Bilinear(
    permute.gather, permute.combine, permute.row_dot, matmul.grouped_matmul, matmul.grouped_outer
)


class Adapters(NamedTuple):
    """A weight with scales is packed in its format, and ``of`` has its codes."""

    of: Experts
    up_a: Tensor | None
    up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    up_scales: Tensor | None
    down_scales: Tensor | None
    up_format: str
    down_format: str


class Backward(NamedTuple):
    of: Adapters
    d_y: Tensor
    low: Tensor  # The rows times ``up_a``, or none of those columns.
    pre: Tensor
    keep: int
    needs: Sequence[int]  # Those of the experts, and then of the four factors.

    @property
    def plain(self) -> experts.Backward:
        return experts.Backward(self.of.of, self.d_y, self.pre, self.keep, self.needs)


class _Adapted(Matrix):
    def __init__(self, rows: AllRows, weight: Any, a: Tensor | None, b: Tensor | None) -> None:
        super().__init__(rows, weight)
        self.a, self.b, self.is_plain = Matrix(rows, a), Matrix(rows, b), a is None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.is_plain else y + self.b.forward(self.a.forward(x))

    def backward(self, g: Tensor) -> Tensor:
        dx = super().backward(g)
        return dx if self.is_plain else dx + self.a.backward(self.b.backward(g))

    def gradients(self, g: Tensor, x: Tensor, keep: int) -> Gradients:
        return [
            *super().gradients(g, x, keep),
            lambda: self.rows.outer(self.b.backward(g), x, keep),
            lambda: self.rows.outer(g, self.a.forward(x), keep),
        ]


def matrices(ops: Bilinear, a: Adapters, up: Any, down: Any) -> tuple[_Adapted, _Adapted]:
    """For ``composed``. The weights are whatever ``ops.matmul`` takes."""
    rows = AllRows(ops, a.of)
    return _Adapted(rows, up, a.up_a, a.up_b), _Adapted(rows, down, a.down_a, a.down_b)


def in_steps(up: _Adapted, down: _Adapted) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the pre-activations and ``low``."""
    a, (y, pre) = up.rows.a, composed.forward(up, down)
    none = pre.new_empty((*a.sources.shape, 0))
    low = up.a.forward(up.rows.of_tokens(a.x)) if a.save and not up.is_plain else none
    return y, pre if a.save else none.clone(), low


def forward(a: Adapters) -> tuple[Tensor, Tensor, Tensor]:
    """The weights are plain by now."""
    return in_steps(*matrices(_KERNELS, a, a.of.up, a.of.down))


def backward(b: Backward) -> list[Tensor]:
    return composed.backward(*matrices(_KERNELS, b.of, b.of.of.up, b.of.of.down), b.plain)
