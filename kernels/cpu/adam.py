"""The optimizer's step, its backward pass and the gradients' norm, on torch's number of threads."""

from array import array
from ctypes import addressof, c_char
from math import prod

import torch
from torch import Tensor

from puremoe.kernels.cpu import library
from puremoe.kernels.cpu.operands import DTYPES
from puremoe.kernels.multi_tensor import HOST, Table, dtypes, extent
from puremoe.kernels.reference.adam import HYPERS, Given, Options, Scalars, width

_CHUNK = 2**16


def update(table: Table, scalars: Given, options: Options) -> None:
    _step("update", table, b"", scalars, options)


def pull_back(table: Table, cotangents: Table, scalars: Scalars, options: Options) -> Tensor:
    shape = *table.batch, extent(table.data, _CHUNK)[1], HYPERS + scalars.rates.shape[-1]
    partial = torch.empty(shape, dtype=torch.float64, device=HOST)
    _step("pull_back", table, cotangents.data, scalars, options, partial.data_ptr())
    return torch.as_tensor(partial.numpy().sum(-2), device=HOST)


def sum_squares(table: Table) -> Tensor:
    (_, chunks), dtype = extent(table.data, _CHUNK), table.inputs[0][0].dtype
    partial = torch.empty((*table.batch, chunks), dtype=torch.float64, device=HOST)
    _call("sum_squares", table, b"", partial.data_ptr(), DTYPES.index(dtype))
    # NumPy's order of summation does not depend on the number of threads.
    return torch.as_tensor(partial.numpy().sum(-1), device=HOST)


def _step(
    name: str,
    table: Table,
    more: bytes | bytearray,
    scalars: Given,
    options: Options,
    *words: int,
) -> None:
    pointers, _held = zip(*map(_in_memory, scalars), strict=True)
    recipe = *pointers, width(scalars[1]), *options[1:]
    _call(name, table, more, *recipe, *map(DTYPES.index, dtypes(table.inputs)), *words)


def _in_memory(x: Tensor | list[float] | None) -> tuple[int, object]:
    """The address of its values, and what must live while they are read."""
    if x is None:
        return 0, x
    if isinstance(x, list):
        numbers = array("d", x)
        return numbers.buffer_info()[0], numbers
    x = x.cpu().contiguous()
    return x.data_ptr(), x


def _call(name: str, table: Table, more: bytes | bytearray, *words: int) -> None:
    """Every function takes the address of a struct of 8-byte words, which starts with a ``Job``."""
    data = table.data + more if more else table.data
    work = addressof(c_char.from_buffer(data)), *extent(table.data, _CHUNK)
    words = (*work, prod(table.batch), _CHUNK, torch.get_num_threads(), library.openmp(), *words)
    getattr(library.load(library.best()), f"puremoe_{name}")(array("q", words).tobytes())
