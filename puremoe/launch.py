"""What the commands need to know of ``torchrun``."""

import os
from typing import Any

import torch

import puremoe as pm


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def hosts() -> int:
    return ranks() // int(os.environ.get("LOCAL_WORLD_SIZE", ranks()))


def is_first() -> bool:
    """Whether this is the rank that prints."""
    return int(os.environ.get("RANK", 0)) == 0


def choose_gpu() -> None:
    """Give each of a host's ranks a GPU. If there are too few, they share."""
    if ranks() > 1 and torch.cuda.is_available():
        count = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % count)
        if ranks() // hosts() > count:  # NCCL lets only different hosts share a GPU.
            os.environ.setdefault("NCCL_HOSTID", f"puremoe-rank-{os.environ['RANK']}")


def mesh(device: torch.device, **sizes: Any) -> Any:
    """A mesh of all the ranks, or ``None`` if this process is alone."""
    if ranks() == 1:
        return None
    return pm.process_mesh(backend="gloo" if device.type == "cpu" else None, **sizes)


def talks_through_host(device: torch.device) -> bool:
    """Whether ranks on GPUs have to use gloo, whose collectives no CUDA graph can record."""
    return device.type == "cuda" and not torch.distributed.is_nccl_available()
