import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import puremoe as pm
from puremoe import cli
from puremoe.lm import chart, model, text
from puremoe.lm.train import DivergedError, Recipe, fit
from tests.damage import memory_cap

TINY = (
    "--dim=16",
    "--hidden=8",
    "--layers=1",
    "--heads=2",
    "--batch=4",
    "--context=16",
    "--device=cpu",
)
SAMPLE = "Déjà vu, naïve café.\nA second line — with a dash.\n"


def train(tmp_path, *flags):
    (tmp_path / "my text.txt").write_text(SAMPLE * 20, encoding="utf-8")
    cli.main(
        ["train", str(tmp_path / "my text.txt"), "--report", str(tmp_path / "r"), *TINY, *flags]
    )
    return json.loads((tmp_path / "r").read_text())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_hundred_steps_on_the_standard_library_beat_byte_frequencies(tmp_path):
    command = "-m", "puremoe", "train", "--device", "cpu", "--steps", "100", "--report"
    result = subprocess.run(
        [sys.executable, *command, tmp_path / "report.json"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["heldout_bits_per_byte"] < report["unigram_bits_per_byte"] - 0.3
    assert report["backend"] == "cpu" and report["tokens_per_second"] > 0
    assert "100/100" in result.stderr
    assert all(part in result.stdout for part in ("Held-out loss", "Expert load", "Sample:"))


@pytest.mark.parametrize("router", model.ROUTERS)
def test_each_router_learns(router, tmp_path):
    report = train(tmp_path, "--router", router, "--steps", "25")
    assert report["heldout_bits_per_byte"] < report["unigram_bits_per_byte"]


@pytest.mark.parametrize("router", model.ROUTERS)
def test_each_router_is_causal(router):
    lm = model.Model(16, 8, 2, 2, 8, 2, router)
    tokens = torch.randint(256, (1, 12)).repeat(2, 1)
    tokens[1, 7:] += 1
    first, second = (
        model.apply(*model.init(pm.key(0), lm), row[None] % 256, lm, pm.key(1))[0][0]
        for row in tokens
    )
    torch.testing.assert_close(first[:7], second[:7])
    assert not torch.allclose(first[7], second[7])


def test_remat_and_microbatches_train_the_same_model(tmp_path):
    flags = "--steps", "4", "--router", "hash"  # The balance loss depends on the batch; not here.
    plain, lean = train(tmp_path, *flags), train(tmp_path, *flags, "--remat", "--microbatches", "3")
    assert lean["heldout_bits_per_byte"] == pytest.approx(plain["heldout_bits_per_byte"], rel=1e-4)


def test_fp8_learns_as_float32_does(tmp_path):
    flags = [(), ("--precision=fp8",)]
    exact, rounded = (train(tmp_path, "--steps=20", *x)["heldout_bits_per_byte"] for x in flags)
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.02)


def test_your_own_router_is_the_one_that_trains(device):
    push = torch.tensor([0.0, 0, 0, 99], device=device)
    lm = model.Model(16, 8, 2, 2, 4, 1, lambda logits, **_: pm.TopK(1)(logits + push))
    data = torch.tensor(list(SAMPLE.encode()), dtype=torch.uint8, device=device)
    history = fit(lm, Recipe(steps=3, batch=2, context=8, lr=0.01, record=True), data).history
    assert history.loads.tolist() == [[[0, 0, 0, 16]] * 2] * 3


def test_the_plot_shows_the_steps_that_were_taken(tmp_path, capsys):
    picture = tmp_path / "my run.PNG"
    flags = "--plot", str(picture), "--checkpoint", str(tmp_path / "run"), "--microbatches=2"
    train(tmp_path, *flags, "--steps=5", "--stop-at=2")
    with mock.patch.object(chart, "save", wraps=chart.save) as save:
        train(tmp_path, *flags, "--steps=5")
    history, drawn = save.call_args.args[1], picture.read_bytes()
    assert list(history.steps) == [3, 4, 5] and history.loads.shape == (3, 1, 8)
    assert history.bits[-1] < history.bits[0] < 8 and drawn.startswith(b"\x89PNG")
    train(tmp_path, *flags, "--steps=5")
    assert "No step was left" in capsys.readouterr().out and picture.read_bytes() == drawn


def test_a_plot_without_matplotlib_stops_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="puremoe train: plots need matplotlib"):
        train(tmp_path, "--plot", str(tmp_path / "run.png"))
    assert "Training" not in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--router", "biased", "--remat", "--microbatches", "2")])
def test_on_a_gpu(flags, tmp_path):
    report = train(tmp_path, "--device", "cuda", "--steps", "25", *flags)
    assert report["backend"] == "cuda"
    assert report["heldout_bits_per_byte"] < report["unigram_bits_per_byte"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "input.txt' does not exist; name a text file"),
        (b"", [], "input.txt' is empty; name a file"),
        (b"\x89PNG\0\0\0\0", [], "is not text"),
        (b"x" * 99 + b"\0", [], "holds zero bytes"),
        ("Café".encode()[:-1], [], "input.txt' is not valid utf-8 at byte 3 .* --encoding"),
        (b"x" * 99, ["--lr", "nan"], "is nan"),
        (b"x" * 99, ["--seed", "9" * 20], "64-bit integer"),
        (b"short", [], "has 5 bytes, but --context 16 needs 34"),
        (b"x" * 99, ["--top-k", "9"], "k is 9, but there are 8 experts"),
        (b"x" * 99, ["--heads", "3"], "--dim 16 must be a multiple of twice --heads 3"),
        (b"x" * 99, ["--report", "no/such/folder.json"], "cannot be written"),
        (b"x" * 99, ["--plot", "no/such/folder.png"], "--plot no/such/folder.png cannot be"),
        (b"x" * 99, ["--plot", "loss"], "--plot loss must end in .png"),
    ],
)
def test_bad_input_stops_before_training(content, flags, message, tmp_path):
    if content is not None:
        (tmp_path / "input.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        cli.main(["train", str(tmp_path / "input.txt"), *TINY, *flags])


@pytest.mark.parametrize(
    "flags",
    [["--lr=1e4"], ["--lr=1e4", "--checkpoint-every=1"], ["--lr=3"], ["--lr=1e30", "--stop-at=11"]],
    ids=" ".join,
)
def test_a_run_that_diverges_keeps_its_checkpoint(flags, tmp_path):
    run = "--steps=40", f"--checkpoint={tmp_path}/run"
    healthy = train(tmp_path, *run, "--stop-at=10")
    saved = files_in(tmp_path / "run")
    with pytest.raises(SystemExit, match=r"diverged.* Lower --lr"):
        train(tmp_path, *run, *flags)
    assert files_in(tmp_path / "run") == saved
    report = json.loads((tmp_path / "r").read_text(), parse_constant=pytest.fail)
    assert report.pop("diverged_by_step") > 10 and report["heldout_bits_per_byte"] is None
    assert report.keys() == healthy.keys()


def test_a_checkpoint_with_more_in_it_is_refused_with_no_hint_for_programmers(tmp_path):
    train(tmp_path, "--steps=1", flag := f"--checkpoint={tmp_path}/run")
    saved = pm.load(tmp_path / "run")
    saved["run"][0]["more"] = torch.ones(1)
    pm.save(tmp_path / "run", saved)
    with pytest.raises(SystemExit, match=r'\["more"\] is missing, but \S+ has it$'):
        train(tmp_path, "--steps=2", flag)


def test_a_run_that_version_0_1_0_saved_ends_as_it_did_there(tmp_path):
    """It was stopped at step 6, with a held-out loss of 7.04."""
    shutil.copytree(Path(__file__).with_name("run-0.1.0"), tmp_path / "run")
    flags = "--dim=4 --hidden=2 --heads=1 --experts=4 --router=biased --lr=0.03 --steps=12"
    with mock.patch("puremoe.lm.text.random_windows", wraps=text.random_windows) as draws:
        report = train(tmp_path, *flags.split(), f"--checkpoint={tmp_path}/run")
    assert draws.call_count == 1 + 6  # The sample that is tried before a save, and the steps left.
    assert report["heldout_bits_per_byte"] == pytest.approx(6.733017, abs=1e-4)


def test_a_last_update_that_diverges_is_noticed_without_a_checkpoint(tmp_path):
    with pytest.raises(SystemExit, match="diverged: by step 2"):
        train(tmp_path, "--steps=2", "--lr=1e30")


def test_nan_is_not_saved_even_where_the_text_never_reaches(tmp_path):
    def init(key, lm):
        params, memory = model.init(key, lm)
        params["embed"][255] = math.nan
        return params, memory

    recipe = Recipe(steps=1, batch=2, context=8, lr=0.01, checkpoint=tmp_path)
    with mock.patch("puremoe.lm.train.init", init), pytest.raises(DivergedError):
        fit(model.Model(16, 8, 1, 2, 4, 2), recipe, torch.arange(99))
    assert not files_in(tmp_path)


CLASHES = {
    "notes/a.txt --report notes/a.txt": "would replace some of the text",
    "notes --report ./notes/../notes/a.txt": "would replace some of the text",
    "notes/a.txt --report soft.svg": "would replace some of the text",
    "notes --plot hard.svg": "would replace some of the text",
    "notes --report run.svg --plot ./run.svg": "name two files",
    "notes --report run --checkpoint run/first": "in the way of --checkpoint",
    "notes --report ./manifest.json --checkpoint .": "in the way of --checkpoint",
    "notes --report dangling": "cannot be written",
    "notes --report loop": "cannot be written",
    "notes --checkpoint notes/a.txt/x": "--checkpoint notes/a.txt/x cannot be written",
    "notes --checkpoint notes/a.txt": "cannot be written",
    "notes --checkpoint dangling": "cannot be written",
}


@pytest.mark.parametrize("words", CLASHES)
def test_outputs_are_checked_before_training(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("notes")
    Path("notes/a.txt").write_text(SAMPLE * 20, encoding="utf-8")
    os.link("notes/a.txt", "hard.svg")
    for name, target in {"soft.svg": "notes/a.txt", "dangling": "no/such", "loop": "loop"}.items():
        os.symlink(target, name)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit, match=CLASHES[words]):
        cli.main(["train", *words.split(), *TINY, "--steps=1"])
    assert files_in(tmp_path) == before and "Training" not in capsys.readouterr().out


def test_a_resumed_run_does_not_train_on_its_own_checkpoint(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("x" * 1000)
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0\0\0\r")
    for stop in 1, 2:
        flags = f"--checkpoint={tmp_path}/run", f"--stop-at={stop}"
        cli.main(["train", str(tmp_path), *TINY, *flags])
        printed = capsys.readouterr().out
        assert "Training on 900 bytes" in printed
        assert "photo.png" in printed and "safetensors" not in printed


def test_the_encoding_flag_trains_on_the_same_text(tmp_path):
    expected, old = train(tmp_path, "--steps=1"), tmp_path / "a=b.txt"
    old.write_text(SAMPLE * 20, encoding="cp1252")
    flags = "--steps=1", f"--encoding={old}=cp1252", f"--report={tmp_path}/r"
    cli.main(["train", str(old), *TINY, *flags])
    found = json.loads((tmp_path / "r").read_text())
    assert found["heldout_bits_per_byte"] == expected["heldout_bits_per_byte"]


ABSURD = {
    "train --layers 100000000": "the limit of 4,096",
    "train --steps 99999999999999999999": "the limit of 1,000,000,000",
    "train --experts 1000000000": "the limit of 1,048,576",
    "train --microbatches 1000000000": "the limit of 1,048,576",
    "train --dim 1000000": "the limit is 1,024 GiB",
    "train --batch 1000000 --context 100000": "the limit is 1,024 GiB",
    "train --layers 4096 --experts 256": "more than it can give",
    "train --device meta": "cannot use 'meta'",
    "train --encoding rot13": "'rot13' is no encoding",
    "train --encoding absent.txt=cp1252": "'absent.txt' does not exist",
    "helloworld --num_steps 99999999999999999999": "the limit of 1,000,000,000",
    "helloworld --num_local_experts 1000000000": "from -1,048,576 to the limit",
    "helloworld --num_local_experts 1000000": "the limit is 1,024 GiB",
    "helloworld --batch_size 10000": "more than it can give",
    "helloworld --device meta": "cannot use 'meta'",
}


@pytest.mark.parametrize("words", ABSURD)
def test_absurd_flags_are_refused_in_little_memory(words, capsys):
    command, *flags = words.split()
    with memory_cap(), pytest.raises(SystemExit) as stopped:
        cli.main([command, "--device=cpu", *flags])
    assert ABSURD[words] in str(stopped.value) + capsys.readouterr().err


def test_running_out_of_memory_is_said_in_a_line(tmp_path):
    def allocate(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    with mock.patch("puremoe.lm.train.fit", allocate), pytest.raises(SystemExit, match="of memory"):
        train(tmp_path)


def test_the_count_of_parameters_is_that_of_the_tensors():
    lm = model.Model(12, 5, 3, 2, 7, 2)
    params, _ = model.init(pm.key(0), lm)
    assert lm.parameters == sum(x.numel() for x in torch.utils._pytree.tree_leaves(params))


def test_info_says_why_a_backend_does_not_work(capsys):
    cli.main(["info"])
    lines = capsys.readouterr().out.splitlines()
    assert "reference (plain torch): works" in lines
    (cuda,) = (line for line in lines if line.startswith("cuda"))
    assert ("works" if torch.cuda.is_available() else "unavailable, because torch") in cuda
