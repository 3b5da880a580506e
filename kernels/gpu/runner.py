"""Build a program on first use, and from then on only allocate, fill in pointers and launch."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from itertools import accumulate
from operator import itemgetter
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.gpu import binaries, driver, launch
from puremoe.kernels.gpu.program import Buffer, Card, Map, Program, Step

Build = Callable[..., Buffer | Sequence[Buffer]]

# Temporaries up to this size share one allocation, which is quicker than freeing each one early.
_ARENA_BYTES = 64 << 20


def program(build: Build) -> Callable[..., Any]:
    """Turn ``build(program, *buffers, **constants)`` into ``f(*tensors, **constants)``.

    A tensor may be ``None``. ``build`` returns the buffers that hold the results.
    """

    @wraps(build)
    def run(*tensors: Tensor | None, **constants: Any) -> Any:
        given = [x for x in tensors if x is not None]
        pointers = [x.data_ptr() for x in given]
        layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in tensors]
        aligned = [pointer % 16 == 0 for pointer in pointers]
        key = (*layouts,), (*aligned,), (*constants.items(),)
        return _prepare(build, given[0].device, *key)(given, pointers)

    return run


@lru_cache(1024)
def _prepare(
    build: Build, device: torch.device, layouts: Any, aligned: Sequence[bool], constants: Any
) -> "Runner":
    program, flags = Program(card(device)), iter(aligned)
    inputs = [x and program.given(x[0], x[1], x[2], next(flags)) for x in layouts]
    return Runner(program, len(aligned), build(program, *inputs, **dict(constants)), device)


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
        self.results, self.owned = results, program.buffers[given:]
        self.lock = Lock()  # The launches and the context keep state of their own.
        with self.current:
            self.launches = [_Launch(step, program.card, device.index) for step in program.steps]
        self.returned = [results] if isinstance(results, Buffer) else results
        scratch = [buffer for buffer in self.owned if buffer not in self.returned]
        sizes = [launch.cdiv(b.nbytes, 512) * 512 for b in scratch]
        self.arena_bytes, self.in_arena = 0, []
        if sum(sizes) <= _ARENA_BYTES:
            *starts, self.arena_bytes = accumulate(sizes, initial=0)
            self.in_arena = [(b.slot, start) for b, start in zip(scratch, starts, strict=True)]
            scratch = []
        self.at_start: list[Buffer] = []
        for buffer in *scratch, *self.returned:
            users = [step for step in self.launches if buffer.slot in step.slots]
            (users[0].allocates if users else self.at_start).append(buffer)
            if users and buffer in scratch:
                users[-1].frees.append(buffer.slot)

    def __call__(self, given: list[Tensor], pointers: list[int]) -> Any:
        new_empty = given[0].new_empty
        live = {slot: new_empty(shape, dtype=dtype) for slot, shape, _, dtype, _ in self.at_start}
        pointers += [0] * len(self.owned)
        if self.arena_bytes:
            arena = new_empty((self.arena_bytes,), dtype=torch.uint8)
            base = arena.data_ptr()
            for slot, start in self.in_arena:
                pointers[slot] = base + start
        with self.lock, self.current as stream:
            for step in self.launches:
                for slot, shape, _, dtype, _ in step.allocates:
                    live[slot] = new_empty(shape, dtype=dtype)
                    pointers[slot] = live[slot].data_ptr()
                step(pointers, stream)
                for slot in step.frees:
                    del live[slot]
        results = [live[buffer.slot] for buffer in self.returned]
        return results[0] if isinstance(self.results, Buffer) else results


class _Launch:
    """A step with everything filled in but its pointers."""

    def __init__(self, step: Step, card: Card, index: int) -> None:
        params: Sequence[Any]
        if isinstance(step.kernel, launch.Kernel):
            threads, shared = step.options["threads"], step.options["shared"]
            function, params = launch.function(step.kernel, index, shared), step.args
        else:
            binary, params = binaries.fit(step, card)
            threads, shared = 32 * binary.metadata.num_warps, binary.metadata.shared
            function = driver.load(binary.asm["cubin"], binary.name, shared, index)

        # A 32-bit parameter reads the low half of its word.
        members = [param if type(param) is tuple else (param,) for param in params]
        self.words = (ctypes.c_int64 * sum(map(len, members)))()
        self.params = (ctypes.c_void_p * len(params))()
        self.launch = driver.launcher(function, step.blocks, threads, shared, self.params)
        self.pointers: list[tuple[int, int]] = []
        self.maps: list[tuple[driver.TensorMap, int]] = []
        word = 0
        for i, values in enumerate(members):
            self.params[i] = ctypes.addressof(self.words) + 8 * word
            for value in values:
                if isinstance(value, Map):
                    is_small = value.buffer.nbytes < 128 << 10
                    tensor_map = driver.TensorMap(value.shape, value.strides, is_small)
                    self.maps.append((tensor_map, value.buffer.slot))
                    self.params[i] = tensor_map.address
                elif isinstance(value, Buffer):
                    self.pointers.append((word, value.slot))
                else:
                    self.words[word] = value or 0
                word += 1
        self.slots = {slot for _, slot in (*self.pointers, *self.maps)}
        self.pick, self.picked = itemgetter(*self.slots), None
        self.allocates: list[Buffer] = []
        self.frees: list[int] = []

    def __call__(self, pointers: list[int], stream: ctypes.c_void_p) -> None:
        # Torch's allocator tends to hand the same blocks back, and then nothing needs filling in.
        if (picked := self.pick(pointers)) != self.picked:
            self.picked = None
            for word, slot in self.pointers:
                self.words[word] = pointers[slot]
            for tensor_map, slot in self.maps:
                tensor_map.point_at(pointers[slot])
            self.picked = picked
        self.launch(stream)
