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
from puremoe.lm import saving, text
from puremoe.lm.layout import Layout
from puremoe.lm.model import Model, Params, apply, init, specs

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
    """After a run on a ``mesh``, the parameters are this rank's shards."""

    params: Params
    memory: list[Params]
    tokens_per_second: float
    history: History | None = None
    mesh: Any = None


def loss(
    params: Params,
    memory: list[Params],
    windows: Tensor,
    key: Tensor | None,
    model: Model,
    record: bool = False,
) -> tuple[Tensor, tuple[Tensor, list[dict[str, Tensor]]]]:
    """The training loss; and beside it the bits for each byte, and measures of each routing."""

    def measure(routing: pm.Routing) -> dict[str, Tensor]:
        load = {"load": _load(routing)} if record else {}
        if model.router != "biased":
            return {"imbalance": pm.balance_loss(routing), **load}
        zeros = torch.zeros(model.experts, device=routing.logits.device)
        return {"nudge": pm.update_bias(zeros, routing, _BIAS_RATE), **load}

    with _mixed_precision(windows):
        logits, measured = apply(params, memory, windows[:, :-1], model, key, measure=measure)
    nats = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    nats = total = pm.pmean(nats, model.axis.axes) if model.axis else nats
    if model.router != "biased":
        total = nats + 0.02 * torch.stack([block["imbalance"] for block in measured]).mean()
    return total, (nats / math.log(2), measured)


def make_step(model: Model, recipe: Recipe, optimizer: Any) -> Callable[..., Any]:
    """``(params, state, memory, windows, key) -> (params, state, memory, (bits, loads))``.

    With a layout it runs inside ``shard_map``, on the whole batch, and gives the optimizer each
    rank's share of the gradients.
    """
    is_piped, cuts = model.ranks.pp > 1, specs(model)

    def gradients(params: Params, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        # Micro-batches are given one key, and their bytes set them apart.
        marks = windows.reshape(recipe.microbatches, -1).sum(1) if is_piped else windows.sum()
        key = pm.fold_in(key, pm.psum(marks, model.axis.axes) if model.axis else marks)
        (_, (bits, measured)), grads = pm.value_and_grad(loss, has_aux=True)(
            params, memory, windows, key, model, recipe.record
        )
        nudges = [block["nudge"] for block in measured if "nudge" in block]
        loads = torch.stack([block["load"] for block in measured]) if recipe.record else ()
        return grads, nudges, (bits, loads)

    if recipe.microbatches > 1 and not is_piped:
        in_dims = None, None, 0, None
        gradients = pm.accumulate(gradients, microbatches=recipe.microbatches, in_dims=in_dims)

    def own_copy(x: Tensor, spec: pm.P) -> Tensor:
        """Its gradient is summed once a step, and not for each micro-batch."""
        copies = [axis for axis in ("dp", "fs", "ep") if model.ranks.sizes.get(axis, 1) > 1]
        axes = tuple(axis for axis in copies if axis not in spec.axes)
        return pm.pvary(x, axes) if axes else x

    def own_part(params: Any, windows: Tensor) -> tuple[Any, Tensor]:
        if model.axis is None:
            return params, windows
        # A part of each micro-batch, so that they hold the same windows as on one device.
        mine = pm.shard(windows.unflatten(0, (recipe.microbatches, -1)), model.axis.axes, dim=1)
        return optree.tree_map(own_copy, params, cuts), mine.flatten(0, 1)  # type: ignore[arg-type]

    def step(params: Params, state: Any, memory: list[Params], windows: Tensor, key: Tensor) -> Any:
        copies, windows = own_part(params, windows)
        grads, nudges, measured = gradients(copies, memory, windows, key)
        del copies
        params, state = optimizer.step(params, grads, state, donate=True)
        if nudges:
            pairs = zip(memory, nudges, strict=True)
            memory = [{**old, "bias": old["bias"] + nudge} for old, nudge in pairs]
        return params, state, memory, measured

    return step


class Started(NamedTuple):
    """This process's part of a new run, the specs of that, and the functions that take it."""

    run: saving.Run
    specs: Any
    step: Callable[..., Any]
    probe: Callable[..., Tensor]


def start(model: Model, recipe: Recipe, optimizer: Any, key: Tensor, mesh: Any = None) -> Started:
    """A mesh has some of the axes of ``Layout``. No rank of it ever holds the whole model."""
    model = _laid_out(model, mesh)
    if model.axis is None:
        params, memory = init(key, model)
        step = make_step(model, recipe, optimizer)
        run = params, optimizer.init(params), memory
        return Started(run, None, step, partial(_probe, model=model))
    if problem := model.ranks.problem(
        model.layers, model.experts, recipe.batch, recipe.microbatches
    ):
        raise ValueError(problem)
    own, whole = specs(model), pm.P()
    params, memory = _mapped(partial(init, model=model), mesh, (whole,), (own, whole))(key)
    sharded = pm.shard_optimizer(optimizer, params, mesh, own, axis=tuple(model.ranks.sizes))
    state = _mapped(sharded.init, mesh, (own,), sharded.state_specs)(params)
    held = own, sharded.state_specs, whole
    step = _mapped(make_step(model, recipe, sharded), mesh, (*held, whole, whole), (*held, whole))
    probe = _mapped(partial(_probe, model=model), mesh, (*held, whole), whole)
    return Started((params, state, memory), held, step, probe)


def fit(model: Model, recipe: Recipe, data: Tensor, mesh: Any = None) -> Trained:
    """Train on the bytes ``data``, on their device, and on the ``mesh`` of a ``Layout``.

    Each step's batch is the same on any mesh, so a run can be resumed on another.

    Raises:
        DivergedError: The loss is not finite, or a model that was to be saved is no better than a
            blind guess, and a bit a byte worse than the one that it would replace.
    """
    init_key, data_key, noise_key = pm.split(pm.key(recipe.seed, device=data.device), 3)
    data_key = data_key.cpu()  # Windows are drawn there, and must not wait for the device.
    schedule = pm.cosine_schedule(
        recipe.lr, total_steps=recipe.steps, warmup_steps=recipe.steps // 10
    )
    make: Any = pm.muon_adamw if recipe.optimizer == "muon" else pm.adamw
    optimizer = make(schedule, b2=0.95, weight_decay=0.01, max_grad_norm=1.0)
    run, held, step, probe = start(model, recipe, optimizer, init_key, mesh)
    if mesh is None or not launch.talks_through_host(data.device):
        step = pm.cuda_graph(step, donate=(0, 1))

    first, last = 0, recipe.last
    # Shapes alone would not tell these apart.
    kind = f"--router {model.router} --heads {model.heads} --top-k {model.top_k}"
    kind += "" if recipe.optimizer == "adamw" else f" --optimizer {recipe.optimizer}"
    if recipe.checkpoint and (recipe.checkpoint / "manifest.json").exists():
        run = saving.load(recipe.checkpoint, kind, run, mesh, held)
        first = int(run[1].count)
    if recipe.checkpoint:
        ranks = 1 if mesh is None else mesh.size
        count = ranks * math.ceil(_PROBE_BYTES / recipe.context / ranks)
        sampled = text.random_windows(pm.fold_in(data_key, -1), data, count, recipe.context)
        saved_bits = float(probe(*run, sampled))

    timed_from = first + (_WARM_STEPS if last - first > _WARM_STEPS else 0)
    began = _now(data.device)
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
            began = _now(data.device)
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
            saving.save(recipe.checkpoint, kind, run, mesh, held)
    tokens = max(last - timed_from, 0) * recipe.batch * recipe.context
    speed = tokens / (_now(data.device) - began) if tokens else 0.0
    columns = [torch.stack(column).cpu() for column in zip(*record, strict=True)]
    history = History(range(first + 1, last + 1), *columns) if record else None
    return Trained(run[0], run[2], speed, history, mesh)


@torch.no_grad()
def _probe(
    params: Params, state: Any, memory: list[Params], windows: Tensor, *, model: Model
) -> Tensor:
    """Bits for each byte; NaN if anything is not finite, even where these bytes do not reach."""
    _, (bits, _) = loss(params, memory, _own_rows(windows, model), None, model)
    kept: Any = params, state.mu, state.nu
    leaves: list[Tensor] = optree.tree_leaves(kept)
    bits = bits.where(torch.stack([leaf.isfinite().all() for leaf in leaves]).all(), math.nan)
    return pm.pmean(bits, tuple(model.ranks.sizes)) if model.axis else bits


@torch.no_grad()
def evaluate(trained: Trained, model: Model, windows: Tensor, batch: int) -> tuple[float, Tensor]:
    """Bits for each byte, and each expert's share of its block's rows, ``[layers, E]``.

    On a mesh all ranks make the call, and their number must divide ``batch`` as in training.
    """
    model = _laid_out(model, trained.mesh)

    def score(params: Params, memory: list[Params], both: tuple[Tensor, Tensor]) -> Any:
        windows, real = _own_rows(both, model)
        with _mixed_precision(windows):
            logits, loads = apply(params, memory, windows[:, :-1], model, real=real, measure=_load)
        nats = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
        total = nats.view(len(real), -1).mean(1).where(real, 0).sum()
        return pm.psum(total, model.axis.axes) if model.axis else total, torch.stack(loads)

    scored = _with_weights(score, trained, model)
    total, loads = 0.0, torch.zeros(model.layers, model.experts, device=windows.device)
    for part in windows.split(batch):
        rows = torch.arange(batch if model.axis else len(part), device=windows.device)
        nats, load = scored((part[rows % len(part)], rows < len(part)))
        total += float(nats)
        loads += load
    return total / len(windows) / math.log(2), loads / loads.sum(-1, keepdim=True)


@torch.no_grad()
def sample(trained: Trained, model: Model, prompt: Tensor, key: Tensor, length: int = 200) -> str:
    """Continue the bytes ``prompt``, looking back as far as it is long. All ranks make the call."""
    model = _laid_out(model, trained.mesh)

    def next_logits(params: Params, memory: list[Params], tokens: Tensor) -> Tensor:
        copies = _own_rows(tokens.expand(model.ranks.batch_ranks, -1), model)
        with _mixed_precision(tokens):
            logits = apply(params, memory, copies, model, measure=lambda _: ())[0][:, -1]
        return (pm.unshard(logits, model.axis.axes, dim=0) if model.axis else logits)[0]

    tokens, predict = prompt, _with_weights(next_logits, trained, model)
    for draw in pm.uniform(key, (length, 256), device=prompt.device):
        gumbel = -(-draw.log()).log()
        tokens = torch.cat(
            [tokens, (predict(tokens[-len(prompt) :]) / 0.8 + gumbel).argmax()[None]]
        )
    written = bytes(tokens[len(prompt) :].tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in written)


def _laid_out(model: Model, mesh: Any) -> Model:
    return replace(model, layout=mesh and Layout(**mesh.shape))


def _mapped(f: Callable[..., Any], mesh: Any, given: Any, made: Any) -> Callable[..., Any]:
    return pm.shard_map(f, mesh, in_specs=given, out_specs=made, local=True, check_replicated=False)


def _with_weights(f: Callable[..., Any], trained: Trained, model: Model) -> Callable[[Any], Any]:
    """``f(params, memory, x)`` as a function of ``x``, which all ranks pass whole."""
    if trained.mesh is not None:
        f = _mapped(f, trained.mesh, (specs(model), pm.P(), pm.P()), pm.P())
    return partial(f, trained.params, trained.memory)


def _own_rows(batch: Any, model: Model) -> Any:
    return pm.shard(batch, model.axis.axes, dim=0) if model.axis else batch


def _load(routing: pm.Routing) -> Tensor:
    return pm.routing_stats(routing).load


def _mixed_precision(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda, cache_enabled=False)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
