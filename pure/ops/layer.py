"""``route_p`` and then ``experts_p``, as one node of autograd. It has no arithmetic of its own.

As two nodes, a small layer takes the host a quarter longer, and the tokens' two gradients take a
pass of their own to add.
"""

from collections.abc import Callable

from torch import Tensor

from puremoe.kernels import layer as kernels
from puremoe.kernels.layer import Backward, Layer, back_in_a_row, in_a_row
from puremoe.kernels.reference.route import Routed
from puremoe.pure.ops import experts, route
from puremoe.pure.ops.fused import LastUse, Results, fused


def _save(run: Callable[[Layer], Results], a: Layer) -> tuple[Results, Backward, LastUse]:
    _, *routed, pre = out = run(a._replace(save=True))
    choice = route.saved(a.route, routed)
    saved = (
        a._replace(route=choice.of),
        None,
        *choice[1:8],
        *routed[-3:],
        pre.detach(),
        *choice[8:],
    )
    return out, Backward._make(saved), LastUse(pre, a.save)


def _unfused_backward(b: Backward) -> list[Tensor]:
    return back_in_a_row(b, route.unfused_backward, experts.experts_backward_p)


layer_p, _ = fused(
    "layer",
    Layer,
    Backward,
    results=len(Routed._fields) + 2,
    gradients=("x", "gate", "up", "up_bias", "down", "down_bias"),
    weights={"gate": 2, **experts.WEIGHTS},
    rows=lambda b: {"gate": b.probs.shape[-2], **experts.mean_rows(b.sources, b.of.up)},
    fake=lambda a: in_a_row(a, route.fake, experts.fake),
    unfused=lambda a: in_a_row(a, route.route_p, experts.experts_p),
    save=_save,
    unfused_backward=_unfused_backward,
    kernels=kernels,
)
