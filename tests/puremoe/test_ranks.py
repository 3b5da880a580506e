"""The commands on several ranks. The pool's ranks stand in for those that torchrun would start."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from puremoe import cli, launch
from puremoe.lm import train
from puremoe.lm.model import Model
from tests.ranks import PATIENCE, on, pool

MODEL = "--dim=16", "--hidden=8", "--layers=1", "--heads=2", "--batch=8", "--context=8", "--steps=6"
HELLO = "--model_dim=8", "--hidden_size=8", "--num_tokens=16", "--batch_size=2", "--dtype=float64"


def command(world, *words):
    """What the command prints, as a rank of two hosts."""
    env = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_WORLD_SIZE": world.size // 2}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()}),
        mock.patch.object(launch, "mesh", lambda device, **sizes: world.mesh(**sizes)),
        mock.patch.object(train, "sample", partial(train.sample, length=2)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        cli.main([*map(str, words), f"--device={world.device}"])
    return printed.getvalue()


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss = (\S+),", printed)]


@pytest.mark.parametrize("experts", [-2, 1, 2])
@on("gloo", "nccl", ranks=2)
def test_helloworld_gives_the_same_losses_in_every_layout(world, experts):
    ways = "data", "model", "adaptive:0"
    flags = [f"--parallel_type={way}" for way in ways] + ["--a2a_ffn_overlap_degree=2", "--use_2dh"]
    common = "helloworld", *HELLO, "--num_steps=3", "--top=1", f"--num_local_experts={experts}"
    first, *others = [losses(command(world, *common, flag)) for flag in flags]
    assert len(set(first)) == (3 if world.rank == 0 else 0)
    assert all(other == pytest.approx(first, abs=1e-7) for other in others)


def test_helloworld_starts_from_the_loss_of_one_device(capsys):
    common = "helloworld", *HELLO, "--num_steps=1"
    cli.main([*common, "--num_local_experts=2", "--device=cpu"])
    printed = pool("gloo", 4).run(command, *common, "--num_local_experts=-2", "--use_2dh")[0]
    assert losses(printed) == pytest.approx(losses(capsys.readouterr().out), abs=1e-7) != []


@on("gloo", ranks=2)
def test_ranks_record_the_history_of_one_device(world):
    run = Model(16, 8, 2, 2, 4, 2), train.Recipe(2, 4, 8, 0.01, record=True), torch.arange(99)
    alone, spread = (train.fit(*run, mesh).history for mesh in (None, world.mesh(dp=1, ep=2)))
    torch.testing.assert_close(spread, alone)


def training(tmp_path, *flags):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog.\n" * 8)
    return ["train", f"{tmp_path}/text", f"--report={tmp_path}/report", *MODEL, *flags]


def bits(tmp_path):
    return json.loads((tmp_path / "report").read_text())["heldout_bits_per_byte"]


@pytest.mark.parametrize(
    "flags",
    [("--router=noisy", "--microbatches=2"), ("--router=biased", "--remat", "--optimizer=muon")],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_run_that_is_resumed_on_other_ranks_ends_as_an_unbroken_one(tmp_path, flags):
    cli.main(training(tmp_path, *flags, "--device=cpu"))
    unbroken = bits(tmp_path)
    words = training(tmp_path, *flags, f"--checkpoint={tmp_path}/run")
    pool("gloo", 2).run(command, *words, "--stop-at=2")
    assert bits(tmp_path) > unbroken + 0.1
    pool("gloo", 4).run(command, *words, "--stop-at=4", "--shard-ranks=2")
    cli.main([*words, "--device=cpu"])
    assert bits(tmp_path) == pytest.approx(unbroken, abs=1e-4)
    with pytest.raises(SystemExit, match=r"was trained with .* --top-k 2.*, not .* --top-k 1"):
        cli.main([*words, "--device=cpu", "--top-k=1"])


def diverge(world, folder):
    mesh, model, data = world.mesh(dp=1, ep=2), Model(16, 8, 1, 2, 4, 2), torch.arange(99)
    train.fit(model, train.Recipe(9, 4, 8, 0.01, checkpoint=folder, stop_at=1), data, mesh)
    saved = (folder / "manifest.json").read_bytes()
    with pytest.raises(train.DivergedError, match="by step 2"):
        train.fit(model, train.Recipe(9, 4, 8, 1e4, checkpoint=folder, stop_at=2), data, mesh)
    assert (folder / "manifest.json").read_bytes() == saved


def test_all_ranks_stop_when_a_run_diverges(tmp_path):
    pool("gloo", 2).run(diverge, tmp_path)


@pytest.mark.slow
def test_torchrun_trains(tmp_path, device):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    words = training(tmp_path, f"--device={device}", f"--checkpoint={tmp_path}/run")
    done = subprocess.run(
        [sys.executable, *launcher, *meeting, "-m", "puremoe", *words],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **loopback},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1 x 2 (data x expert) ranks") == 1 and bits(tmp_path) < 7.9
    assert len(list(tmp_path.glob("run/shards-*/rank-*"))) == 2


def test_layouts_that_cannot_be_are_refused(tmp_path):
    for words, message in [
        (["helloworld", "--num_local_experts=-2"], "must divide the 1 that there are"),
        (["helloworld", "--parallel_type=adaptive:3"], "use one of adaptive:0, adaptive:1, data"),
        (training(tmp_path, "--expert-ranks=2"), "--expert-ranks 2 must divide 1 ranks"),
        (training(tmp_path, "--pipeline-ranks=2"), "--pipeline-ranks 2 must divide 1 ranks"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main([*words, "--device=cpu"])
    for flags, message in [
        ("--pipeline-ranks=2", "--pipeline-ranks 2 must divide --layers 1"),
        (
            "--shard-ranks=2 --expert-ranks=4",
            "divide 2 ranks, which are what the other flags leave",
        ),
        ("--expert-ranks=4 --experts=6", "--expert-ranks 4 must divide --experts 6"),
        ("--shard-ranks=4 --microbatches=4", "--batch 8 must be a multiple of 4 ranks times"),
    ]:
        with mock.patch.dict(os.environ, WORLD_SIZE="4"), pytest.raises(SystemExit, match=message):
            cli.main(training(tmp_path, *flags.split(), "--device=cpu"))
    assert not torch.distributed.is_initialized()
