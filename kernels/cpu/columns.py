"""List the leaves of several trees side by side in C++.

To describe a tree and then hold others against that, as optree does, takes four times as long.
"""

from collections.abc import Callable
from functools import cache
from types import NoneType
from typing import Any

import torch

from puremoe.kernels.cpu import library

# ``Python`` in csrc/columns.cpp.
_FUNCTIONS = (
    "PyObject_Size PyList_GetItem PyTuple_GetItem PyDict_GetItemWithError PyDict_Keys "
    "PyList_Sort PyList_Append Py_DecRef"
)
_OBJECTS = torch.Tensor, torch.nn.Parameter, dict, list, tuple, NoneType, ()


def columns(trees: list[Any]) -> list[list[Any]] | None:
    """The first tree's tensors, in the order of sorted keys, and what the others hold there.

    One that is ``()`` holds nothing. The result is ``None`` if the rest differ, or if the first has
    anything but plain tensors, dicts, lists, tuples and ``None``.
    """
    found: list[list[Any]] = [[] for _ in trees]
    try:
        return found if (native := _native()) and native(trees, found) else None
    except TypeError:  # Keys that have no order.
        return None


@cache
def _native() -> Callable[..., bool] | None:
    return library.on_objects("puremoe_columns", 2, _FUNCTIONS, _OBJECTS)
