"""Tabulate an ordinary step's leaves in C++, for any device.

Asking a tensor for its shape, dtype, device, layout and address costs a microsecond in Python,
which is longer than a GPU takes to update a small leaf. torch's C interface answers at once.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from puremoe.kernels.cpu import library
from puremoe.kernels.multi_tensor import ROW

# A library that leads to torch's C functions; and where a tensor's object points to its
# ``TensorImpl``, or zero if that is not known.
Interface = tuple[str, int]

_KIND_BYTES = 20  # For each of a leaf's five tensors, a word for its dtype and device.

# ``Python`` and ``Torch`` in csrc/survey.cpp.
_PYTHON = "PyList_Size PyList_GetItem PyByteArray_AsString PyObject_CallOneArg Py_DecRef"
_OBJECTS = torch.Tensor, torch.nn.Parameter, (), torch.Tensor.is_neg, False
_TORCH = (
    "get_layout get_device_type get_device_index get_dtype get_dim get_numel get_sizes "
    "get_data_ptr is_contiguous dtype_element_size"
)
_CONSTANTS = "layout_strided device_type_cpu device_type_cuda"


def survey(columns: list[list[Any]], interface: Interface) -> tuple[bytearray, bytearray] | None:
    """The data of an in-place step's table, and a record of every tensor's dtype and device.

    A column is empty, or holds a tensor or ``()`` for each leaf. The result is ``None`` unless
    all tensors are plain and contiguous, a leaf's tensors have one shape, and none that would be
    written overlaps another. The caller then takes the slow way, which finds out what is amiss.
    """
    if (native := _native(*interface)) is None:
        return None
    count = len(columns[0])
    found = bytearray(count * ROW.itemsize), bytearray(count * _KIND_BYTES)
    return found if native(columns, *found) else None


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
def _native(path: str, impl_offset: int) -> Callable[..., bool] | None:
    try:
        functions, constants = (
            [ctypes.CDLL(path)[f"aoti_torch_{name}"] for name in names.split()]
            for names in (_TORCH, _CONSTANTS)
        )
    except (OSError, AttributeError):
        return None
    words = *(ctypes.cast(f, ctypes.c_void_p) for f in functions), *(f() for f in constants)
    native = library.on_objects("puremoe_survey_leaves", 3, _PYTHON, _OBJECTS, impl_offset, *words)
    return native if impl_offset else None
