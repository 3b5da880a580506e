"""The losses' means over real tokens, as one primitive with one backward."""

from collections.abc import Callable

from puremoe.kernels.reference.means import Backward, Means, backward, forward
from puremoe.pure.ops.fused import LATER, Results, fused


def _fake(a: Means) -> Results:
    *batch, _, count = a.x.shape
    each = (*batch, 0 if a.experts is None else count)
    return tuple(map(a.x.new_empty, (batch if a.experts is None else each, each, batch, batch)))


def _save(run: Callable[[Means], Results], a: Means) -> tuple[Results, Backward, None]:
    out = run(a)
    return out, Backward(a._replace(chosen=None), LATER, out[2].detach(), 0, ()), None


means_p, _ = fused(
    "means",
    Means,
    Backward,
    results=4,
    gradients=("x",),
    weights={},
    fake=_fake,
    unfused=forward,
    save=_save,
    unfused_backward=backward,
)
