"""The command's four kinds of parallelism, alone and together, and what ``plan`` says of them."""

import os
from itertools import combinations
from unittest import mock

import optree
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import puremoe as pm
from benchmarks.parallel import bytes_sent
from puremoe import cli
from puremoe.kernels.runtime import communication
from puremoe.lm import planning, saving, train
from puremoe.lm.layout import Layout, divide
from puremoe.lm.model import Model
from tests.ranks import Pool, on, pool
from tests.transforms.recording import recorded

DATA = torch.arange(999) * 7 % 41
KINDS = [*combinations(Layout._fields, 2), Layout._fields]
ON_FOUR = [Layout(pp=2, fs=2), Layout(pp=2, ep=2), Layout(fs=2, ep=2)]


def tiny(router="top-k", layers=2):
    return Model(8, 4, layers, 2, 4, 2, router)


def recipe(steps=3, **options):
    return train.Recipe(steps, 16, 4, 0.02, microbatches=2, record=True, quiet=True, **options)


def listed(params):
    blocks = params["blocks"]
    if isinstance(blocks, dict):
        blocks = [optree.tree_map(lambda x, i=i: x[i], blocks) for i in range(len(blocks["qkv"]))]
    return {**params, "blocks": blocks}


@pytest.mark.parametrize(
    ("kinds", "router"),
    list(
        zip(KINDS, ["noisy", "hash", "biased", "replay", "top-k", "grouped", "noisy"], strict=True)
    ),
    ids=str,
)
def test_each_pair_and_all_four_give_one_devices_loss_and_gradients(kinds, router):
    """A step of plain descent at a rate of 1 moves each parameter by its gradient."""
    key, windows = pm.key(0), DATA[: 16 * 5].view(16, 5)

    def first_step(mesh):
        run, _, step, _ = train.start(tiny(router, 4), recipe(), pm.sgd(1.0), key, mesh)
        before = optree.tree_map(torch.clone, listed(run[0]))
        params, _, memory, measured = step(*run, windows, key)
        return before, optree.tree_map(torch.sub, before, listed(params)), memory, measured

    with sdpa_kernel(SDPBackend.MATH):  # The fused attention has no rule for vmap on a CPU.
        found = first_step(pm.simulated_mesh(**Layout(**dict.fromkeys(kinds, 2)).sizes))
    expected = first_step(None)
    assert_close(found[0], expected[0], rtol=0, atol=0)
    assert_close(found[1:], expected[1:], rtol=1e-4, atol=1e-6)


def resume(world, folder, layout, stop):
    """The steps up to ``stop``, what the model then does, and how much of it this process has."""
    model, run = tiny("biased"), recipe(5, checkpoint=folder, stop_at=stop, optimizer="muon")
    trained = train.fit(model, run, DATA, world and world.mesh(**layout.sizes))
    windows = DATA[: 19 * 5].view(19, 5)  # The second batch of them is far from full.
    bits, loads = train.evaluate(trained, model, windows, 16)
    written = train.sample(trained, model, DATA[:4], pm.key(0), 1)
    size = sum(x.numel() for x in optree.tree_leaves(trained.params["blocks"]))
    last = [column[-1].tolist() for column in trained.history[1:]]
    return (last, bits, loads.tolist(), [*map(ord, written)]), size


def test_four_ranks_follow_one_process_and_resume_under_any_layout(tmp_path):
    """From a list of blocks to a stack, to another stack, and back."""
    for stop, layout in enumerate([None, *ON_FOUR, None], 1):
        args = tmp_path / "moved", layout, stop
        everyone = pool("gloo", 4).run(resume, *args) if layout else [resume(None, *args)]
        expected, whole = resume(None, None, None, stop)
        for found, size in everyone:
            assert_close(found, expected, rtol=1e-5, atol=1e-5)
            assert size < 0.4 * whole or not layout


def test_a_pipeline_refuses_the_checkpoint_of_a_deeper_model(tmp_path):
    train.fit(tiny(layers=4), recipe(1, checkpoint=tmp_path), DATA)
    with pytest.raises(ValueError, match="was trained with --layers 4, not 2"):
        train.fit(tiny(), recipe(2, checkpoint=tmp_path), DATA, pm.simulated_mesh(pp=2, dp=1, ep=1))


def lose_a_rank(world, folder):
    """The last rank dies in the step after the first save."""
    save = saving.save

    def save_and_doom(*args):
        save(*args)
        if world.rank == 3:
            mock.patch.object(communication.Channel, "permute", lambda *_: os._exit(9)).start()

    run = recipe(3, checkpoint=folder, checkpoint_every=1)
    with mock.patch.object(saving, "save", save_and_doom), pytest.raises(RuntimeError) as caught:
        try:
            train.fit(tiny(), run, DATA, mesh := world.mesh(**Layout(pp=2, fs=2).sizes))
        finally:
            mesh.close()  # As the end of the process would, for the ranks that wait for this one.
    return "has died" in str(caught.value.__notes__)


def test_a_killed_rank_raises_on_the_others_and_loses_no_checkpoint(tmp_path):
    assert Pool("gloo", 4).run(lose_a_rank, tmp_path, may_die=[3]) == [True, True, True, None]
    resumed = train.fit(tiny(), recipe(3, checkpoint=tmp_path), DATA).history
    assert resumed.steps == range(2, 4)
    assert_close(resumed.bits, train.fit(tiny(), recipe(3), DATA).history.bits[1:])


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("gloo", Layout(fs=2)),
        *[
            pytest.param("nccl", Layout(**{axis: 2}), marks=pytest.mark.gpu)
            for axis in Layout._fields
        ],
    ],
    ids=str,
)
def test_ranks_capture_their_step_once(backend, layout):
    pool(backend, 2).run(capture, layout)


def capture(world, layout):
    model = Model(64, 288, 2, 2, 4, 2)  # Its shards are large enough to be gathered ahead.
    run = model, train.Recipe(2, 2, 4, 0.01, record=True, quiet=True), DATA.to(world.device)
    mesh = world.mesh(**layout.sizes)
    with mock.patch.object(pm, "cuda_graph", lambda f, donate: f):
        eager = train.fit(*run, mesh).history
    with recorded(world.device) as recorder:
        assert_close(train.fit(*run, mesh).history[1:], eager[1:])
    assert (recorder.captures, recorder.replays) == (1, 2)


@pytest.mark.parametrize("layout", ON_FOUR[1:], ids=str)
@on("gloo")
def test_plan_knows_the_bytes_that_a_step_sends(world, layout):
    model, run = Model(32, 16, 2, 2, 8, 2), train.Recipe(1, 16, 32, 0.01, microbatches=2)
    held, _, step, _ = train.start(
        model, run, pm.adamw(0.01), pm.key(0), world.mesh(**layout.sizes)
    )
    with bytes_sent() as sent:
        step(*held, torch.randint(256, (16, 33)), pm.key(0))
    torch.distributed.all_reduce(total := torch.tensor(sum(sent)))
    estimate = planning.Estimate(planning.Job(model, 16, 32, 2, False), layout)
    assert estimate.sent == pytest.approx(float(total) / 4, rel=0.1)


def planned(capsys, *flags):
    cli.main(["plan", "--devices=8", "--dim=3072", "--hidden=2048", "--layers=24", *flags])
    lines = capsys.readouterr().out.splitlines()
    return [line.replace(",", "").split() for line in lines[2:-1]], lines[-1]


def test_plan_puts_the_quickest_layout_that_fits_first(capsys):
    rows, advice = planned(capsys, "--microbatches=4", "--memory=40")
    fitting = [row for row in rows if float(row[4]) <= 40]
    assert len(rows) == 20 > len(fitting) > 1 and rows[: len(fitting)] == fitting
    assert sorted(fitting, key=lambda row: float(row[7])) == fitting
    assert all(row[6] == f"{(int(row[0]) - 1) / (int(row[0]) + 3):.0%}" for row in rows)
    pp, dp, fs, ep = map(int, rows[0][:4])
    assert divide(8, 16, *map(int, advice.split()[-5::2])) == Layout(pp, dp, fs, ep)
    assert planned(capsys, "--memory=1")[1].startswith("None fits")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices=7", "no layout of 7 devices divides --batch 32"),
        ("--devices=9999999", "the limit of 1,048,576"),
        ("--devices=2 --bandwidth=nan", "'nan' is not a number from"),
    ],
)
def test_plan_refuses_what_cannot_be(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["plan", *flags.split()])
    assert message in str(stopped.value) + capsys.readouterr().err
