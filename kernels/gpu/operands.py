"""Getting a product's weights ready for its program."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels.runtime import runner


def stack(weight: Tensor, batch: Sequence[int], *, transposed: bool = False) -> tuple[Tensor, int]:
    """Fold a weight's batch axes into at most one, without copying those that only broadcast.

    Returns it with ``sharers``: batch ``b`` uses the weights ``b // sharers % stacks``.
    ``transposed`` says that the product will sum along its rows' axis.
    """
    while weight.ndim > 3 and weight.stride(-4) == 0:
        weight = weight.select(-4, 0)
    sharers = math.prod(batch[weight.ndim - 3 :])
    while weight.ndim > 3 and weight.stride(0) == 0:
        weight = weight[0]
    if weight.dtype == torch.float32 and precision(weight) == "ieee":
        # Without tensor cores, Triton is half as fast unless the result's axis is the innermost.
        weight = weight.contiguous() if transposed else weight.mT.contiguous().mT
    return weight.flatten(0, -4) if weight.ndim > 4 else weight, sharers


def precision(x: Tensor) -> str:
    """How Triton is to multiply.

    With TF32 off, a Hopper splits each float32 into three bfloat16 that add up to it, and sums the
    six products that float32 can hold. That is as accurate as its float32 units, and quicker.
    """
    if x.dtype != torch.float32:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "bf16x6" if runner.card(x.device).capability == (9, 0) else "ieee"


def stored_like(weight: Tensor, other: Tensor) -> Tensor:
    """``weight``, with its rows contiguous if and only if those of ``other`` are."""
    if (weight.stride(-1) == 1) == (other.stride(-1) == 1):
        return weight
    return weight.contiguous() if other.stride(-1) == 1 else weight.mT.contiguous().mT
