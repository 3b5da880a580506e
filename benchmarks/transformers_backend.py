"""Time OLMoE-shaped models on our backend and on transformers' ``grouped_mm``.

``python -m benchmarks.transformers_backend [train] [per-example] [--cpu]``
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from transformers.integrations.moe import ExpertsInterface

import puremoe as pm


class Shape(NamedTuple):
    layers: int
    dim: int
    hidden: int
    experts: int
    k: int
    vocabulary: int
    sequences: int
    length: int


GPU_SHAPES = {
    "train": Shape(6, 2048, 1024, 64, 8, 50304, 4, 4096),  # OLMoE-1B-7B has 16 such layers.
    "per-example": Shape(2, 512, 256, 64, 8, 8192, 64, 128),
}
CPU_SHAPES = dict.fromkeys(GPU_SHAPES, Shape(2, 128, 64, 8, 2, 256, 4, 32))

# Each is a backend's name, and a step that returns a number on which all should agree.
Contenders = dict[str, tuple[str, Callable[[], Tensor]]]


def build(shape: Shape, device: str, attention: str) -> tuple[Any, Tensor]:
    config = transformers.OlmoeConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.dim,
        intermediate_size=shape.hidden,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
        vocab_size=shape.vocabulary,
        num_attention_heads=shape.dim // 128,
        eos_token_id=None,
        use_cache=False,
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
        return model, torch.randint(shape.vocabulary, (shape.sequences, shape.length))


def training(model: Any, tokens: Tensor) -> Contenders:
    # A rate of zero costs the same, and leaves every contender the same weights and routing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return {name: (name, step) for name in ("puremoe", "grouped_mm")}


def per_example(model: Any, tokens: Tensor) -> Contenders:
    params = {name: value.detach() for name, value in model.named_parameters()}
    probe = "model.layers.0.mlp.gate.weight"

    def loss(params: dict[str, Tensor], sequence: Tensor) -> Tensor:
        logits = functional_call(model, params, (sequence[None],)).logits[0]
        return F.cross_entropy(logits[:-1].float(), sequence[1:])

    def mapped() -> Tensor:
        return vmap(grad(loss), (None, 0))(params, tokens)[probe].float().norm()

    def looped() -> Tensor:
        weights = [*model.parameters()]
        losses = (model(row, labels=row).loss for row in tokens.split(1))
        grads = [torch.autograd.grad(each, weights) for each in losses]
        return torch.stack([each[[*params].index(probe)] for each in grads]).float().norm()

    return {
        "puremoe, vmap": ("puremoe", mapped),
        "grouped_mm, vmap": ("grouped_mm", mapped),
        "grouped_mm, loop": ("grouped_mm", looped),
        "no experts, vmap": ("no_experts", mapped),
    }


def no_experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Leaves only the rest of the model, which no backend can shorten. Its results differ."""
    return x * weights[:, :1]


def measure(step: Callable[[], Tensor], device: str) -> tuple[float, str, float]:
    """Median milliseconds of up to 10 runs in a second, peak GiB, and the step's result."""
    result, times = step().item(), []
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    while len(times) < 10 and sum(times) < 1:
        start = time.perf_counter()
        step().item()  # Waits for all the work queued before it.
        times.append(time.perf_counter() - start)
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if device == "cuda" else ""
    return 1e3 * statistics.median(times), peak, result


def compare(task: str, shape: Shape, device: str) -> None:
    # torch's fused attention has no batching rule for its backward pass.
    model, tokens = build(shape, device, "sdpa" if task == "train" else "eager")
    contenders = (training if task == "train" else per_example)(model, tokens)
    print(f"\n{task}: {model.num_parameters() / 1e6:,.0f}M parameters, {shape}")
    print("| Contender | ms | Peak GiB | Loss or gradient norm |\n|---|---|---|---|")
    for name, (backend, step) in contenders.items():
        model.set_experts_implementation(backend)
        try:
            milliseconds, peak, result = measure(step, device)
        except Exception as error:
            row = f"failed: {type(error).__name__}: {str(error)[:200]!r} | |"
        else:
            row = f"{milliseconds:.1f} | {peak} | {result:.4f}"
        print(f"| {name} | {row} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(GPU_SHAPES)}")
    parser.add_argument("--cpu", action="store_true", help="tiny models, even if there is a GPU")
    for field in Shape._fields:
        parser.add_argument(f"--{field}", type=int)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not args.cpu else "cpu"
    shapes = GPU_SHAPES if device == "cuda" else CPU_SHAPES
    changes = {name: size for name in Shape._fields if (size := getattr(args, name))}
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    warnings.filterwarnings("ignore", "There is a performance drop")  # grouped_mm under vmap.
    pm.interop.transformers.register()
    ExpertsInterface.register("no_experts", no_experts)
    for task in args.tasks or shapes:
        compare(task, shapes[task]._replace(**changes), device)


if __name__ == "__main__":
    main()
