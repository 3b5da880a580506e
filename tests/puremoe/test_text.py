"""Reading text, and cutting it into windows."""

import codecs
import unicodedata

import pytest
import torch

import puremoe as pm
from puremoe.lm import text
from tests.damage import memory_cap

SAMPLE = "Déjà vu, naïve café.\nA second line — with a dash.\n"
SAVED = {
    "byte-order mark": codecs.BOM_UTF8 + SAMPLE.encode(),
    "CRLF": SAMPLE.replace("\n", "\r\n").encode(),
    "CR": SAMPLE.replace("\n", "\r").encode(),
    "UTF-16": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big end": codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
    "UTF-16, unmarked": SAMPLE.encode("utf-16-le"),
    "accents apart": unicodedata.normalize("NFD", SAMPLE).encode(),
    "UTF-32": SAMPLE.encode("utf-32"),
    "UTF-32, unmarked": SAMPLE.encode("utf-32-be"),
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
    corpus = text.collect([tmp_path])
    assert bytes(corpus.data.tolist()) == b"1\n2" and corpus.binary == [tmp_path / "c.bin"]


AMBIGUOUS = {
    "cut short": ("naïve café".encode()[:-1], "not valid utf-8 at byte 10"),
    "marked and cut short": ("naïve café".encode("utf-8-sig")[:-1], "at byte 13"),
    "one bad byte": (SAMPLE.encode() + b"\xff.", f"at byte {len(SAMPLE.encode())}"),
    "a code page": (SAMPLE.encode("cp1252"), "at byte 1"),
    "unmarked UTF-16": ("Да и нет".encode("utf-16-le"), "holds zero bytes"),
}


@pytest.mark.parametrize("in_a_folder", [False, True])
@pytest.mark.parametrize("form", AMBIGUOUS)
def test_no_encoding_is_guessed(form, in_a_folder, tmp_path):
    content, cause = AMBIGUOUS[form]
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt.*{cause}.*--encoding"):
        text.read([tmp_path if in_a_folder else tmp_path / "a.txt"])


def test_the_nearest_encoding_applies(tmp_path):
    (tmp_path / "old").mkdir()
    files = {"a": ("é", "utf-8-sig"), "old/b": ("é€", "cp1252"), "old/c": ("Да и", "utf-16-le")}
    for name, (words, encoding) in files.items():
        (tmp_path / name).write_text(words, encoding=encoding)
    given = [
        text.Encoding("utf-16-le", tmp_path / "old/../old/c"),
        text.Encoding("cp1252", tmp_path / "old"),
    ]
    expected = "\n".join(words for words, _ in files.values()).encode()
    for encodings in given, [*given, text.Encoding("utf-8")]:
        assert bytes(text.collect([tmp_path], encodings).data.tolist()) == expected


def test_a_vast_binary_file_is_not_read(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**32)
    with memory_cap():
        assert bytes(text.read([tmp_path]).tolist()) == b"words"


def test_unigram_bits():
    train = torch.tensor([97] * 255 + [98], dtype=torch.uint8)  # With one more of each: 256 and 2.
    assert text.unigram_bits(train, torch.tensor([[97, 98]])) == (1 + 8) / 2


def test_a_seed_gives_the_windows_that_stored_runs_were_trained_on(device):
    """Version 0.1.0 drew these starts."""
    positions = torch.arange(3_000_017, dtype=torch.int32, device=device)
    windows = text.random_windows(pm.key(7, device=device), positions, count=4, context=2)
    assert windows.tolist() == [
        [start, start + 1, start + 2] for start in (2250467, 256974, 2385864, 2873576)
    ]


class WithoutFloat64(torch.Tensor):
    """Stands for a tensor on an Apple GPU, until it is moved by `cpu()`."""

    @classmethod
    def __torch_function__(cls, f, types, args=(), kwargs=None):
        result = super().__torch_function__(f, types, args, kwargs)
        if f is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if f.__name__ != "__get__" and isinstance(result, cls):
            assert result.dtype != torch.float64
        return result


def test_no_float64_is_made_on_the_device():
    key, data = pm.key(7), torch.arange(200, dtype=torch.uint8)
    windows = text.random_windows(key, data, 4, 8)
    key_there, data_there = (x.as_subclass(WithoutFloat64) for x in (key, data))
    found = text.random_windows(key_there, data_there, 4, 8)
    assert found.tolist() == windows.tolist() and type(found) is WithoutFloat64
    assert text.unigram_bits(data_there, found) == text.unigram_bits(data, windows)
