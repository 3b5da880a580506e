"""The twin of ``reference.packing.unpack``."""

import torch
from torch import Tensor

from puremoe.kernels.reference import packing as reference
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program

_STRUCTS = {"fp8": "fp8", "mxfp4": "mxfp4", "int4": "int4s"}
_PACKS_IN_A_BLOCK = 1024


def unpack(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    weight = _unpack(*contiguous(codes, scales), format=format, dtype=dtype)
    return reference.unpack(codes, scales, format, dtype) if weight is None else weight


@program
def _unpack(
    p: Program, codes: Buffer, scales: Buffer, format: str, dtype: torch.dtype
) -> Buffer | None:
    out = p.empty(reference.unpacked_shape(codes, format), dtype)
    packs, run = out.size // 8, out.shape[-1] // scales.shape[-1]
    if run % 8 or not codes.aligned or packs >= 1 << 31:
        return None
    scale = C_TYPES.get(scales.dtype, "exponent")
    defines = f"FORMAT={_STRUCTS[format]}", f"SCALE={scale}", f"VALUE={C_TYPES[dtype]}"
    blocks = cdiv(packs, _PACKS_IN_A_BLOCK)
    p.cuda(Kernel("unpack.cu", "unpack", defines), blocks, 256, codes, scales, out, packs, run // 8)
    return out
