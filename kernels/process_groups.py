"""Starting ``torch.distributed``, and the process groups behind a mesh."""

import atexit
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from puremoe.kernels.communication import Channel, Options

# An operation's arguments cannot hold a process group, so they hold its address in this table.
_open: dict[int, "Groups"] = {}
_serials = itertools.count()


def world_size() -> int:
    """The number of ranks, whether or not they have met yet."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def start(backend: str | None, timeout: float) -> None:
    """Join the ranks that ``torchrun`` started, unless the program has done so itself."""
    if dist.is_initialized():
        return
    accelerator = _accelerator(backend)
    if accelerator is not None:
        devices = torch.get_device_module(accelerator)
        if not devices.is_initialized():  # Otherwise the program has made its own choice.
            devices.set_device(int(os.environ.get("LOCAL_RANK", 0)) % devices.device_count())
        backend = backend or (
            f"cpu:gloo,{accelerator}:{dist.get_default_backend_for_device(accelerator)}"
        )
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(
        backend or "gloo",
        timeout=timedelta(seconds=timeout),
        **({} if "WORLD_SIZE" in os.environ else alone),
    )
    atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def local_device(backend: str | None, device_type: str | None = None) -> torch.device:
    """This rank's device: the current one of ``device_type``, or of the type ``backend`` serves."""
    device_type = device_type or _accelerator(backend or dist.get_backend()) or "cpu"
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def _accelerator(backend: str | None) -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # No backend communicates between Apple's GPUs.
    if accelerator is None or accelerator.type == "mps" or backend in ("gloo", "cpu:gloo"):
        return None
    return accelerator.type


class Groups:
    """A process group for each set of axes of a mesh.

    Every rank of the job must take part in making any group, so all are made at once, while the
    ranks are known to be in step. NCCL spends nothing on a group until it is first used.

    Args:
        ranks: The global rank at each place in the mesh.
        names: The mesh's axes.
    """

    def __init__(
        self, ranks: Tensor, names: Sequence[str], backend: str | None, options: Options
    ) -> None:
        self.ranks, self.names, self.options = ranks, list(names), options
        self.serial = next(_serials)
        self._groups: dict[frozenset[int], dist.ProcessGroup] = {}
        self._channels: dict[str, Channel] = {}
        limit = timedelta(seconds=options.timeout)
        lines = {
            frozenset(line): None
            for mesh in _meshes_of_all_ranks(ranks)
            for count in range(1, mesh.ndim + 1)
            for dims in itertools.combinations(range(mesh.ndim), count)
            for line in _lines(mesh, dims)
        }
        for line in lines:
            with _nccl_blocks(options.blocking):
                group = dist.new_group(sorted(line), timeout=limit, backend=backend)
            if isinstance(group, dist.ProcessGroup):  # Only its members get one.
                self._groups[line] = group
        _open[self.serial] = self

    def connect(self, device: torch.device) -> None:
        """Use each group now. NCCL connects at first use, and waits for ever for an absent rank."""
        for line, group in self._groups.items():
            if len(line) > 1:
                ranks = Channel(group, sorted(line), "that was being connected", self.options)
                x = torch.zeros(len(line), device=device)
                for collective in (ranks.sum, ranks.gather, ranks.exchange):
                    collective(x, "x")

    def channel(self, dims: str) -> Channel:
        """The channel along the comma-separated dimensions of the mesh, the first one slowest."""
        if dims not in self._channels:
            along, rank = [int(dim) for dim in dims.split(",")], dist.get_rank()
            line = next(line for line in _lines(self.ranks, along) if rank in line)
            name = " x ".join(f'"{self.names[dim]}"' for dim in along)
            group = self._groups[frozenset(line)]
            self._channels[dims] = Channel(group, line, name, self.options)
        return self._channels[dims]

    def close(self) -> None:
        if _open.pop(self.serial, None) and dist.is_initialized():
            for group in self._groups.values():
                dist.destroy_process_group(group)
        self._groups.clear()
        self._channels.clear()


def channel(address: str) -> Channel:
    """The channel at ``"<serial of the groups>:<dimensions>"``."""
    serial, dims = address.split(":")
    if int(serial) not in _open:
        raise RuntimeError("this collective belongs to a process mesh that has been closed")
    return _open[int(serial)].channel(dims)


@contextmanager
def _nccl_blocks(blocking: bool) -> Iterator[None]:
    """A group that is made under this variable has no watchdog: its ``wait`` raises instead."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    before = os.environ.get(name)
    if blocking:
        os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


def _lines(ranks: Tensor, dims: Sequence[int]) -> list[list[int]]:
    size = math.prod(ranks.shape[dim] for dim in dims)
    return ranks.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, size).tolist()


def _meshes_of_all_ranks(ranks: Tensor) -> list[Tensor]:
    """A slice of a larger ``DeviceMesh`` has other members on other ranks."""
    if ranks.numel() == dist.get_world_size():
        return [ranks]
    meshes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(meshes, ranks.tolist())
    return [torch.tensor(mesh, device="cpu") for mesh in meshes]
