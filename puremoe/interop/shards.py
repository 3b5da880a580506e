"""This rank's share of parameters that may be DTensors, as ``fully_shard`` makes them."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import optim, tree


def is_sharded(x: Tensor) -> bool:
    dtensor = sys.modules.get("torch.distributed.tensor")  # Slow to import, so only if it is.
    return dtensor is not None and isinstance(x, dtensor.DTensor)


def local(x: Any) -> Tensor:
    """In the same memory."""
    return x.to_local() if is_sharded(x) else x


def local_grad(p: Any) -> Tensor:
    """The gradient of ``local(p)``. Tensor parallelism may have left it as partial sums."""
    if is_sharded(p) and p.grad.placements != p.placements:
        return local(p.grad.redistribute(placements=p.placements))
    return local(p.grad)


def zeros_for(p: Tensor, zeros: Tensor) -> Tensor:
    """``zeros``, which were made for ``local(p)``, laid out as ``p`` so that they can be saved."""
    if not is_sharded(p):
        return zeros
    if zeros.device != local(p).device:
        raise ValueError("offload=True does not work on DTensors; use fully_shard's offload_policy")
    return torch.zeros_like(p, dtype=zeros.dtype)


def laid_out_as(p: Any, whole: Tensor) -> Tensor:
    """``whole``, or if ``p`` is sharded, those shards of the first rank's."""
    if not is_sharded(p):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, p.device_mesh, p.placements)


def on_whole_matrices(pure: optim.Optimizer, p: Any) -> optim.Optimizer:
    """For donated steps on ``[local(p)]``. If its matrices are cut, each rank steps them all."""
    if not is_sharded(p) or all(getattr(x, "dim", -1) < p.ndim - 2 for x in p.placements):
        return pure
    from torch.distributed.tensor import DTensor, Replicate

    mesh, layout = p.device_mesh, {"shape": p.shape, "stride": p.stride()}

    def whole(x: Tensor) -> Tensor:
        return DTensor.from_local(x, mesh, p.placements, **layout).full_tensor() if x.ndim else x

    def keep(own: Tensor, x: Tensor) -> None:
        copies = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        own.copy_(copies.redistribute(placements=p.placements).to_local() if x.ndim else x)

    def step(params: Any, grads: Any, state: Any, **options: Any) -> Any:
        tree.map(
            keep, (params, state), pure.step(*tree.map(whole, (params, grads, state)), **options)
        )
        return params, state

    return optim.Optimizer(pure.init, step)  # type: ignore[arg-type]


def global_norm(grads: Mapping[Any, Tensor]) -> Tensor:
    """The norm of the whole gradients, given each parameter's ``local_grad``."""
    layouts: dict[Any, list[Tensor]] = {}
    for p, grad in grads.items():
        layouts.setdefault((p.device_mesh, p.placements) if is_sharded(p) else None, []).append(
            grad
        )
    norms = [_whole(optim.global_norm(each), layout) for layout, each in layouts.items()]
    return norms[0] if len(norms) == 1 else optim.global_norm(norms)


def _whole(norm: Tensor, layout: Any) -> Tensor:
    if layout is None:
        return norm
    from torch.distributed.tensor import DTensor, Partial

    mesh, placements = layout
    summed = [place if place.is_replicate() else Partial() for place in placements]
    squares = DTensor.from_local(norm.double().square(), mesh, summed)
    return squares.full_tensor().sqrt().to(norm.dtype)
