"""Tabulate an ordinary step's leaves in C++, for any device.

Asking a tensor for its shape, dtype, device, layout and address costs a microsecond in Python,
which is longer than a GPU takes to update a small leaf. DLPack's C interface answers at once.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from puremoe.kernels.cpu import library
from puremoe.kernels.multi_tensor import ROW

_KIND_BYTES = 20  # For each of a leaf's five tensors, a word for its dtype and device.
_IS_NEG = torch.Tensor.is_neg  # Kept alive for C++, which has only its address.


def survey(columns: list[list[Any]], impl_offset: int) -> tuple[bytearray, bytearray] | None:
    """The data of an in-place step's table, and a record of every tensor's dtype and device.

    A column is empty, or holds a tensor or ``()`` for each leaf. The result is ``None`` unless
    all tensors are plain and contiguous, a leaf's tensors have one shape, and none that would be
    written overlaps another. The caller then takes the slow way, which finds out what is amiss.

    ``impl_offset`` is where a tensor's object points to its ``TensorImpl``, or zero if unknown.
    """
    if (native := _native(impl_offset)) is None:
        return None
    count = len(columns[0])
    found = bytearray(count * ROW.itemsize), bytearray(count * _KIND_BYTES)
    try:
        return found if native(columns, *found) else None
    except (BufferError, RuntimeError):  # A tensor that DLPack cannot describe.
        return None


def alike(kinds: bytearray) -> list[Sequence[int]]:
    """The sets of leaves that agree in dtypes and devices, by a survey's record."""
    count = len(kinds) // _KIND_BYTES
    if kinds == kinds[:_KIND_BYTES] * count:
        return [range(count)]
    sets: dict[bytes, list[int]] = {}
    for i, (kind,) in enumerate(struct.iter_unpack(f"{_KIND_BYTES}s", kinds)):
        sets.setdefault(kind, []).append(i)
    return [*sets.values()]


@cache
def _native(impl_offset: int) -> Callable[..., bool] | None:
    try:
        function = library.load(library.best(), keep_gil=True).puremoe_survey
        capsule = torch.Tensor.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
    except (OSError, AttributeError):
        return None
    pointer, python = ctypes.c_void_p, ctypes.pythonapi
    function.argtypes, function.restype = (pointer, *[ctypes.py_object] * 3), ctypes.c_bool
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    # ``Python`` in csrc/survey.cpp. Passing these in spares the build Python's headers.
    names = "PyList_Size", "PyList_GetItem", "PyByteArray_AsString", "PyObject_CallOneArg"
    members = (
        unwrap(("PyCapsule_GetPointer", python))(capsule, b"dlpack_exchange_api"),
        *(ctypes.cast(python[name], pointer) for name in (*names, "Py_DecRef")),
        *map(id, (torch.Tensor, torch.nn.Parameter, (), _IS_NEG, False)),
        object.__basicsize__ - ctypes.sizeof(pointer),  # Every object's head ends with its type.
        impl_offset,
    )
    return partial(function, (pointer * len(members))(*members))
