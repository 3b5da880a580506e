import codecs
import json
import subprocess
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import pytest
import torch

import puremoe as pm
from puremoe import cli
from puremoe.lm import chart, model, text
from puremoe.lm.train import Recipe, fit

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
    assert report["backend"] == "reference" and report["tokens_per_second"] > 0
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


SAVED = {
    "byte-order mark": codecs.BOM_UTF8 + SAMPLE.encode(),
    "CRLF": SAMPLE.replace("\n", "\r\n").encode(),
    "CR": SAMPLE.replace("\n", "\r").encode(),
    "UTF-16": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big end": codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
    "UTF-16, unmarked": SAMPLE.encode("utf-16-le"),
    "accents apart": unicodedata.normalize("NFD", SAMPLE).encode(),
    "UTF-32": SAMPLE.encode("utf-32"),
    "Windows-1252": SAMPLE.encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "a.txt").write_bytes(SAVED[form])
    assert bytes(text.read([tmp_path / "a.txt"]).tolist()) == SAMPLE.encode()


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    for name, content in {
        "b": b"2",
        "a/z": b"1",
        ".git/x": b"no",
        "c.bin": b"\0\0\1",
        "d": b"",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert bytes(text.read([tmp_path]).tolist()) == b"1\n2"


def test_unigram_bits():
    train = torch.tensor([97] * 255 + [98], dtype=torch.uint8)  # With one more of each: 256 and 2.
    assert text.unigram_bits(train, torch.tensor([[97, 98]])) == (1 + 8) / 2


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "input.txt' does not exist; name a text file"),
        (b"", [], "input.txt' is empty; name a file"),
        (b"\x89PNG\0\0\0\0", [], "is not text"),
        (b"x" * 99 + b"\0", [], "holds zero bytes"),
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


def test_info_says_why_a_backend_does_not_work(capsys):
    cli.main(["info"])
    lines = capsys.readouterr().out.splitlines()
    assert "reference (plain torch): works" in lines
    (cuda,) = (line for line in lines if line.startswith("cuda"))
    assert ("works" if torch.cuda.is_available() else "unavailable, because torch") in cuda
