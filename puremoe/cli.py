"""The ``puremoe`` command."""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

import puremoe as pm
from puremoe import helloworld, launch
from puremoe.kernels import backend
from puremoe.lm import chart, text, train
from puremoe.lm.model import ROUTERS, Model
from puremoe.plot.canvas import require_matplotlib
from puremoe.pure import tree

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


def main(argv: Sequence[str] | None = None) -> None:
    launch.choose_gpu()
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, ImportError, backend.MissingError) as error:
        sys.exit(f"puremoe {args.command}: {error}")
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
    add("--steps", type=_positive, default=300, help="training steps (300)")
    add("--router", choices=ROUTERS, default="top-k", help="how tokens pick experts (top-k)")
    for name, (small, large, meaning) in SIZES.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=_positive, help=f"{meaning} ({small} on a CPU, {large} on a GPU)")
    add("--lr", type=float, help="peak learning rate (0.75 / dim)")
    add("--seed", type=int, default=0)
    add("--remat", action="store_true", help="recompute each block in the backward pass")
    add("--microbatches", type=_positive, default=1, help="cut each step into this many parts")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--checkpoint-every", type=_positive, default=100, metavar="STEPS", help="(100)")
    add("--stop-at", type=_positive, metavar="STEP", help="end early, on the schedule of --steps")
    add(
        "--expert-ranks",
        type=_positive,
        metavar="N",
        help="under torchrun, the ranks that divide the experts (as many as can)",
    )
    add("--report", type=Path, metavar="FILE", help="write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the loss and the experts' load")

    hello = commands.add_parser(
        "helloworld", help="run Tutel's example, and print each step's loss"
    )
    hello.set_defaults(run=_helloworld)
    for field in fields(helloworld.Settings):
        options: dict[str, Any] = {"type": _positive if field.type is int else field.type}
        if field.name == "num_local_experts":
            options["type"] = int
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


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number of at least 1")
    return int(word)


def _device(word: str) -> torch.device:
    try:
        return torch.zeros(1, device=word).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use {word!r}; try cpu ({reason})") from None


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


def _train(args: argparse.Namespace) -> None:
    on_gpu = args.device.type != "cpu"
    size = {name: getattr(args, name) or defaults[on_gpu] for name, defaults in SIZES.items()}
    batch, context = int(size.pop("batch")), int(size.pop("context"))
    model = Model(**size, router=args.router, remat=args.remat)  # type: ignore[arg-type]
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
        record=args.plot is not None,
    )
    for flag, path in ("--report", args.report), ("--plot", args.plot):
        if path and (
            path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK))
        ):
            raise ValueError(f"{flag} {path} cannot be written; name a file in a folder")
    if args.plot:  # Better to fail now than once the training is over.
        require_matplotlib()
        if args.plot.suffix.lower() not in chart.SUFFIXES:
            raise ValueError(f"--plot {args.plot} must end in {' or '.join(chart.SUFFIXES)}")
    data, held_out = text.split(text.read(args.text).to(args.device), context)
    kernels = backend.name(args.device)
    ranks = launch.ranks()
    ep = args.expert_ranks or math.gcd(ranks, model.experts)
    if ranks % ep or model.experts % ep:
        raise ValueError(
            f"--expert-ranks {ep} must divide {ranks} ranks and {model.experts} experts"
        )
    if launch.is_first():
        where = f"{ranks // ep} x {ep} (data x expert) ranks of " * (ranks > 1) + str(args.device)
        print(f"Training on {len(data):,} bytes, on {where} with the {kernels} backend")

    trained = train.fit(model, recipe, data, launch.mesh(args.device, dp=ranks // ep, ep=ep))
    if not launch.is_first():
        return
    windows = text.spaced_windows(held_out, _HELD_OUT_WINDOWS, context)
    bits, loads = train.evaluate(trained, model, windows, batch)
    report: dict[str, Any] = {
        "heldout_bits_per_byte": bits,
        "unigram_bits_per_byte": text.unigram_bits(data, windows[:, 1:]),
        "tokens_per_second": trained.tokens_per_second,
        "backend": kernels,
        "parameters": sum(leaf.numel() for leaf in tree.leaves(trained.params)),
        "expert_load": loads.tolist(),
    }
    if args.report:
        args.report.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{report['parameters']:,} parameters, {trained.tokens_per_second:,.0f} tokens a second")
    unigram = report["unigram_bits_per_byte"]
    print(f"Held-out loss: {bits:.3f} bits a byte (byte frequencies alone: {unigram:.3f})")
    for layer, shares in enumerate(report["expert_load"]):
        print(f"Expert load in block {layer}:", *(f"{share:4.0%}" for share in shares))
    if trained.history:
        chart.save(args.plot, trained.history, bits, unigram)
        print(f"Drew the loss and the load in {args.plot}")
    elif args.plot:
        print(f"No step was left to take, so {args.plot} was not written")
    written = train.sample(trained, model, windows[0, :-1], pm.key(args.seed))
    encoding = sys.stdout.encoding or "utf-8"
    print("Sample:", written.encode(encoding, errors="replace").decode(encoding), sep="\n")
