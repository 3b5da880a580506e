"""The optimizer step and the gradients' norm, on as many threads as torch uses."""

from ctypes import addressof, c_char, c_int64
from math import prod

import torch
from torch import Tensor

from puremoe.kernels.cpu import library
from puremoe.kernels.multi_tensor import HOST, Table, dtypes, extent
from puremoe.kernels.reference.adam import Options, Scalars

_CHUNK = 2**16
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # As in csrc/lanes.h.


def update(table: Table, scalars: Scalars, options: Options) -> None:
    held = [x if x is None else x.cpu().contiguous() for x in scalars]
    recipe = (
        *(0 if x is None else x.data_ptr() for x in held),
        scalars.rates.shape[-1],
        *options[1:],
    )
    _call(
        "update", table.data, prod(table.batch), *recipe, *map(_DTYPES.index, dtypes(table.inputs))
    )


def sum_squares(table: Table) -> Tensor:
    (_, chunks), dtype = extent(table.data, _CHUNK), table.inputs[0][0].dtype
    partial = torch.empty((*table.batch, chunks), dtype=torch.float64, device=HOST)
    _call("sum_squares", table.data, prod(table.batch), partial.data_ptr(), _DTYPES.index(dtype))
    # NumPy's order of summation does not depend on the number of threads.
    return torch.as_tensor(partial.numpy().sum(-1), device=HOST)


def _call(name: str, data: bytearray, members: int, *words: int) -> None:
    """Every function takes the address of a struct of 8-byte words, which starts with a ``Job``."""
    work = addressof(c_char.from_buffer(data)), *extent(data, _CHUNK)
    words = (*work, members, _CHUNK, torch.get_num_threads(), library.openmp(), *words)
    getattr(library.load(library.best()), f"puremoe_{name}")((c_int64 * len(words))(*words))
