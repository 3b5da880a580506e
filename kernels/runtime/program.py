"""Programs: the allocations and launches of an operation, worked out once for each set of shapes.

A small layer takes longer to launch than to run, so the Python that picks tiles and lays out
arguments must not run on every call. It sees ``Buffer``s, which hold no data, and writes down
steps; ``runner`` then only allocates, fills in pointers and launches.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from puremoe.kernels.runtime.launch import Kernel


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that a block may have.


class Buffer(NamedTuple):
    """A tensor that the program is given or allocates; ``slot`` says which."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # Whether it starts on 16 bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def view(self, *shape: int) -> "Buffer":
        assert self.is_contiguous and math.prod(shape) == self.size
        return self._replace(shape=shape, strides=(*_dense_strides(shape),))

    def transposed(self) -> "Buffer":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


class Map(NamedTuple):
    """A buffer as Hopper's copy engine (TMA) is to see it."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Launch(NamedTuple):
    kernel: Any  # A ``Kernel``, or a Triton function.
    blocks: int
    args: tuple[Any, ...]
    options: dict[str, Any]


class Program:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.buffers: list[Buffer] = []
        self.launches: list[Launch] = []

    def given(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool
    ) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), (*shape,), (*strides,), dtype, aligned))
        return self.buffers[-1]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """A contiguous buffer. It lives from the first step that uses it to the last."""
        return self.given(shape, _dense_strides(shape), dtype, aligned=True)

    def cuda(
        self, kernel: Kernel, blocks: int, threads: int, *args: Any, shared_bytes: int = 0
    ) -> None:
        """Launch CUDA C++. Numbers are ``i64`` or ``double``, and a plain tuple is a struct."""
        if blocks:
            self.launches.append(
                Launch(kernel, blocks, args, {"threads": threads, "shared": shared_bytes})
            )

    def triton(self, kernel: Any, blocks: int, *args: Any, **options: Any) -> None:
        """Launch Triton. ``options`` are its ``constexpr`` parameters and compiler options."""
        if blocks:
            self.launches.append(Launch(kernel, blocks, args, options))


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [max(1, math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
