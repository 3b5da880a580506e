"""Time a donated AdamW step beside torch's fused one and beside a plain copy.

    python -m benchmarks.adam [--device cpu] [--repeats 20]

Times are medians of the wall clock. "Single" is a step that starts on an idle device and is waited
for, so the host's share counts in full; "queued" is a step among ten, as in a training loop. The
floor is the step's bytes at the speed of a large copy.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import puremoe as pm
from puremoe.kernels import backend
from puremoe.kernels.cpu import library

Shapes = dict[str, tuple[int, ...]]
Action = Callable[[], object]


def gpt2(width: int = 768) -> Shapes:
    shapes: Shapes = {"wte": (50257, width), "wpe": (1024, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    block = {"ln_1": (width,), "ln_2": (width,), "qkv": (3 * width, width), "out": (width, width)}
    block |= {"up": (4 * width, width), "down": (width, 4 * width)}
    for layer in range(12):
        for name, shape in block.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[:1]}
    return shapes


def uniform(leaves: int, size: int) -> Shapes:
    return {f"leaf{i}": (size,) for i in range(leaves)}


def random_tree(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}


def milliseconds(
    actions: list[Action], device: torch.device, repeats: int, queued: int = 1
) -> list[float]:
    """The actions take turns, so that a shared machine's noise falls on all."""
    wait = torch.get_device_module(device).synchronize

    def once(action: Action) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(queued):
            action()
        wait()
        return 1e3 * (time.perf_counter() - start) / queued

    turns = [[*map(once, actions)] for _ in range(2 + repeats)]
    return [statistics.median(samples) for samples in zip(*turns[2:], strict=True)]


def copy_speed(device: torch.device, repeats: int) -> float:
    """Bytes read plus bytes written, per millisecond."""
    source = torch.randn(2**30 if device.type == "cuda" else 2**27, device=device)
    target = torch.empty_like(source)
    # A CPU reads a line before writing it. So there the pass is in place, as the step's is.
    copy = source.neg_ if device.type == "cpu" else lambda: target.copy_(source)
    return 2 * source.nbytes / milliseconds([copy], device, repeats)[0]


def our_step(params: dict[str, Tensor], grads: dict[str, Tensor], **options: object) -> Action:
    optimizer = pm.adamw(1e-3, **options)
    state = optimizer.init(params)
    return lambda: optimizer.step(params, grads, state, donate=True)


def torch_step(params: dict[str, Tensor], grads: dict[str, Tensor], clip: bool) -> Action:
    leaves = [p.clone() for p in params.values()]
    for p, g in zip(leaves, grads.values(), strict=True):
        p.grad = g.clone()
    optimizer = torch.optim.AdamW(leaves, lr=1e-3, fused=True)

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        optimizer.step()

    return step


def compare(device: torch.device, repeats: int) -> None:
    timings = {"single": 1}
    if device.type == "cuda":
        timings["queued"] = 10
        trees = {"256 x 2^22": uniform(256, 2**22), "GPT-2": gpt2()}
        trees["2,000 x 4,096"] = uniform(2000, 4096)
        cases = [(name, torch.float32, clip) for clip in (False, True) for name in trees]
        cases.append(("256 x 2^22", torch.bfloat16, False))
    else:
        trees = {"64 x 2^20": uniform(64, 2**20)}
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        cases = [("64 x 2^20", dtype, False) for dtype in dtypes]
        cases.append(("64 x 2^20", torch.float32, True))

    speed = copy_speed(device, repeats)
    print(f"copy: {speed / 1e6:.0f} GB/s; times in ms")
    print("| Tree | Dtype | Clip | Timing | Floor | puremoe | torch | Over floor | Speed-up |")
    print("|---" * 9 + "|")
    for name, dtype, clip in cases:
        params, grads = (random_tree(trees[name], dtype, device) for _ in range(2))
        steps = [
            our_step(params, grads, state_dtype=dtype, max_grad_norm=1.0 if clip else None),
            torch_step(params, grads, clip),
        ]
        # Four reads and three writes; clipping reads the gradients once more.
        floor = (7 + clip) * sum(p.nbytes for p in params.values()) / speed
        labels = (name, str(dtype).removeprefix("torch."), "yes" if clip else "no")
        for timing, queued in timings.items():
            ours, theirs = milliseconds(steps, device, max(repeats // queued, 3), queued)
            figures = (f"{x:.2f}" for x in (floor, ours, theirs, ours / floor, theirs / ours))
            print("|", " | ".join((*labels, timing, *figures)), "|")
        del params, grads, steps


def compare_recipe(device: torch.device, repeats: int) -> None:
    """A step as real runs take it: with a schedule, a decay mask and clipping."""
    shapes: Shapes = {f"leaf{i}": (768, 768) if i % 2 else (768,) for i in range(400)}
    params, grads = (random_tree(shapes, torch.float32, device) for _ in range(2))
    optimizer = pm.adamw(
        pm.cosine_schedule(1e-3, total_steps=1000, warmup_steps=10),
        decay_mask={name: p.ndim > 1 for name, p in params.items()},
        max_grad_norm=1.0,
    )
    state = optimizer.init(params)
    steps = [
        lambda: optimizer.step(params, grads, state, donate=True),
        torch_step(params, grads, True),
    ]
    floor = 8 * sum(p.nbytes for p in params.values()) / copy_speed(device, repeats)
    for timing, queued in ("single", 1), ("queued", 10):
        ours, theirs = milliseconds(steps, device, repeats, queued)
        print(
            f"400 leaves, all options, {timing}: {ours:.2f}; floor {floor:.2f}, torch {theirs:.2f}"
        )


def compare_offload(device: torch.device, repeats: int) -> None:
    """The offloaded step, beside its three stages each on its own."""
    shapes, cpu = uniform(64, 2**22), torch.device("cpu")
    params, grads = (random_tree(shapes, torch.bfloat16, device) for _ in range(2))
    staged = [{name: x.cpu().pin_memory() for name, x in t.items()} for t in (params, grads)]

    def copy(targets: list[dict[str, Tensor]], sources: list[dict[str, Tensor]]) -> Action:
        pairs = [(t[name], s[name]) for t, s in zip(targets, sources, strict=True) for name in t]
        return lambda: [target.copy_(source, non_blocking=True) for target, source in pairs]

    actions = [copy(staged, [params, grads]), our_step(*staged), copy([params], staged[:1])]
    actions.append(our_step(params, grads, offload=True))
    down, update, up, whole = milliseconds(actions, device, repeats)
    print(
        f"offload, 64 x 2^22 bfloat16: {whole:.1f} ms; alone, down {down:.1f}, "
        f"{backend.name(cpu, 'adam')} update {update:.1f}, up {up:.1f}"
    )


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    device = torch.device(args.device)
    build = backend.problem("cpu") or f"{library.best()} build"
    print(f"torch {torch.__version__}; {processor()}, {torch.get_num_threads()} threads; {build}")
    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name(device)}; {backend.name(device)} backend")
    compare(device, args.repeats)
    if device.type == "cuda":
        compare_recipe(device, args.repeats)
        compare_offload(device, args.repeats)


if __name__ == "__main__":
    main()
