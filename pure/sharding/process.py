"""A mesh with one process for each rank, on ``torch.distributed``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from puremoe.kernels.runtime import process_groups
from puremoe.kernels.runtime.communication import Options
from puremoe.pure import tracking
from puremoe.pure.sharding.mesh import Frame, Mesh, call_within, frames
from puremoe.pure.sharding.transport import ProcessGroup
from puremoe.pure.tracking import Axes

T = TypeVar("T")

_open: dict[str, "ProcessMesh"] = {}  # By the key of each of its axes.


def process_mesh(
    device_mesh: DeviceMesh | None = None,
    /,
    *,
    backend: str | None = None,
    timeout: float = 600.0,
    check: bool = False,
    blocking: bool = False,
    **sizes: int,
) -> "ProcessMesh":
    """A mesh of the processes that ``torchrun`` started. All of them must make the call.

    Args:
        device_mesh: A ``DeviceMesh`` with named dimensions, to use in place of ``sizes``.
        backend: Any that ``torch.distributed`` has. By default the one already in use; failing
            that, gloo for CPU tensors and the accelerator's own (NCCL on CUDA) for the rest.
        timeout: Seconds after which a collective along any axis gives up on a missing rank.
        check: Send each leaf alone, so that an error can name it, and at every collective compare
            the values that should be replicated. For debugging: each comparison costs a message
            and a wait for the device.
        blocking: Make the host wait for each NCCL collective, so that a missing rank raises an
            error that you can catch. Otherwise torch ends the process at the timeout.
        sizes: The size of each axis, by name. Their product is the number of processes.
    """
    if not dist.is_available():
        raise RuntimeError(
            "process_mesh: this torch was built without torch.distributed. Use simulated_mesh, "
            "or another build of torch."
        )
    if not isinstance(timeout, (int, float)) or not timeout > 0:
        raise ValueError(f"process_mesh: timeout is {timeout!r}, not a positive number of seconds")
    if device_mesh is not None:
        if not isinstance(device_mesh, DeviceMesh) or sizes:
            raise TypeError("process_mesh: give either a DeviceMesh or sizes by name, as in ep=4")
        if not device_mesh.mesh_dim_names:
            raise ValueError("process_mesh: the DeviceMesh needs mesh_dim_names")
        if device_mesh.get_coordinate() is None:
            raise ValueError(f"process_mesh: rank {dist.get_rank()} is not in {device_mesh}")
        sizes = dict(zip(device_mesh.mesh_dim_names, device_mesh.shape, strict=True))
        backend = backend or dist.get_backend(device_mesh.get_group(0))
    return ProcessMesh(sizes, device_mesh, backend, Options(timeout, check, blocking))


class ProcessMesh(Mesh):
    """What ``process_mesh`` returns. As a context manager, it closes itself at the end.

    Attributes:
        device: This rank's device.
        coordinates: This rank's position along each axis, by name.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        device_mesh: DeviceMesh | None,
        backend: str | None,
        options: Options,
    ) -> None:
        super().__init__("process_mesh", sizes)
        if device_mesh is None:
            if self.size != (world := process_groups.world_size()):
                raise ValueError(
                    f"{self} has {self.size} ranks, but the job has {world}. Start {self.size} "
                    "processes with torchrun, or use simulated_mesh."
                )
            ranks = torch.arange(self.size, device="cpu").view(*sizes.values())
            self.device = process_groups.join(backend, options.timeout)
        else:
            ranks = device_mesh.mesh
            self.device = process_groups.join(backend, options.timeout, device_mesh.device_type)
        place = (ranks == dist.get_rank()).nonzero()[0].tolist()
        self.coordinates: dict[str, int] = dict(zip(sizes, place, strict=True))
        self._groups = process_groups.Groups(ranks, list(sizes), backend, self.device, options)
        if options.blocking:
            self._groups.connect(self.device)
        self._device_mesh = device_mesh
        _open.update({self.key(axis, 0): self for axis in sizes})

    @property
    def device_mesh(self) -> DeviceMesh:
        """The same ranks as a ``DeviceMesh``, for DTensor and whatever else in torch needs one."""
        if self._device_mesh is None:
            along = [process_groups.channel(self._address((axis,))).group for axis in self.shape]
            self._device_mesh = DeviceMesh.from_group(
                along, self.device.type, self._groups.ranks, mesh_dim_names=tuple(self.shape)
            )
        return self._device_mesh

    def close(self) -> None:
        """Free the mesh's connections. Other meshes, and a wrapped ``DeviceMesh``, live on."""
        self._groups.close()
        for axis in self.shape:
            _open.pop(self.key(axis, 0), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # A copy of a module talks to the same ranks, over the same connections.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self} cannot be pickled, as its connections belong to this process. Save the "
            "parameters or a state_dict, and call process_mesh again where you load them."
        )

    def run(self, f: Callable[[], T], device: torch.device | None) -> T:
        return call_within((*frames(), Frame(self, {})), f)

    def group(self, axes: tuple[str, ...], indices: Mapping[str, Tensor]) -> ProcessGroup:
        sizes = [self.shape[axis] for axis in axes]
        check = self._groups.options.check
        return ProcessGroup(axes, sizes, self._address(axes), self.device, check)

    def key(self, axis: str, depth: int) -> str:
        return self._address((axis,))

    def first_call(
        self, calls: list[None], f: Callable[[], T], same: list[tuple[Tensor, Axes, str]]
    ) -> T:
        """``f()``, with checks of what is taken for replicated unless ``calls`` has had one.

        ``same`` has arguments that must be equal along some axes, and their names.
        """
        keys = [self.key(axis, 0) for axis in self._wide(tuple(self.shape))]
        wide = [(x, self._wide(axes), name) for x, axes, name in same]
        compared = [(x, self._address(axes), name) for x, axes, name in wide if axes]
        return tracking.checked(calls, keys, compared, f)

    def texts(self, mine: str) -> list[str]:
        """Every rank's text, in the order of the mesh."""
        return process_groups.channel(self._address(tuple(self.shape))).texts(mine)

    def replicated(self, x: Tensor, axes: tuple[str, ...], label: str, *, compare: bool) -> Tensor:
        copy = self._compared(x, axes, label, backward=False) if compare else x
        # A donated buffer must stay itself, but a compiler drops a check whose result is unused.
        return copy if torch.compiler.is_compiling() else x

    def replicated_gradient(self, x: Tensor, axes: tuple[str, ...], label: str) -> Tensor:
        """``x``, whose gradient raises an error if it differs along ``axes``."""
        return self._compared(x, axes, label, backward=True)

    def _compared(self, x: Tensor, axes: tuple[str, ...], label: str, *, backward: bool) -> Tensor:
        axes = self._wide(axes)
        return self.group(axes, {}).labelled(label).compared(x, backward=backward) if axes else x

    def _wide(self, axes: Axes) -> Axes:
        return tuple([axis for axis in axes if self.shape[axis] > 1])

    def _address(self, axes: tuple[str, ...]) -> str:
        dims = [str(list(self.shape).index(axis)) for axis in axes]
        return f"{self._groups.serial}:{','.join(dims)}"


def may_have_shards() -> bool:
    """Whether a mesh is running, or real ranks may hold shards."""
    return bool(_open or frames())


def mesh_of_shards(caller: str, *columns: Sequence[Any]) -> ProcessMesh | None:
    """Outside ``shard_map``: the mesh of which any leaf in ``columns`` is one rank's shard."""
    if frames() or not _open:
        return None
    keys = tracking.shard_keys([x for column in columns for x in column])
    meshes = [_open[key] for key in keys if key in _open]
    if any(mesh is not meshes[0] for mesh in meshes):
        raise ValueError(
            f"{caller}: the leaves are shards on different meshes; pass one's at a time"
        )
    return meshes[0] if meshes else None
