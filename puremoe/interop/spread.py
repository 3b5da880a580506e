"""A module's experts on a mesh, in a program that has no ``shard_map``.

Gradients follow the rule of ``DistributedDataParallel`` and ``fully_shard``: each rank has a loss
of its own, and a parameter gets the gradient of their mean. For what every rank holds, those two
take the mean. For divided experts it is taken here.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from puremoe.interop.shards import is_sharded
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import Checker
from puremoe.pure.layer.parallel import Parallel, names
from puremoe.pure.sharding.collectives import pmax, psum
from puremoe.pure.sharding.mesh import Axis, group_of
from puremoe.pure.sharding.process import ProcessMesh, process_mesh
from puremoe.pure.tree import Tree

T = TypeVar("T")

_check = Checker("distribute")


class Spread:
    """All the job's ranks, and a ``layout`` that names every axis of their mesh."""

    def __init__(self, mesh: Any, axis: Axis | Parallel) -> None:
        self.mesh: ProcessMesh = mesh if isinstance(mesh, ProcessMesh) else process_mesh(mesh)
        if self.mesh.size != dist.get_world_size():
            raise _check.fail(
                f"the mesh has {self.mesh.size} of the job's {dist.get_world_size()} ranks, so the "
                "others' copies of the experts would drift. Pass the whole mesh."
            )
        if isinstance(axis, Parallel) and axis.hidden:
            raise _check.fail("a DTensor cannot divide the experts' hidden units; use shard_map")
        experts = names(axis.experts if isinstance(axis, Parallel) else axis)
        if experts != tuple([name for name in self.mesh.shape if name in experts]):
            raise _check.fail(
                f"axis is {axis!r}, but must be among {tuple(self.mesh.shape)}, in that order"
            )
        data = tuple([name for name in self.mesh.shape if name not in experts])
        given = axis if isinstance(axis, Parallel) else Parallel(experts, data=data)
        self.layout, self.experts, self.data = replace(given, data=data), experts, data
        self.owners = math.prod([self.mesh.shape[name] for name in experts])
        self._calls = 0

    @internals.untraced
    def run(self, f: Callable[[], T]) -> T:
        """Nothing is tracked, so no ``pvary`` sums what the ranks are to average."""
        return self.mesh.run(lambda: tracking.within([], [], f), None)

    def divided(self, whole: Tensor) -> nn.Parameter:
        """The first rank's values, as under ``DistributedDataParallel``."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        places = [Shard(0) if name in self.experts else Replicate() for name in self.mesh.shape]
        shards = distribute_tensor(whole.detach(), self.mesh.device_mesh, places)
        return nn.Parameter(shards, whole.requires_grad)

    def own(self, p: Any, x: Tensor) -> Tensor:
        """This rank's experts, for the tokens ``x``."""
        if not is_sharded(p):
            return p
        shard = p.to_local()
        if p.requires_grad and torch.is_grad_enabled():
            shard.register_hook(self._mean)
        # fully_shard's mixed precision narrows the tokens, but not the parameters that it ignores.
        return shard.to(x.dtype) if x.itemsize < shard.itemsize else shard

    def expect_one_router(self, router: Tree) -> None:
        """Comparing makes the host wait, so it is done ever more rarely."""
        self._calls += 1
        if self._calls.bit_count() > 1 or internals.transforms_active():
            return
        ranks = channel(self.mesh.group(self.layout.axes, {}).address)
        with internals.on_plain_values():  # A selective checkpoint expects the same operations.
            differs = any(ranks.disagreement(x.detach(), "router") for x in tree.leaves(router))
        if differs:
            raise ValueError(
                "MoE: the ranks' routers differ, so they do not train one model. Give the model "
                "to DistributedDataParallel or fully_shard, over all the ranks of the mesh."
            )

    def shared_loss(self, loss: Tensor) -> Tensor:
        """Within ``run``: every rank adds this loss to its own, perhaps with another weight."""
        return group_of("MoE", self.layout.axes).vary(loss)

    def shared_key(self, key: Tensor) -> Tensor:
        return self.run(lambda: pmax(key, self.layout.axes))

    def total(self, x: Tensor) -> Tensor:
        return self.run(lambda: psum(x, self.layout.axes))

    def _mean(self, g: Tensor) -> Tensor:
        """The exchange has already summed over the ranks that divide the experts."""
        share = g / self.mesh.size
        return self.run(lambda: psum(share, self.data)) if self.data else share
