"""The experts in fp8, as one primitive with one fused backward."""

from collections.abc import Callable

from torch import Tensor

from puremoe.kernels import fp8 as kernels
from puremoe.kernels.precision import wide
from puremoe.kernels.reference import composed
from puremoe.kernels.reference.experts import Experts
from puremoe.kernels.reference.fp8 import Backward, in_steps, matrices
from puremoe.pure.ops import experts
from puremoe.pure.ops.bilinear import PRIMITIVES
from puremoe.pure.ops.fused import LATER, LastUse, Results, fused


def _unfused_backward(b: Backward) -> list[Tensor]:
    up, down = matrices(PRIMITIVES, b.of)
    return composed.backward(up, down, b.plain._replace(pre=composed.pre_activations(up)))


def _fake(a: Experts) -> Results:
    groups = *a.x.shape[:-2], a.up.shape[-3]
    return *experts.fake(a), *(a.x.new_empty(groups, dtype=wide(a.x.dtype)) for _ in range(2))


def _save(run: Callable[[Experts], Results], a: Experts) -> tuple[Results, Backward, LastUse]:
    _, pre, up_scales, down_scales = out = run(a._replace(save=True))
    residuals = up_scales.detach(), down_scales.detach(), pre.detach()
    return out, Backward(a, LATER, *residuals, a.up.ndim - 3, ()), LastUse(pre, a.save)


fp8_experts_p, _ = fused(
    "fp8_experts",
    Experts,
    Backward,
    results=4,
    gradients=("x", "weights", *experts.WEIGHTS),
    weights=experts.WEIGHTS,
    fake=_fake,
    unfused=lambda a: in_steps(PRIMITIVES, a),
    save=_save,
    unfused_backward=_unfused_backward,
    kernels=kernels,
)
