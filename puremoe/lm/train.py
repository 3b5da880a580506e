"""Training, evaluating and sampling the model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

import puremoe as pm
from puremoe import launch
from puremoe.lm import text
from puremoe.lm.model import Model, Params, apply, init, specs

LAYOUT = pm.Parallel("ep", data="dp")
_BIAS_RATE = 1e-2  # The usual 1e-3 would need thousands of steps to even out the load.
_WARM_STEPS = 3  # These compile kernels, and so are left out of the speed.
_PROBE_BYTES = 1024
_BLIND_BITS = 7.5  # About the loss of a model that knows nothing, which is 8.


class DivergedError(ArithmeticError):
    def __init__(self, step: int, bits: float) -> None:
        super().__init__(f"the run diverged: by step {step} its loss was {bits:.3g} bits a byte")
        self.step = step


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int
    context: int
    lr: float
    seed: int = 0
    microbatches: int = 1
    checkpoint: Path | None = None
    checkpoint_every: int = 100
    stop_at: int | None = None
    optimizer: str = "adamw"  # Or "muon", for the hidden matrices.
    record: bool = False  # Keep a History, which costs a count of the loads at every step.
    quiet: bool = False

    @property
    def last(self) -> int:
        return min(self.stop_at or self.steps, self.steps)


class History(NamedTuple):
    """The steps that one call of ``fit`` took, counted from 1."""

    steps: range
    bits: Tensor  # [steps]
    loads: Tensor  # [steps, layers, E]


class Trained(NamedTuple):
    params: Params
    memory: list[Params]
    tokens_per_second: float
    history: History | None = None


def loss(
    params: Params, memory: list[Params], windows: Tensor, key: Tensor | None, model: Model
) -> tuple[Tensor, tuple[Tensor, list[pm.Routing]]]:
    """The training loss; and beside it the bits for each byte, and the routings."""
    with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda, cache_enabled=False):
        logits, routings = apply(params, memory, windows[:, :-1], model, key)
    nats = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    nats = total = pm.pmean(nats, model.axis.axes) if model.axis else nats
    if model.router != "biased":
        imbalances = [pm.balance_loss(routing) for routing in routings]
        total = nats + 0.02 * torch.stack(imbalances).mean()
    return total, (nats / math.log(2), routings)


def make_step(model: Model, recipe: Recipe, optimizer: Any) -> Callable[..., Any]:
    """``(params, state, memory, windows, key) -> (params, state, memory, (bits, loads))``."""

    def gradients(params: Params, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        # Micro-batches are given one key, and their bytes set them apart.
        mark = pm.psum(windows.sum(), model.axis.axes) if model.axis else windows.sum()
        key = pm.fold_in(key, mark)
        (_, (bits, routings)), grads = pm.value_and_grad(loss, has_aux=True)(
            params, memory, windows, key, model
        )
        if model.router == "biased":
            memory = [
                {**old, "bias": pm.update_bias(old["bias"], routing, _BIAS_RATE)}
                for old, routing in zip(memory, routings, strict=True)
            ]
        loads = _loads(routings) if recipe.record else ()
        return grads, [block["bias"] for block in memory], (bits, loads)

    if recipe.microbatches > 1:
        in_dims = None, None, 0, None
        gradients = pm.accumulate(gradients, microbatches=recipe.microbatches, in_dims=in_dims)

    def step(params: Params, state: Any, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        grads, biases, measured = gradients(params, memory, windows, key)
        params, state = optimizer.step(params, grads, state, donate=True)
        memory = [{**old, "bias": bias} for old, bias in zip(memory, biases, strict=True)]
        return params, state, memory, measured

    return step


def fit(model: Model, recipe: Recipe, data: Tensor, mesh: Any = None) -> Trained:
    """Train on the bytes ``data``, on their device. A mesh has the axes of ``LAYOUT``.

    Each step's batch is the same on any mesh, so a run can be resumed on another.

    Raises:
        DivergedError: The loss is not finite, or a model that was to be saved is no better than a
            blind guess, and a bit a byte worse than the one that it would replace.
    """
    init_key, data_key, noise_key = pm.split(pm.key(recipe.seed, device=data.device), 3)
    data_key = data_key.cpu()  # Windows are drawn there, and must not wait for the device.
    params, memory = init(init_key, model)
    schedule = pm.cosine_schedule(
        recipe.lr, total_steps=recipe.steps, warmup_steps=recipe.steps // 10
    )
    make: Any = pm.muon_adamw if recipe.optimizer == "muon" else pm.adamw
    optimizer = make(schedule, b2=0.95, weight_decay=0.01, max_grad_norm=1.0)
    if mesh is None:
        run = params, optimizer.init(params), memory
        step = pm.cuda_graph(make_step(model, recipe, optimizer), donate=(0, 1))
        probe = partial(_probe, model=model)
    else:
        spread = replace(model, axis=LAYOUT)
        run, step, probe = _spread(spread, recipe, optimizer, mesh, params, memory)
    del params  # On a mesh, these were the whole values.

    first, last = 0, recipe.last
    # Shapes alone would not tell these apart.
    kind = f"--router {model.router} --heads {model.heads} --top-k {model.top_k}"
    kind += "" if recipe.optimizer == "adamw" else f" --optimizer {recipe.optimizer}"
    if recipe.checkpoint and (recipe.checkpoint / "manifest.json").exists():
        saved = pm.load(recipe.checkpoint, like={"model": kind}, mesh=mesh, partial=True)
        if saved["model"] != kind:
            raise ValueError(f"{recipe.checkpoint} was trained with {saved['model']}, not {kind}")
        run = pm.load(recipe.checkpoint, like={"model": kind, "run": run}, mesh=mesh)["run"]
        first = int(run[1].count)
    if recipe.checkpoint:
        ranks = 1 if mesh is None else mesh.size
        count = ranks * math.ceil(_PROBE_BYTES / recipe.context / ranks)
        sampled = text.random_windows(pm.fold_in(data_key, -1), data, count, recipe.context)
        saved_bits = float(probe(*run, sampled))

    timed_from = first + (_WARM_STEPS if last - first > _WARM_STEPS else 0)
    start = _now(data.device)
    bar = tqdm(
        range(first, last),
        initial=first,
        total=recipe.steps,
        unit="step",
        disable=recipe.quiet or not launch.is_first(),
    )
    record = []
    for i in bar:
        if i == timed_from:
            start = _now(data.device)
        windows = text.random_windows(pm.fold_in(data_key, i), data, recipe.batch, recipe.context)
        params, state, memory, (bits, loads) = step(*run, windows, pm.fold_in(noise_key, i))
        run = params, state, memory
        if recipe.record:
            record.append((bits, loads))
        if i % 10 == 0:  # Reading the loss stalls a GPU.
            if not math.isfinite(bits):
                raise DivergedError(i + 1, float(bits))
            bar.set_postfix(bits_per_byte=f"{bits:.3f}", refresh=False)
        if recipe.checkpoint and (i + 1 == last or (i + 1) % recipe.checkpoint_every == 0):
            # The step's own loss is from before its update, which may be the one that did harm.
            new_bits = float(probe(*run, sampled))
            if not new_bits <= max(_BLIND_BITS, saved_bits + 1):
                raise DivergedError(i + 1, new_bits)
            saved_bits = new_bits
            pm.save(recipe.checkpoint, {"model": kind, "run": run}, mesh=mesh)
    tokens = max(last - timed_from, 0) * recipe.batch * recipe.context
    speed = tokens / (_now(data.device) - start) if tokens else 0.0
    whole = run[0] if mesh is None else pm.to_whole(run[0], mesh, specs(spread))
    columns = [torch.stack(column).cpu() for column in zip(*record, strict=True)]
    history = History(range(first + 1, last + 1), *columns) if record else None
    return Trained(whole, run[2], speed, history)


@torch.no_grad()
def _probe(
    params: Params, state: Any, memory: list[Params], windows: Tensor, *, model: Model
) -> Tensor:
    """Bits for each byte; NaN if anything is not finite, even where these bytes do not reach."""
    _, (bits, _) = loss(params, memory, windows, None, model)
    kept: Any = params, state.mu, state.nu
    leaves: list[Tensor] = optree.tree_leaves(kept)
    bits = bits.where(torch.stack([leaf.isfinite().all() for leaf in leaves]).all(), math.nan)
    return pm.pmean(bits, model.axis.axes) if model.axis else bits


def _loads(routings: list[pm.Routing]) -> Tensor:
    return torch.stack([pm.routing_stats(routing).load for routing in routings])


def _spread(
    model: Model, recipe: Recipe, optimizer: pm.Optimizer, mesh: Any, params: Params, memory: Any
) -> tuple[Any, Any, Any]:
    """This rank's ``(params, state, memory)``, and the step and the probe on them."""
    if recipe.batch % (mesh.size * recipe.microbatches):
        raise ValueError(
            f"--batch {recipe.batch} must be a multiple of {mesh.size} ranks times "
            f"--microbatches {recipe.microbatches}"
        )
    own = specs(model)
    params = pm.to_local(params, mesh, own)
    adam = pm.shard_optimizer(optimizer, params, mesh, own, axis=LAYOUT.axes)
    layout, inner = (own, adam.state_specs, pm.P()), make_step(model, recipe, adam)

    def step(params: Params, state: Any, memory: Any, windows: Tensor, key: Tensor) -> Any:
        # A part of each micro-batch, so that they hold the same windows as on one device.
        mine = pm.shard(windows.unflatten(0, (recipe.microbatches, -1)), LAYOUT.axes, dim=1)
        return inner(params, state, memory, mine.flatten(0, 1), key)

    def probe(params: Params, state: Any, memory: Any, windows: Tensor) -> Tensor:
        return _probe(params, state, memory, pm.shard(windows, LAYOUT.axes, dim=0), model=model)

    mapped = partial(pm.shard_map, mesh=mesh, local=True, check_replicated=False)
    state = mapped(adam.init, in_specs=(own,), out_specs=adam.state_specs)(params)
    step = mapped(step, in_specs=(*layout, pm.P(), pm.P()), out_specs=(*layout, pm.P()))
    probe = mapped(probe, in_specs=(*layout, pm.P()), out_specs=pm.P())
    return (params, state, memory), step, probe


@torch.no_grad()
def evaluate(trained: Trained, model: Model, windows: Tensor, batch: int) -> tuple[float, Tensor]:
    """Bits for each byte, and each expert's share of its block's rows, ``[layers, E]``."""
    total, loads = 0.0, torch.zeros(model.layers, model.experts, device=windows.device)
    for part in windows.split(batch):
        _, (bits, routings) = loss(trained.params, trained.memory, part, None, model)
        total += float(bits) * len(part)
        loads += _loads(routings)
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
