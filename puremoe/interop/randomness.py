"""A module's randomness, which is that of dropout: from torch's generator, and only in training."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig
from puremoe.pure.routers.capacity import Capacity
from puremoe.pure.routers.top_k import TopK


def new_key(device: Device = None) -> Tensor:
    """Checkpoints and trainers restore that generator, and so the key."""
    return torch.randint(2**63 - 1, (), device=device)


def is_noisy(router: Any) -> bool:
    return isinstance(router, TopK) and (router.noise > 0 or router.jitter > 0)


def has_lottery(config: MoEConfig) -> bool:
    return isinstance(config.capacity, Capacity) and config.capacity.priority == "lottery"


def quiet(config: Any, router: Any) -> tuple[MoEConfig, Any]:
    """A config and a call's router without noise. A lottery goes by position."""
    if has_lottery(config):
        config = replace(config, capacity=replace(config.capacity, priority="position"))
    if is_noisy(config.router):
        config = replace(config, router=replace(config.router, noise=0.0, jitter=0.0))
    return config, replace(router, noise=0.0, jitter=0.0) if is_noisy(router) else router
