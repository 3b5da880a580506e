"""The twins of ``activations.ACTIVATIONS``."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def value_and_slope(x: tensor, ACTIVATION: constexpr) -> tl.tuple:
    if ACTIVATION == "silu":
        sigmoid = 1 / (1 + tl.exp(-x))
        value = x * sigmoid
        slope = sigmoid * (1 + x - value)
    elif ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * cdf
        slope = cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == "relu":
        value = tl.where(x < 0, 0, x)  # Unlike a maximum, this keeps NaN.
        slope = (x > 0).to(x.dtype)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        positive = tl.where(x < 0, 0, x)
        value = positive * positive
        slope = 2 * positive
    return value, slope
