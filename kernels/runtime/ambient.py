"""Torch's own hidden state, which a function that is run again later must not depend on."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from puremoe.kernels.runtime import graphs

# For each device type, the dtype that autocast casts to, or ``None`` if it is off.
Autocast = tuple[tuple[str, torch.dtype | None], ...]


def autocast_state(devices: Iterable[torch.device]) -> Autocast:
    return tuple([(kind, _autocast_dtype(kind)) for kind in _kinds(*devices)])


@contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in state:
            if dtype != _autocast_dtype(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


def generator_states(devices: Iterable[torch.device]) -> list[bytes | int]:
    """Values that change when the host or one of ``devices`` draws from its default generator."""
    # A capturing GPU does not tell, but whatever is captured has first been run as usual.
    gpus = [torch.cuda.default_generators[x.index] for x in devices if graphs.can_capture(x)]
    offsets = [n for gpu in gpus for n in (gpu.initial_seed(), gpu.get_offset())]
    return [graphs.host_bytes(torch.get_rng_state()), *offsets]


@cache
def _kinds(*devices: torch.device) -> list[str]:
    return sorted({"cpu", "cuda", *(device.type for device in devices)} - {"meta"})


def _autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
