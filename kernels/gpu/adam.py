"""The optimizer step and the gradients' norm: one launch for any number of leaves."""

from functools import cache
from math import prod

import torch
from torch import Tensor

from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv, launch
from puremoe.kernels.multi_tensor import Table, dtypes
from puremoe.kernels.reference.adam import Rule

THREADS = 256
UPDATE_CHUNK = 4096
NORM_CHUNK = 16384

_PARCEL_BYTES = 32_000  # A launch's parameters may take 32,764.
UPLOAD = Kernel("adam_upload.cu", "upload", (f"WORDS={_PARCEL_BYTES // 8}",))


def update(table: Table, hyper: Tensor, count: Tensor, rule: Rule) -> None:
    grads, params = table.inputs[:2]
    device, chunks = params[0].device, table.cut(UPDATE_CHUNK)
    # What is on the host already rides along with the table.
    scalars = [(x if x.is_cpu else x.to(device)).contiguous() for x in (hyper, count)]
    parts = [x.numpy(force=True).tobytes() if x.is_cpu else b"" for x in scalars]
    memory = _upload(b"".join([*parts, table.rows.tobytes()]), device)
    address, pointers = memory.data_ptr(), []
    for x, part in zip(scalars, parts, strict=True):
        pointers.append(address if part else x.data_ptr())
        address += len(part)

    code = kernel("update", *dtypes(table.inputs), UPDATE_CHUNK)
    work = (address, len(grads), chunks)
    recipe = (*pointers, hyper.shape[-1], rule.decoupled, rule.bias_correction)
    launch(code, device, prod(table.batch) * chunks, THREADS, *work, *recipe)


def sum_squares(table: Table) -> Tensor:
    grads, chunks = table.inputs[0], table.cut(NORM_CHUNK)
    device, dtype = grads[0].device, grads[0].dtype
    memory = _upload(table.rows.tobytes(), device)
    partial = torch.empty((*table.batch, chunks), dtype=torch.float64, device=device)
    code = kernel("sum_squares", dtype, dtype, dtype, NORM_CHUNK)
    launch(code, device, partial.numel(), THREADS, memory, len(grads), chunks, partial)
    return partial.sum(-1)


@cache
def kernel(
    name: str, grad: torch.dtype, param: torch.dtype, state: torch.dtype, chunk: int
) -> Kernel:
    real = torch.float64 if torch.float64 in (param, state) else torch.float32
    types = {"GRAD": grad, "PARAM": param, "STATE": state, "REAL": real}
    defines = [f"{key}_TYPE={C_TYPES[dtype]}" for key, dtype in types.items()]
    return Kernel("adam.cu", name, (*defines, f"THREADS={THREADS}", f"CHUNK={chunk}"))


def _upload(data: bytes, device: torch.device) -> Tensor:
    """Send ``data`` as launch parameters, which need no wait and which a CUDA graph keeps.

    A captured copy would keep only the host address, and read whatever lay there at replay.
    """
    memory = torch.empty(len(data), dtype=torch.uint8, device=device)
    for start in range(0, len(data), _PARCEL_BYTES):
        parcel = data[start : start + _PARCEL_BYTES]
        target, words = memory.data_ptr() + start, len(parcel) // 8
        launch(UPLOAD, device, cdiv(words, 64), 64, target, words, parcel.ljust(_PARCEL_BYTES))
    return memory
