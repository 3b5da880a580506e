"""The experts on packed or adapted weights, as one primitive with one fused backward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from puremoe.kernels import stand_ins as kernels
from puremoe.kernels.precision import cast
from puremoe.kernels.reference import composed
from puremoe.kernels.reference.adapters import Adapters, Backward, in_steps, matrices
from puremoe.kernels.reference.experts import Experts
from puremoe.pure.ops.bilinear import PRIMITIVES
from puremoe.pure.ops.experts import WEIGHTS
from puremoe.pure.ops.fused import LATER, LastUse, Results, fused
from puremoe.pure.ops.packed import Codes
from puremoe.pure.weights import Adapted, Weight, format_of

_FACTORS = "up_a", "up_b", "down_a", "down_b"


def experts_with_stand_ins(a: Experts) -> Tensor:
    """The output, where ``a.up`` and ``a.down`` are any kind of weight."""
    up, down = _leaves(a.up, a.x), _leaves(a.down, a.x)
    plain, factors = a._replace(up=up[0], down=down[0]), (*up[1:3], *down[1:3])
    return _stand_ins_p(Adapters._make((plain, *factors, up[3], down[3], up[4], down[4])))[0]


def _leaves(weight: Weight, x: Tensor) -> tuple[Any, ...]:
    """The values or codes, the adapter's two factors, the scales and the format."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, ""
    if not isinstance(weight, Adapted):
        return weight[0], None, None, weight.scales.detach(), format_of(weight)
    base = cast(weight.base.detach(), x.dtype) if isinstance(weight.base, Tensor) else weight.base
    values, _, _, *packing = _leaves(base, x)
    return values, cast(weight.a, x.dtype), cast(weight.b, x.dtype), *packing


def _matrices(a: Adapters) -> Any:
    up = a.of.up if a.up_scales is None else Codes(a.of.up, a.up_scales, a.up_format)
    down = a.of.down if a.down_scales is None else Codes(a.of.down, a.down_scales, a.down_format)
    return matrices(PRIMITIVES, a, up, down)


def _unfused_backward(b: Backward) -> list[Tensor]:
    up, down = _matrices(b.of)
    return composed.backward(up, down, b.plain._replace(pre=composed.pre_activations(up)))


def _fake(a: Adapters) -> Results:
    x, rows = a.of.x, a.of.sources.shape
    widths = a.of.up.shape[-2], 0 if a.up_a is None else a.up_a.shape[-2]
    saved = [x.new_empty((*rows, width if a.of.save else 0)) for width in widths]
    return x.new_empty((*x.shape[:-1], a.of.down.shape[-2])), *saved


def _save(run: Callable[[Adapters], Results], a: Adapters) -> tuple[Results, Backward, LastUse]:
    _, pre, low = out = run(a._replace(of=a.of._replace(save=True)))
    saved = Backward(a, LATER, low.detach(), pre.detach(), a.of.up.ndim - 3, ())
    return out, saved, LastUse(pre, a.of.save)


_stand_ins_p, _ = fused(
    "stand_ins",
    Adapters,
    Backward,
    results=3,
    gradients=("x", "weights", *WEIGHTS, *_FACTORS),
    weights={**WEIGHTS, **dict.fromkeys((*_FACTORS, "up_scales", "down_scales"), 3)},
    fake=_fake,
    unfused=lambda a: in_steps(*_matrices(a)),
    save=_save,
    unfused_backward=_unfused_backward,
    kernels=kernels,
)
