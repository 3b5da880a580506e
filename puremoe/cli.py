"""The ``puremoe`` command."""

import argparse
import io
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import puremoe as pm
from puremoe import helloworld, launch, limits
from puremoe.kernels import backend
from puremoe.lm import chart, layout, outputs, planning, text, train
from puremoe.lm.model import ROUTERS, Model

SIZES = {  # On a CPU, on a GPU, and what it is.
    "dim": (96, 768, "the model's width"),
    "hidden": (96, 512, "each expert's width"),
    "layers": (2, 8, "blocks"),
    "heads": (4, 12, "attention heads"),
    "experts": (8, 16, "experts in each block"),
    "top_k": (2, 2, "experts for each token"),
    "batch": (16, 32, "sequences in a step"),
    "context": (96, 512, "bytes in a sequence"),
}
_HELD_OUT_WINDOWS = 256
_MOST_NAMED = 10


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample or a path may not suit the terminal.
        sys.stdout.reconfigure(errors="replace")
    launch.choose_gpu()
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, ImportError, backend.MissingError) as error:
        sys.exit(f"puremoe {args.command}: {error}")
    except (MemoryError, RuntimeError) as error:
        if not limits.is_out_of_memory(error):
            raise
        sys.exit(f"puremoe {args.command}: out of memory; lower the sizes, or give less text")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="puremoe", description=pm.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say which backends work here").set_defaults(run=_info)

    lm = commands.add_parser("train", help="train a byte-level MoE language model")
    lm.set_defaults(run=_train)
    add = lm.add_argument
    add(
        "text", nargs="*", type=Path, metavar="TEXT", help="files or folders (Python's own sources)"
    )
    add(
        "--encoding",
        type=_encoding,
        action="append",
        default=[],
        metavar="[PATH=]NAME",
        help="that of all the text, or of one file or folder (UTF-8, UTF-16 or UTF-32)",
    )
    add("--steps", type=_count("steps"), default=300, help="training steps (300)")
    add("--router", choices=ROUTERS, default="top-k", help="how tokens pick experts (top-k)")
    _add_sizes(lm)
    add(
        "--optimizer", choices=("adamw", "muon"), default="adamw", help="muon leaves AdamW the rest"
    )
    add("--precision", choices=("fp8",), help="round the experts' products to 8 bits")
    add("--lr", type=float, help="peak learning rate (0.75 / dim)")
    add("--seed", type=int, default=0)
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--checkpoint-every", type=_count("steps"), default=100, metavar="STEPS", help="(100)")
    add("--stop-at", type=_count("steps"), metavar="STEP", help="end early, on the same schedule")
    for kind, ranks, meaning in (
        ("pipeline", 1, "the blocks (1)"),
        ("shard", 1, "each block's parameters (1)"),
        ("expert", None, "the experts (as many as can)"),
    ):
        words = f"under torchrun, the ranks that divide {meaning}"
        add(f"--{kind}-ranks", type=_count("ranks"), default=ranks, metavar="N", help=words)
    add("--report", type=Path, metavar="FILE", help="write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the loss and the experts' load")

    plan = commands.add_parser("plan", help="compare the ways to lay train out on some devices")
    plan.set_defaults(run=_plan)
    add = plan.add_argument
    add("--devices", type=_count("ranks"), required=True, metavar="N", help="how many there are")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="their kind (cuda)")
    add("--bandwidth", type=_amount, default=50.0, metavar="GB/S", help="that each can send (50)")
    add("--tflops", type=_amount, default=300.0, help="that each sustains (300)")
    add("--memory", type=_amount, default=80.0, metavar="GIB", help="that each has (80)")
    _add_sizes(plan)

    hello = commands.add_parser(
        "helloworld", help="run Tutel's example, and print each step's loss"
    )
    hello.set_defaults(run=_helloworld)
    for field in fields(helloworld.Settings):
        options: dict[str, Any] = {"type": _count(field.name) if field.type is int else field.type}
        if field.name == "num_local_experts":
            options["type"] = _count(field.name, signed=True)
        if field.type is bool:
            options = {"action": "store_true"}
        if field.name == "dtype":
            options["choices"] = "float64", "float32", "float16", "bfloat16"
        hello.add_argument(
            f"--{field.name}", default=field.default, help="(%(default)s)", **options
        )

    for command in lm, hello:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        command.add_argument("--device", type=_device, default=default, help="(the GPU, if any)")
    return parser


def _add_sizes(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    for name, (small, large, meaning) in SIZES.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=_count(name), help=f"{meaning} ({small} on a CPU, {large} on a GPU)")
    add("--remat", action="store_true", help="recompute each block in the backward pass")
    add("--microbatches", type=_count("microbatches"), default=1, help="parts of each step (1)")


def _sizes(args: argparse.Namespace, on_gpu: bool, **options: Any) -> tuple[Model, int, int]:
    """The model, the batch and the context."""
    size: Any = {name: getattr(args, name) or defaults[on_gpu] for name, defaults in SIZES.items()}
    batch, context = size.pop("batch"), size.pop("context")
    return Model(**size, remat=args.remat, **options), batch, context


def _amount(word: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= float(word) <= 1e9:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r:.40} is not a number from 1e-6 to the limit of 1e9")


def _count(name: str, *, signed: bool = False) -> Callable[[str], int]:
    most = limits.largest(name)
    least = -most if signed else 1

    def parse(word: str) -> int:
        with suppress(ValueError):
            if least <= int(word) <= most:
                return int(word)
        raise argparse.ArgumentTypeError(
            f"{word!r:.40} is not a whole number from {least:,} to the limit of {most:,}"
        )

    return parse


def _encoding(word: str) -> text.Encoding:
    path, _, name = word.rpartition("=")
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding; try utf-8 or cp1252") from None
    if path and not os.path.exists(path):
        raise argparse.ArgumentTypeError(f"{path!r} does not exist")
    return text.Encoding(name, Path(path) if path else None)


def _device(word: str) -> torch.device:
    try:
        zero = torch.zeros(1, device=word)
        zero.cpu()  # The meta device makes tensors, but has no values to give back.
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use {word!r}; try cpu ({reason})") from None
    return zero.device


def _info(_: argparse.Namespace) -> None:
    print(f"torch {torch.__version__}")
    roles = {"reference": "plain torch", "cuda": "GPU kernels", "cpu": "C++ optimizer kernels"}
    for name in backend.NAMES:
        problem = backend.problem(name)
        print(
            f"{name} ({roles[name]}): {f'unavailable, because {problem}' if problem else 'works'}"
        )
    if setting := os.environ.get("PUREMOE_BACKEND"):
        print(f"PUREMOE_BACKEND={setting}")


def _helloworld(args: argparse.Namespace) -> None:
    settings = helloworld.Settings(*(getattr(args, f.name) for f in fields(helloworld.Settings)))
    for step, (loss, seconds) in enumerate(helloworld.run(settings, args.device)):
        if launch.is_first():
            print(f"step {step}: loss = {loss:.7f}, time = {1e3 * seconds:.2f} ms", flush=True)


def _plan(args: argparse.Namespace) -> None:
    on_gpu = args.device != "cpu"
    model, batch, context = _sizes(args, on_gpu)
    job = planning.Job(model, batch, context, args.microbatches, on_gpu)
    devices = planning.Devices(
        args.devices, args.memory * 2**30, args.bandwidth * 1e9, args.tflops * 1e12
    )
    print(*planning.table(job, devices), sep="\n")


def _train(args: argparse.Namespace) -> None:
    options = {"router": args.router, "precision": args.precision}
    model, batch, context = _sizes(args, args.device.type != "cpu", **options)
    lr = 0.75 / model.dim if args.lr is None else args.lr
    recipe = train.Recipe(
        args.steps,
        batch,
        context,
        lr,
        args.seed,
        args.microbatches,
        args.checkpoint,
        args.checkpoint_every,
        args.stop_at,
        optimizer=args.optimizer,
        record=args.plot is not None,
    )
    flags = args.pipeline_ranks, args.shard_ranks, args.expert_ranks
    ranks = layout.divide(launch.ranks(), model.experts, *flags)
    if problem := ranks.problem(model.layers, model.experts, batch, args.microbatches):
        raise ValueError(problem)
    tokens = math.ceil(batch / args.microbatches) * context
    limits.require_memory(replace(model, layout=ranks).least_memory(tokens), args.device)
    data, held_out = text.split(_read_text(args).to(args.device), context)
    kernels = backend.name(args.device)
    if launch.is_first():
        where = f"{ranks} ranks of " * (ranks.size > 1) + str(args.device)
        print(f"Training on {len(data):,} bytes, on {where} with the {kernels} backend")

    windows = text.spaced_windows(held_out, _HELD_OUT_WINDOWS, context)
    unigram = text.unigram_bits(data, windows[:, 1:])
    report: dict[str, Any] = {
        "heldout_bits_per_byte": None,
        "unigram_bits_per_byte": unigram,
        "tokens_per_second": None,
        "backend": kernels,
        "parameters": model.parameters,
        "expert_load": None,
    }
    try:
        trained = train.fit(model, recipe, data, launch.mesh(args.device, **ranks.sizes))
        bits, loads = train.evaluate(trained, model, windows, batch)
        if not math.isfinite(bits):
            raise train.DivergedError(recipe.last, bits)
    except train.DivergedError as error:
        _write_report(args.report, report | {"diverged_by_step": error.step})
        kept = f" {args.checkpoint} is as its last save left it." if args.checkpoint else ""
        sys.exit(f"puremoe train: {error}.{kept} Lower --lr.")
    report["heldout_bits_per_byte"], report["expert_load"] = bits, loads.tolist()
    report["tokens_per_second"] = trained.tokens_per_second
    _write_report(args.report, report)
    written = train.sample(trained, model, windows[0, :-1], pm.key(args.seed))
    if not launch.is_first():
        return
    print(f"{model.parameters:,} parameters, {trained.tokens_per_second:,.0f} tokens a second")
    print(f"Held-out loss: {bits:.3f} bits a byte (byte frequencies alone: {unigram:.3f})")
    for layer, shares in enumerate(report["expert_load"]):
        print(f"Expert load in block {layer}:", *(f"{share:4.0%}" for share in shares))
    if trained.history:
        chart.save(args.plot, trained.history, bits, unigram)
        print(f"Drew the loss and the load in {args.plot}")
    elif args.plot:
        print(f"No step was left to take, so {args.plot} was not written")
    print("Sample:", written, sep="\n")


def _read_text(args: argparse.Namespace) -> torch.Tensor:
    """The text, once it is known that the outputs can be written and would destroy none of it."""
    corpus = text.collect(args.text, args.encoding, partial(outputs.is_saved, args.checkpoint))
    outputs.check(args.report, args.plot, args.checkpoint, corpus.files)
    if corpus.binary and launch.is_first():
        print("Passed over for holding zero bytes (if one is UTF-16, give its --encoding):")
        print(*(f"  {str(file)!r}" for file in corpus.binary[:_MOST_NAMED]), sep="\n")
        if len(corpus.binary) > _MOST_NAMED:
            print(f"  and {len(corpus.binary) - _MOST_NAMED:,} more")
    return corpus.data


def _write_report(path: Path | None, report: dict[str, Any]) -> None:
    if path and launch.is_first():
        path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
