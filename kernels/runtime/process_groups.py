"""Starting ``torch.distributed``, and the process groups behind a mesh."""

import atexit
import itertools
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from puremoe.kernels.runtime.communication import Channel, Options
from puremoe.kernels.runtime.hosts import Hosts

# An operation's arguments cannot hold a process group, so they hold its address in this table.
_open: dict[int, "Groups"] = {}
_serials = itertools.count()
# Each mesh asks the ranks for their GPUs anew, under its own keys in the store.
_turns = itertools.count()


def world_size() -> int:
    """The number of ranks, whether or not they have met yet."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def join(backend: str | None, timeout: float, device_type: str | None = None) -> torch.device:
    """Join the ranks that ``torchrun`` started, unless the program has done so itself.

    Returns:
        This rank's device: one of ``device_type``, or else of the type that ``backend`` serves.
    """
    if dist.is_initialized():
        world = _world()
        device_type = device_type or _accelerator(backend or dist.get_backend())
        return _take_device(device_type, world.get_group_store(), world.bound_device_id)
    limit = timedelta(seconds=timeout)
    store, rank, size = _meet(limit)
    device = _take_device(_accelerator(backend), store, None)
    backend = backend or _default_backend(device)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=limit, **_lazy(backend, device)
    )
    atexit.register(_stop)
    return device


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _meet(limit: timedelta) -> tuple["dist.Store", int, int]:
    """The store that the ranks share, this rank, and their number."""
    if "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        return dist.PrefixStore("puremoe", store), rank, size
    folder = tempfile.mkdtemp(prefix="puremoe-")  # Windows has no store that lives in memory.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return dist.FileStore(os.path.join(folder, "store"), 1), 0, 1


def _stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _take_device(kind: str | None, store: "dist.Store", bound: torch.device | None) -> torch.device:
    """Make a GPU current: the program's choice, the one that the job is bound to, or by rank."""
    if kind is None or kind == "cpu":
        return torch.device("cpu")
    gpus = torch.get_device_module(kind)
    current = gpus.current_device()
    # A rank that was given GPU 0 looks like one that was given none, so its neighbours must tell.
    if not any([current, *_gpus_of_this_host(store, current)]):
        by_rank = int(os.environ.get("LOCAL_RANK", 0)) % gpus.device_count()
        gpus.set_device(current := by_rank if bound is None else bound.index)
    return torch.device(kind, current)


def _gpus_of_this_host(store: "dist.Store", mine: int) -> list[int]:
    """The current GPU of each rank that the launcher started on this host."""
    if not {"RANK", "LOCAL_RANK"} <= os.environ.keys():
        return []
    rank, turn = int(os.environ["RANK"]), next(_turns)
    store.set(f"gpu/{turn}/{rank}", str(mine))
    first = rank - int(os.environ["LOCAL_RANK"])
    end = first + int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
    neighbours = range(max(first, 0), min(end, world_size()))
    return [int(store.get(f"gpu/{turn}/{other}")) for other in neighbours]


def _default_backend(device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    backend = dist.get_default_backend_for_device(device)
    if not dist.is_backend_available(backend):  # Windows has GPUs, but no NCCL.
        if world_size() > 1:
            warnings.warn(f"puremoe: torch has no {backend}, so GPUs talk by gloo", stacklevel=5)
        backend = "gloo"
    return f"cpu:gloo,{device.type}:{backend}"


def _accelerator(backend: str | None) -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # No backend communicates between Apple's GPUs.
    if accelerator is None or accelerator.type == "mps" or backend in ("gloo", "cpu:gloo"):
        return None
    return accelerator.type


class Groups:
    """A process group for each set of axes of a mesh.

    Every rank of the job must take part in making any group, so all are made at once, while the
    ranks are known to be in step. NCCL is kept from connecting a group until its first use.

    Args:
        ranks: The global rank at each place in the mesh.
        names: The mesh's axes.
    """

    def __init__(
        self,
        ranks: Tensor,
        names: Sequence[str],
        backend: str | None,
        device: torch.device,
        options: Options,
    ) -> None:
        self.ranks, self.names, self.options = ranks, list(names), options
        self.serial = next(_serials)
        self._groups: dict[frozenset[int], tuple[dist.ProcessGroup, Hosts]] = {}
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
            lazy = _lazy(backend or dist.get_backend(), device)
            with _world_unbound(), _nccl_blocks(options.blocking):
                group = dist.new_group(sorted(line), timeout=limit, backend=backend, **lazy)
                hosts = dist.new_group(sorted(line), timeout=limit, backend="gloo")
            if isinstance(group, dist.ProcessGroup):  # Only its members get one.
                self._groups[line] = group, Hosts(hosts, options.timeout)
        _open[self.serial] = self

    def connect(self, device: torch.device) -> None:
        """Use each group now. NCCL connects at first use, and waits for ever for an absent rank."""
        for line, groups in self._groups.items():
            if len(line) > 1:
                ranks = Channel(*groups, sorted(line), "that was being connected", self.options)
                x = torch.zeros(len(line), device=device)
                for collective in (ranks.sum, ranks.gather, ranks.exchange):
                    collective(x, "x")

    def channel(self, dims: str) -> Channel:
        """The channel along the comma-separated dimensions of the mesh, the first one slowest."""
        if dims not in self._channels:
            along, rank = [int(dim) for dim in dims.split(",")], dist.get_rank()
            line = next(line for line in _lines(self.ranks, along) if rank in line)
            name = " x ".join(f'"{self.names[dim]}"' for dim in along)
            self._channels[dims] = Channel(*self._groups[frozenset(line)], line, name, self.options)
        return self._channels[dims]

    def close(self) -> None:
        if _open.pop(self.serial, None) and dist.is_initialized():
            for group, hosts in self._groups.values():
                dist.destroy_process_group(group)
                dist.destroy_process_group(hosts.group)
                hosts.close()
        self._groups.clear()
        self._channels.clear()


def channel(address: str) -> Channel:
    """The channel at ``"<serial of the groups>:<dimensions>"``."""
    serial, dims = address.split(":")
    if int(serial) not in _open:
        raise RuntimeError("this collective belongs to a process mesh that has been closed")
    return _open[int(serial)].channel(dims)


@contextmanager
def _world_unbound() -> Iterator[None]:
    """A new group inherits the job's ``device_id``, and with one it connects at once."""
    world = _world()
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = bound


def _lazy(backend: str, device: torch.device) -> dict[str, Any]:
    """The arguments with which one new group connects at its first use, and on ``device``.

    Older torch does both unasked. Newer torch would connect at once, on the GPU of ``LOCAL_RANK``.
    """
    if not dist.is_nccl_available() or "nccl" not in str(dist.BackendConfig(dist.Backend(backend))):
        return {}
    options: Any = dist.ProcessGroupNCCL.Options()
    if not hasattr(options, "lazy_init"):
        return {}
    options.lazy_init = True
    return {"pg_options": options, "device_id": device if device.type == "cuda" else None}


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
