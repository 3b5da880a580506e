"""Tutel's ``helloworld`` example, whose published loss curves this reproduces."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import puremoe as pm
from puremoe import launch, limits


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
    parallel_type: str = "adaptive:1"
    a2a_ffn_overlap_degree: int = 1
    use_2dh: bool = False


def arrange(settings: Settings, ranks: int, hosts: int) -> tuple[int, dict[str, int], pm.Parallel]:
    """The number of experts, and the mesh and layout that the flags stand for."""
    local, way = settings.num_local_experts, settings.parallel_type
    sharers = max(-local, 1)
    if local == 0 or ranks % sharers:
        raise ValueError(
            f"--num_local_experts is {local}; give the experts on each rank or, negated, the ranks "
            f"that share an expert, which must divide the {ranks} that there are"
        )
    ways = {f"adaptive:{r}": r for r in range(sharers + 1) if r == 0 or sharers % r == 0}
    ways |= {"data": 1, "auto": 1, "model": sharers}
    if way not in ways:
        raise ValueError(f"--parallel_type is {way!r}; use one of {', '.join(ways)}")
    owners, copies = ranks // sharers, max(ways[way], 1)
    hosts = math.gcd(hosts, owners)
    sizes = {"host": hosts, "gpu": owners // hosts, "copy": copies, "run": sharers // copies}
    layout = pm.Parallel(
        ("host", "gpu"),
        hidden=("copy", "run"),
        gather="run" if ways[way] else tuple(sizes),
        chunks=settings.a2a_ffn_overlap_degree,
        hierarchical=settings.use_2dh,
    )
    return owners * max(local, 1), sizes, layout


def run(settings: Settings, device: torch.device) -> Iterator[tuple[float, float]]:
    """Each step's loss, before its update, and its seconds. All ranks have the same tokens."""
    experts, sizes, layout = arrange(settings, launch.ranks(), launch.hosts())
    dtype, factor = getattr(torch, settings.dtype), settings.capacity_factor
    weights = 2 * experts * settings.hidden_size * settings.model_dim
    tokens = settings.batch_size * settings.num_tokens
    entries = weights + tokens * (2 * settings.model_dim + experts)
    limits.require_memory(entries * dtype.itemsize, device)
    mesh = launch.mesh(device, **sizes)
    config = pm.MoEConfig(
        settings.model_dim,
        settings.hidden_size,
        experts,
        pm.TopK(min(settings.top, experts)),
        "relu",
        pm.Capacity(abs(factor), per_choice=True, minimum=0) if factor else None,
        expert_bias=True,
    )
    params = _parameters(config, dtype, device)
    shape = settings.batch_size, settings.num_tokens, settings.model_dim
    x = torch.randn(shape, generator=_seeded(0), dtype=torch.float32).to(device, dtype)

    def loss(params: Any) -> Tensor:
        y, _ = pm.moe(params, x, config, axis=layout if mesh else None)
        return -y.sum(-1).log_softmax(-1)[:, 0].mean()

    def on_each_rank(params: Any) -> tuple[Tensor, Any]:
        # The example sums the ranks' gradients for an expert, but averages them for the gate.
        value, grads = pm.value_and_grad(loss)(params)
        return pm.pmean(value, layout.axes), {
            **grads,
            "router": {"weight": grads["router"]["weight"] / mesh.size},
        }

    gradients: Any = pm.value_and_grad(loss)
    if mesh:
        specs = pm.moe_specs(config, layout)
        params = pm.to_local(params, mesh, specs)
        gradients = pm.shard_map(
            on_each_rank,
            mesh,
            in_specs=(specs,),
            out_specs=(pm.P(), specs),
            local=True,
            check_replicated=False,
        )

    sgd = pm.sgd(1e-5, state_dtype=dtype)  # The example rounds each update into the parameters.
    state = sgd.init(params)

    def update(params: Any, state: Any) -> tuple[Any, Any, Tensor]:
        value, grads = gradients(params)
        return *sgd.step(params, grads, state, donate=True), value

    step = update if mesh else pm.cuda_graph(update, donate=(0, 1))
    for _ in range(settings.num_steps):
        start = time.perf_counter()
        params, state, value = step(params, state)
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
