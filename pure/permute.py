"""The primitives that move values between tokens and rows. Each one's derivatives are the others.

``targets`` and ``sources`` are a plan's two index tensors, and ``scale [T, K]`` is optional.
"""

from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import wide
from puremoe.pure.primitive import Operation, batch_in_front, multilinear


def _fake_gather(x: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    return x.new_empty((*sources.shape, x.shape[-1]))


def _fake_combine(rows: Tensor, scale: Tensor | None, targets: Tensor, sources: Tensor) -> Tensor:
    return rows.new_empty((*targets.shape[:-1], rows.shape[-1]))


gather_p: Operation = multilinear(
    "dispatch(Tensor x, Tensor? scale, Tensor targets, Tensor sources) -> Tensor",
    kernel=lambda x, *args: backend.load("permute", x.device).gather(x, *args),
    fake=_fake_gather,
    batch=batch_in_front(lambda: gather_p),
    transposes=(
        lambda g, x, scale, *plan: combine_p(g, scale, *plan),
        lambda g, x, scale, *plan: row_dot_p(x, g, *plan),
    ),
)

combine_p: Operation = multilinear(
    "combine(Tensor rows, Tensor? scale, Tensor targets, Tensor sources) -> Tensor",
    kernel=lambda rows, *args: backend.load("permute", rows.device).combine(rows, *args),
    fake=_fake_combine,
    batch=batch_in_front(lambda: combine_p),
    transposes=(
        lambda g, rows, scale, *plan: gather_p(g, scale, *plan),
        lambda g, rows, scale, *plan: row_dot_p(g, rows, *plan),
    ),
)

row_dot_p: Operation = multilinear(
    "row_dot(Tensor x, Tensor rows, Tensor targets, Tensor sources) -> Tensor",
    kernel=lambda x, *args: backend.load("permute", x.device).row_dot(x, *args),
    fake=lambda x, rows, targets, sources: x.new_empty(targets.shape, dtype=wide(x.dtype)),
    batch=batch_in_front(lambda: row_dot_p),
    transposes=(
        lambda g, x, rows, *plan: combine_p(rows, g, *plan),
        lambda g, x, rows, *plan: gather_p(x, g, *plan),
    ),
)
