"""Tabulate an ordinary step's leaves in C++, for any device.

Asking a tensor for its shape, dtype, device, layout and address costs a microsecond in Python,
which is longer than a GPU takes to update a small leaf. DLPack's C interface answers at once.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from puremoe.kernels.cpu import library
from puremoe.kernels.multi_tensor import ROW


def survey(columns: Sequence[list[Any]]) -> tuple[np.ndarray, list[Sequence[int]]] | None:
    """The rows of an in-place step, and the sets of leaves that agree in dtypes and devices.

    A column is empty, or holds a tensor or ``()`` for each leaf. The result is ``None`` unless
    all tensors are plain and contiguous, a leaf's tensors have one shape, and none that would be
    written overlaps another. The caller then takes the slow way, which finds out what is amiss.
    """
    if (native := _native()) is None:
        return None
    count = len(columns[0])
    rows, kinds = np.zeros(count, ROW), (ctypes.c_int64 * count)()
    try:
        distinct = native(list(columns), count, rows.ctypes.data, kinds)
    except (BufferError, RuntimeError):  # A tensor that DLPack cannot describe.
        return None
    # DLPack cannot see a lazy negation. That is a conjugate's imaginary part, so it is strided
    # unless it has one element.
    singles = [column[i] for i in (rows["size"] == 1).nonzero()[0] for column in columns if column]
    if not distinct or any(isinstance(x, torch.Tensor) and x.is_neg() for x in singles):
        return None
    if distinct == 1:
        return rows, [range(count)]
    return rows, [np.flatnonzero(np.asarray(kinds) == kind).tolist() for kind in range(distinct)]


@cache
def _native() -> Callable[..., int] | None:
    try:
        function = library.load(library.best(), keep_gil=True).puremoe_survey
        capsule = torch.Tensor.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
    except (OSError, AttributeError):
        return None
    pointer, integer, python = ctypes.c_void_p, ctypes.c_int64, ctypes.pythonapi
    function.argtypes = (pointer, ctypes.py_object, integer, pointer, pointer)
    function.restype = integer
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    exchange = unwrap(("PyCapsule_GetPointer", python))(capsule, b"dlpack_exchange_api")
    # ``Python`` in csrc/survey.cpp. Passing these in spares the build Python's headers.
    functions = (python.PyList_Size, python.PyList_GetItem, python.PyObject_Type, python.Py_DecRef)
    objects = (torch.Tensor, torch.nn.Parameter, ())
    host = (pointer * 8)(exchange, *(ctypes.cast(f, pointer) for f in functions), *map(id, objects))
    return lambda *args: function(host, *args)
