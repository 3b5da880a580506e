"""One of the experts' two layers, on rows."""

import torch
from torch import Tensor

from puremoe.pure.ops.matmul import matmul_p
from puremoe.pure.ops.packed import product
from puremoe.pure.weights import Weight


def affine(rows: Tensor, weight: Weight, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Each row through its expert's matrix and bias. Spare rows give zero."""
    out = product(rows, weight, offsets)
    return out if bias is None else out + matmul_p(ones_for(rows), bias[..., None], offsets)


def ones_for(rows: Tensor) -> Tensor:
    return torch.ones((*rows.shape[:-1], 1), dtype=rows.dtype, device=rows.device)
