"""Build a program on first use, and from then on only allocate, fill in pointers and launch."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, wraps
from itertools import accumulate
from operator import itemgetter
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.runtime import binaries, driver, launch
from puremoe.kernels.runtime.program import Buffer, Card, Launch, Map, Program

Build = Callable[..., Buffer | Sequence[Buffer] | None]
Allocator = Callable[[], Tensor]

# Temporaries up to this size share one allocation, which is quicker than freeing each one early.
_SMALL_BYTES = 1 << 20


def program(build: Build) -> Callable[..., Any]:
    """Turn ``build(program, *buffers, **constants)`` into ``f(*tensors, **constants)``.

    A tensor may be ``None``. ``build`` returns the buffers that hold the results. If it declines
    the operands and returns ``None``, so does ``f``.
    """

    @lru_cache(1024)
    def prepare(device: torch.device, *layouts: Any, **constants: Any) -> "Runner | None":
        p = Program(card(device))
        inputs = [layout and p.given(*layout) for layout in layouts]
        given, results = len(p.buffers), build(p, *inputs, **constants)
        return None if results is None else Runner(p, given, results, device)

    @wraps(build)
    def run(*tensors: Any, **constants: Any) -> Any:
        layouts: list[Any] = []
        pointers = []
        for x in tensors:
            if x is None:
                layouts.append(x)
            else:
                pointer, given = x.data_ptr(), x
                pointers.append(pointer)
                layouts.append((x.shape, x.stride(), x.dtype, pointer % 16 == 0))
        runner = prepare(given.device, *layouts, **constants)
        return runner and runner(tensors, pointers)

    return run


def contiguous(*tensors: Any) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


@cache
def card(device: torch.device) -> Card:
    properties: Any = torch.cuda.get_device_properties(device)
    sizes = properties.multi_processor_count, properties.shared_memory_per_block_optin
    return Card((properties.major, properties.minor), *sizes)


class Runner:
    def __init__(
        self, program: Program, given: int, results: Buffer | Sequence[Buffer], device: torch.device
    ) -> None:
        self.current = driver.Current(device.index)
        self.lock = Lock()  # The launches and the context keep state of their own.
        numbers: list[Any] = []
        with self.current:
            self.launches = [_Loaded(x, program, numbers, device.index) for x in program.launches]
        self.is_single = isinstance(results, Buffer)
        returned = [results] if isinstance(results, Buffer) else results
        self.returned = [buffer.slot for buffer in returned]
        self.rest = [0] * (len(program.buffers) - given) + numbers

        scratch = [buffer for buffer in program.buffers[given:] if buffer.slot not in self.returned]
        small = [buffer for buffer in scratch if buffer.nbytes <= _SMALL_BYTES]
        large = [buffer for buffer in scratch if buffer not in small]
        sizes = [launch.cdiv(buffer.nbytes, 512) * 512 for buffer in small]
        *starts, total = accumulate(sizes, initial=0)
        self.in_arena = [(buffer.slot, start) for buffer, start in zip(small, starts, strict=True)]
        self.new_arena = _allocator((total,), (1,), torch.uint8, device)
        self.at_start: list[tuple[int, Allocator]] = []
        for buffer in *large, *returned:
            users = [step for step in self.launches if buffer.slot in step.slots]
            new = _allocator(buffer.shape, buffer.strides, buffer.dtype, device)
            (users[0].allocates if users else self.at_start).append((buffer.slot, new))
            if users and buffer in large:
                users[-1].frees.append(buffer.slot)

    def __call__(self, given: Sequence[Tensor | None], table: list[Any]) -> Any:
        live = {slot: new() for slot, new in self.at_start}
        table += self.rest
        if self.in_arena:
            arena = self.new_arena()
            base = arena.data_ptr()
            for slot, start in self.in_arena:
                table[slot] = base + start
        with self.lock, self.current as stream:
            for step in self.launches:
                for slot, new in step.allocates:
                    live[slot] = tensor = new()
                    table[slot] = tensor.data_ptr()
                for tensor_map, slot in step.maps:
                    if table[slot] != tensor_map.pointer:  # A weight stays where it is.
                        tensor_map.point_at(table[slot])
                step.fill(*step.pick(table))
                step.launch(stream)
                for slot in step.frees:
                    del live[slot]
        return live[self.returned[0]] if self.is_single else [live[slot] for slot in self.returned]


def _allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Allocator:
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class _Loaded:
    """A step whose parameters are picked from a table: the buffers' pointers, and then ``numbers``.

    It adds its own to those.
    """

    def __init__(self, step: Launch, program: Program, numbers: list[Any], index: int) -> None:
        params: Sequence[Any]
        if isinstance(step.kernel, launch.Kernel):
            threads, shared = step.options["threads"], step.options["shared"]
            function, params = launch.function(step.kernel, index, shared), step.args
            early = program.card.capability >= (9, 0)  # See ``await_previous_kernel``.
        else:
            binary, params = binaries.fit(step, program.card)
            threads, shared = 32 * binary.metadata.num_warps, binary.metadata.shared
            function, early = driver.load(binary.asm["cubin"], binary.name, shared, index), False

        # A 32-bit parameter reads the low half of its word.
        members = [param if type(param) is tuple else (param,) for param in params]
        words = (ctypes.c_int64 * sum(map(len, members)))()
        addresses = (ctypes.c_void_p * len(params))()
        self.maps: list[tuple[driver.TensorMap, int]] = []
        places: list[int] = []
        layout = ""
        for i, values in enumerate(members):
            addresses[i] = ctypes.addressof(words) + 8 * len(places)
            for value in values:
                if isinstance(value, Map):
                    is_small = value.buffer.nbytes < 128 << 10
                    tensor_map = driver.TensorMap(value.shape, value.strides, is_small)
                    self.maps.append((tensor_map, value.buffer.slot))
                    addresses[i] = tensor_map.address
                    value = value.buffer
                if isinstance(value, Buffer):
                    places.append(value.slot)
                else:
                    places.append(len(program.buffers) + len(numbers))
                    numbers.append(0 if value is None else value)
                layout += "d" if isinstance(value, float) else "q"
        self.slots, self.pick = {*places}, itemgetter(*places)
        self.fill = partial(struct.Struct(layout).pack_into, words, 0)
        self.launch = driver.launcher(function, step.blocks, threads, shared, addresses, early)
        self.allocates: list[tuple[int, Allocator]] = []
        self.frees: list[int] = []
