"""Random bits."""

import torch
from torch import Tensor

from puremoe.kernels.runtime.launch import Kernel, cdiv, launch


def philox(keys: Tensor, blocks: int, stream: int) -> Tensor:
    out = keys.new_empty((*keys.shape, blocks, 4), dtype=torch.int32)
    total = keys.numel() * blocks
    args = keys.contiguous(), out, total, blocks, stream
    launch(Kernel("random.cu", "philox"), keys.device, cdiv(total, 256), 256, *args)
    return out
