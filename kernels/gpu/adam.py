"""The optimizer's step, its backward pass and the gradients' norm: one launch for all leaves."""

import ctypes
import struct
from array import array
from functools import cache
from math import prod

import torch
from torch import Tensor

from puremoe.kernels.multi_tensor import HOST, Table, dense, dtypes, extent
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.adam import HYPERS, Given, Options, Scalars, width
from puremoe.kernels.runtime import driver, graphs
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv, launch

THREADS = 64
# Short chunks keep the blocks close together in memory, which is quicker by 1.5%. But with under
# 12 bytes to read for an element, they do not repay a block's start.
SHORT_CHUNK, LONG_CHUNK = 512, 2048
NORM_CHUNK = 8192

_WORK, _RECIPE = struct.Struct("3q"), struct.Struct("8q")  # As in csrc/adam.cuh.


def update(table: Table, scalars: Given, options: Options) -> None:
    read = sum([column[0].itemsize for column in table.inputs if column])
    _step("update", SHORT_CHUNK if read >= 12 else LONG_CHUNK, table, b"", scalars, options)


def pull_back(table: Table, cotangents: Table, scalars: Scalars, options: Options) -> Tensor:
    shape = *table.batch, extent(table.data, LONG_CHUNK)[1], HYPERS + scalars.rates.shape[-1]
    partial = table.inputs[0][0].new_empty(shape, dtype=torch.float64)
    _step("pull_back", LONG_CHUNK, table, cotangents.data, scalars, options, partial)
    return partial.sum(-2)


def _step(
    name: str,
    chunk: int,
    table: Table,
    more: bytes | bytearray,
    scalars: Given,
    options: Options,
    *results: Tensor,
) -> None:
    grads, _, mu, nu, residual = table.inputs
    device, slots = grads[0].device, bool(mu) + 2 * bool(nu) + 4 * bool(residual)
    # Scalars on the host travel behind the table, as bytes. The kernel finds others in memory.
    parts, size = [table.data, more], len(table.data) + len(more)
    places: list[int | Tensor | None] = []
    for x in scalars:
        if isinstance(x, list) or (x is not None and x.is_cpu):
            places.append(size)
            parts.append(part := _bytes(x))
            size += len(part)
        else:
            places.append(x if x is None else x.to(device).contiguous())
    code = kernel(name, chunk, _room(size), *dtypes(table.inputs), slots)
    memory, parcel = _send(b"".join(parts), code, device)
    start, (leaves, chunks) = _address(memory), extent(table.data, chunk)
    pointers = [start + x if isinstance(x, int) else _address(x) for x in places]
    work = _WORK.pack(start, leaves, chunks)
    recipe = _RECIPE.pack(*pointers, width(scalars[1]), *options[1:])
    launch(code, device, prod(table.batch) * chunks, THREADS, work, recipe, *results, parcel)


def sum_squares(table: Table) -> Tensor:
    first, (leaves, chunks) = table.inputs[0][0], extent(table.data, NORM_CHUNK)
    device, dtype = first.device, first.dtype
    code = kernel("sum_squares", NORM_CHUNK, _room(len(table.data)), dtype, dtype, dtype)
    memory, parcel = _send(bytes(table.data), code, device)
    partial = torch.empty((*table.batch, chunks), dtype=torch.float64, device=device)
    work = _WORK.pack(_address(memory), leaves, chunks)
    launch(code, device, partial.numel(), THREADS, work, partial, parcel)
    return partial.sum(-1)


@cache
def kernel(
    name: str,
    chunk: int,
    room: int,
    grad: torch.dtype,
    param: torch.dtype,
    state: torch.dtype,
    slots: int = 0,
) -> Kernel:
    """``slots`` has a bit for each of the two moments and the residual that is kept."""
    types = {"GRAD": grad, "PARAM": param, "STATE": state, "REAL": wide(param, state)}
    defines = [f"{key}_TYPE={C_TYPES[dtype]}" for key, dtype in types.items()]
    defines += [
        f"THREADS={THREADS}",
        f"CHUNK={chunk}",
        f"SLOTS={slots}",
        f"PARCEL_BYTES={room}",
    ]
    return Kernel("adam.cu", name, (*defines,))


def _room(size: int) -> int:
    """The smallest parcel that holds so many bytes, or else the largest that the driver takes.

    The driver copies all of a parcel, at about a microsecond for 1,500 bytes.
    """
    room = 4000  # With the other parameters, it stays under a power of two.
    while room < size and 2 * room < driver.parameter_bytes():
        room *= 2
    return room


def _bytes(x: Tensor | list[float]) -> bytes:
    if isinstance(x, list):
        return array("d", x).tobytes()
    x = dense(x)
    return ctypes.string_at(x.data_ptr(), x.nbytes)


def _send(data: bytes, code: Kernel, device: torch.device) -> tuple[Tensor | None, bytes]:
    """Where ``code`` finds ``data``: in a parcel passed to it or, if too long, in memory."""
    room = _room(len(data))
    if len(data) <= room:
        return None, data.ljust(room)
    if graphs.can_capture(device) and not graphs.is_recording():
        staged = torch.empty(len(data), dtype=torch.uint8, device=HOST, pin_memory=True)
        ctypes.memmove(staged.data_ptr(), data, len(data))
        return staged.to(device, non_blocking=True), bytes(room)
    # Of a copy, a CUDA graph would keep only the host's address, and read whatever lay there at
    # replay. So there launches carry the data, which is several times as slow.
    memory = torch.empty(len(data), dtype=torch.uint8, device=device)
    upload = code._replace(name="upload")
    for start in range(0, len(data), room):
        parcel = data[start : start + room]
        target, words = memory.data_ptr() + start, len(parcel) // 8
        launch(upload, device, cdiv(words, 64), 64, target, words, parcel.ljust(room))
    return memory, bytes(room)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
