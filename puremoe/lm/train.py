"""Training, evaluating and sampling the model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

import puremoe as pm
from puremoe.lm import text
from puremoe.lm.model import Model, Params, apply, init

_WARM_STEPS = 3  # These compile kernels, and so are left out of the speed.


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int
    context: int
    lr: float
    seed: int = 0
    microbatches: int = 1


class Trained(NamedTuple):
    params: Params
    memory: list[Params]
    tokens_per_second: float


def loss(
    params: Params, memory: list[Params], windows: Tensor, key: Tensor | None, model: Model
) -> tuple[Tensor, tuple[Tensor, list[pm.Routing]]]:
    """The training loss; and beside it the bits for each byte, and the routings."""
    with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda, cache_enabled=False):
        logits, routings = apply(params, memory, windows[:, :-1], model, key)
    nats = total = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    if model.router != "biased":
        total = nats + 0.02 * torch.stack([pm.balance_loss(routing) for routing in routings]).mean()
    return total, (nats / math.log(2), routings)


def make_step(model: Model, recipe: Recipe, optimizer: pm.Optimizer) -> Callable[..., Any]:
    """``(params, state, memory, windows, key) -> (params, state, memory, bits)``."""

    def gradients(params: Params, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        # Micro-batches are given one key, and their bytes set them apart.
        key = pm.fold_in(key, windows.sum())
        (_, (bits, routings)), grads = pm.value_and_grad(loss, has_aux=True)(
            params, memory, windows, key, model
        )
        if model.router == "biased":
            memory = [
                {**old, "bias": pm.update_bias(old["bias"], routing)}
                for old, routing in zip(memory, routings, strict=True)
            ]
        return grads, [block["bias"] for block in memory], bits

    if recipe.microbatches > 1:
        in_dims = None, None, 0, None
        gradients = pm.accumulate(gradients, microbatches=recipe.microbatches, in_dims=in_dims)

    def step(params: Params, state: Any, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        grads, biases, bits = gradients(params, memory, windows, key)
        params, state = optimizer.step(params, grads, state, donate=True)
        memory = [{**old, "bias": bias} for old, bias in zip(memory, biases, strict=True)]
        return params, state, memory, bits

    return step


def fit(model: Model, recipe: Recipe, data: Tensor) -> Trained:
    """Train on the bytes ``data``, on their device."""
    init_key, data_key, noise_key = pm.split(pm.key(recipe.seed, device=data.device), 3)
    params, memory = init(init_key, model)
    schedule = pm.cosine_schedule(
        recipe.lr, total_steps=recipe.steps, warmup_steps=recipe.steps // 10
    )
    optimizer = pm.adamw(schedule, b2=0.95, max_grad_norm=1.0)
    state, step = optimizer.init(params), make_step(model, recipe, optimizer)
    step = pm.cuda_graph(step, donate=(0, 1))

    timed_from = _WARM_STEPS if recipe.steps > _WARM_STEPS else 0
    for i in (bar := tqdm(range(recipe.steps), unit="step")):
        if i == timed_from:
            start = _now(data.device)
        windows = text.random_windows(pm.fold_in(data_key, i), data, recipe.batch, recipe.context)
        params, state, memory, bits = step(params, state, memory, windows, pm.fold_in(noise_key, i))
        if i % 10 == 0:  # Reading the loss stalls a GPU.
            bar.set_postfix(bits_per_byte=f"{bits:.3f}", refresh=False)
    tokens = (recipe.steps - timed_from) * recipe.batch * recipe.context
    return Trained(params, memory, tokens / (_now(data.device) - start))


@torch.no_grad()
def evaluate(trained: Trained, model: Model, windows: Tensor, batch: int) -> tuple[float, Tensor]:
    """Bits for each byte, and each expert's share of its block's rows, ``[layers, E]``."""
    total, loads = 0.0, torch.zeros(model.layers, model.experts, device=windows.device)
    for part in windows.split(batch):
        _, (bits, routings) = loss(trained.params, trained.memory, part, None, model)
        total += float(bits) * len(part)
        loads += torch.stack([pm.routing_stats(routing).load for routing in routings])
    return total / len(windows), loads / loads.sum(-1, keepdim=True)


@torch.no_grad()
def sample(trained: Trained, model: Model, prompt: Tensor, key: Tensor, length: int = 200) -> str:
    """Continue the bytes ``prompt``, looking back as far as it is long."""
    tokens = prompt
    for draw in pm.uniform(key, (length, 256), device=prompt.device):
        with torch.autocast("cuda", torch.bfloat16, enabled=prompt.is_cuda):
            logits, _ = apply(trained.params, trained.memory, tokens[None, -len(prompt) :], model)
        gumbel = -(-draw.log()).log()
        tokens = torch.cat([tokens, (logits[0, -1] / 0.8 + gumbel).argmax()[None]])
    written = bytes(tokens[len(prompt) :].tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in written)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
