"""Tutel's ``helloworld`` example, whose published loss curves this reproduces."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import puremoe as pm


@dataclass(frozen=True)
class Settings:
    """The example's flags, under its names."""

    top: int = 2
    dtype: str = "float32"
    num_local_experts: int = 2
    hidden_size: int = 2048
    model_dim: int = 2048
    batch_size: int = 16
    num_tokens: int = 1024
    capacity_factor: float = 1.0
    num_steps: int = 100


def run(settings: Settings, device: torch.device) -> Iterator[tuple[float, float]]:
    """Each step's loss, before its update, and its seconds."""
    dtype, factor = getattr(torch, settings.dtype), settings.capacity_factor
    config = pm.MoEConfig(
        settings.model_dim,
        settings.hidden_size,
        settings.num_local_experts,
        pm.TopK(min(settings.top, settings.num_local_experts)),
        "relu",
        pm.Capacity(abs(factor), per_choice=True, minimum=0) if factor else None,
        expert_bias=True,
    )
    params = _parameters(config, dtype, device)
    shape = settings.batch_size, settings.num_tokens, settings.model_dim
    x = torch.randn(shape, generator=_seeded(0), dtype=torch.float32).to(device, dtype)

    def loss(params: Any) -> Tensor:
        return -pm.moe(params, x, config)[0].sum(-1).log_softmax(-1)[:, 0].mean()

    sgd = pm.sgd(1e-5, state_dtype=dtype)  # The example rounds each update into the parameters.
    state = sgd.init(params)
    for _ in range(settings.num_steps):
        start = time.perf_counter()
        value, grads = pm.value_and_grad(loss)(params)
        params, state = sgd.step(params, grads, state, donate=True)
        yield float(value), time.perf_counter() - start


def _parameters(config: pm.MoEConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The example's draws: ``torch.nn.Linear``'s defaults, in its order and from its seeds."""
    dim, hidden, generator = config.dim, config.hidden, _seeded(1)
    layout = {  # Shape and fan-in.
        "up": ((hidden, dim), dim),
        "up_bias": ((hidden,), dim),
        "down": ((dim, hidden), hidden),
        "down_bias": ((dim,), hidden),
    }
    experts = [
        {name: _uniform(*entry, dtype, generator) for name, entry in layout.items()}
        for _ in range(config.num_experts)
    ]
    return {
        "router": {
            "weight": _uniform((config.num_experts, dim), dim, dtype, _seeded(1)).to(device)
        },
        "experts": {name: torch.stack([e[name] for e in experts]).to(device) for name in layout},
    }


def _uniform(
    shape: tuple[int, ...], fan_in: int, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    bound = 1 / math.sqrt(fan_in)
    if dtype != torch.float16:
        return torch.empty(shape, dtype=dtype).uniform_(-bound, bound, generator=generator)
    # When the curves were recorded, torch took a half-precision draw from the low 11 random bits.
    bound = float(torch.tensor(bound, dtype=dtype))
    low_bits = (torch.rand(shape, generator=generator, dtype=torch.float32) * 2**24).floor() % 2048
    return (low_bits / 2048 * 2 * bound - bound).to(dtype)


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
