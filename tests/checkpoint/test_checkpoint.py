"""Saving and loading in one process: what survives, and what a damaged checkpoint says."""

import fcntl
import json
import os
import pickle
import resource
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import puremoe as pm

VERSION_1 = Path(__file__).with_name("version-1")


class Pair(NamedTuple):
    first: torch.Tensor
    second: tuple


def small(value):
    return {"w": torch.full((4, 3), float(value)), "b": torch.arange(5) + value, "step": value}


def assert_holds(folder, value):
    torch.testing.assert_close(pm.load(folder, like=small(0)), small(value), rtol=0, atol=0)


def shards(folder):
    return sorted(folder.glob("shards-*/*.safetensors"))


def test_every_kind_of_leaf_comes_back_bit_for_bit(tmp_path, device):
    base = torch.randn(4, 6, device=device)
    dtypes = [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex128]
    tensors = {
        "dtypes": [base.to(dtype) for dtype in (*dtypes, torch.int16, torch.uint8, torch.bool)],
        "views": [base, base, base.T, base[1:, ::2], base[2:], base[:1].expand(3, 6)],
        "lazy": torch.complex(base, base).conj(),
        "odd": Pair(torch.tensor(torch.nan, device=device), (base[:0], None, ())),
        7: torch.nn.Parameter(base.clone()),
    }
    others = {"numbers": [2**70, -0.1, float("inf"), True], "text": 'é"\n'}
    arrays = [np.arange(6).reshape(2, 3)[::-1], np.float32(1.5)]
    pm.save(tmp_path / "a/b", (tensors, others, arrays))

    blank = {"numbers": [0, 0.0, 0.0, False], "text": ""}
    like = torch.utils._pytree.tree_map_only(torch.Tensor, torch.zeros_like, tensors)
    loaded = pm.load(tmp_path / "a/b", like=(like, blank, [0 * x for x in arrays]))
    torch.testing.assert_close(loaded[0], tensors, rtol=0, atol=0, equal_nan=True)
    assert loaded[1] == others and type(loaded[0]["odd"]) is Pair
    assert loaded[2][0].tolist() == [[3, 4, 5], [0, 1, 2]] and repr(loaded[2][1]) == repr(arrays[1])
    assert not like["views"][0].any()


def test_a_lone_tensor_loads_from_a_meta_template_and_owns_its_memory(tmp_path):
    pm.save(tmp_path, torch.arange(3.0))
    loaded = pm.load(tmp_path, like=torch.empty(3, device="meta"))
    assert [x.tolist() for x in load_file(shards(tmp_path)[0]).values()] == [[0, 1, 2]]
    shards(tmp_path)[0].write_bytes(bytes(shards(tmp_path)[0].stat().st_size))
    assert loaded.tolist() == [0, 1, 2]


def test_settings_and_foreign_arrays_come_back(tmp_path):
    settings = [torch.bfloat16, torch.device("cuda", 1), 1 - 2j, b"\0\xff", Counter({30: 1, 80: 2})]
    arrays = [np.array([1.5, -3e30], ml_dtypes.bfloat16), np.array([1, 2], ">i4")]
    pm.save(tmp_path, (settings, arrays))
    found = pm.load(tmp_path, like=([0] * len(settings), [np.zeros_like(x) for x in arrays]))
    assert repr(found[0]) == repr(settings)
    assert [x.tolist() for x in found[1]] == [x.tolist() for x in arrays]


def tied(w):
    return {"a": w, "b": w, "transposed": w.T, "rows": w[1:], "view": w[:]}


@pytest.mark.parametrize("template", ["tensor", "meta", "array"])
def test_leaves_that_are_tied_in_like_come_back_tied(template, tmp_path, device):
    w = torch.randn(3, 4, device=device)
    pm.save(tmp_path, tied(w) | {"equal": w.clone()})
    blank = {"tensor": 0 * w, "meta": w.to("meta"), "array": np.zeros((3, 4), "f4")}[template]
    loaded = pm.load(tmp_path, like=tied(blank) | {"equal": blank + 1})
    assert loaded["a"] is loaded["b"]
    loaded["a"] += 1
    expected = tied(w + 1) | {"equal": w}
    assert all(loaded[name].tolist() == x.tolist() for name, x in expected.items())


def test_one_template_may_stand_for_leaves_that_differ(tmp_path):
    pm.save(tmp_path, [torch.zeros(2), -torch.zeros(2), torch.ones(2)])
    loaded = pm.load(tmp_path, like=[torch.empty(2)] * 3)
    assert repr([x.tolist() for x in loaded]) == "[[0.0, 0.0], [-0.0, -0.0], [1.0, 1.0]]"


def test_version_1_stays_readable():
    """Four ranks wrote it, with `up` cut by P("ep", "tp", parts={1: 2}). Never write it again."""
    expected = {
        "up": torch.arange(48.0).view(2, 8, 3),
        "state": Pair(torch.arange(4).bfloat16(), (torch.tensor(3), ())),
        "name": "version 1",
    }
    like = {
        "up": torch.zeros(2, 8, 3),
        "state": Pair(torch.zeros(4).bfloat16(), (torch.tensor(0), ())),
        "name": "",
    }
    loaded = pm.load(VERSION_1, like=like)
    assert loaded.pop("name") == expected.pop("name")
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_loading_unpickles_nothing(tmp_path):
    pm.save(tmp_path, small(1))
    seen = []
    with mock.patch.object(pickle, "loads", seen.append), mock.patch("torch.load", seen.append):
        assert_holds(tmp_path, 1)
        size = shards(tmp_path)[0].stat().st_size
        shards(tmp_path)[0].write_bytes(pickle.dumps(1).ljust(size))
        with pytest.raises(ValueError, match=r"rank-0\.safetensors is corrupted"):
            pm.load(tmp_path, like=small(0))
    assert not seen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": torch.zeros(3, 4)}, r'like\["w"\] is float32 \[3, 4\], but .* has float32 \[4, 3\]'),
        ({"b": torch.zeros(5)}, r'like\["b"\] is float32 \[5\], but .* has int64 \[5\]'),
        ({"step": torch.tensor(0)}, r'like\["step"\] is int64 \[\], but .* has a number'),
        ({"extra": 1}, r'has nothing for like\["extra"\]'),
        ({"b": None}, r'like\["b"\] is missing, but .* has it'),
    ],
)
def test_a_mismatch_names_the_leaf(tmp_path, change, message):
    pm.save(tmp_path, small(1))
    with pytest.raises(ValueError, match=message):
        pm.load(tmp_path, like={**small(0), **change})


@pytest.mark.parametrize("which", ["manifest", "shard"])
def test_any_cut_or_flipped_bit_names_the_file(tmp_path, which):
    pm.save(tmp_path, small(1))
    path = tmp_path / "manifest.json" if which == "manifest" else shards(tmp_path)[0]
    good = path.read_bytes().removesuffix(b"\n" * (which == "manifest"))
    for at in range(len(good)):
        for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]:
            path.write_bytes(bad)
            with pytest.raises(ValueError, match=path.name):
                pm.load(tmp_path, like=small(0))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name} is missing"):
        pm.load(tmp_path, like=small(0))


def test_a_manifest_may_be_reformatted_but_not_newer(tmp_path):
    pm.save(tmp_path, small(1))
    path = tmp_path / "manifest.json"
    found = json.loads(path.read_text())
    path.write_text(json.dumps(found, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert_holds(tmp_path, 1)
    path.write_text(json.dumps({**found, "version": 2}))
    with pytest.raises(ValueError, match=r"manifest\.json has format version 2.*newer puremoe"):
        pm.load(tmp_path, like=small(0))


def test_a_refused_save_changes_nothing(tmp_path):
    pm.save(tmp_path, small(1))
    with pytest.raises(TypeError, match=r'tree\["f"\] is a builtin_function'):
        pm.save(tmp_path, {"f": len})
    with pytest.raises(TypeError, match=r"tree\[0\] is a torch.sparse_coo tensor"):
        pm.save(tmp_path, [torch.eye(2).to_sparse()])
    with pytest.raises(TypeError, match=r"tree\[0\] is a MaskedArray"):
        pm.save(tmp_path, [np.ma.array([1, 2], mask=[False, True])])
    with pytest.raises(ValueError, match=r"tree\[0\] is on the meta device"):
        pm.save(tmp_path, [torch.empty(2, device="meta")])
    with pytest.raises(ValueError, match="pass mesh="):
        pm.save(tmp_path, small(2), specs=pm.P("ep"))
    with pytest.raises(RuntimeError, match="outside shard_map"):
        torch.vmap(lambda x: pm.save(tmp_path, x))(torch.ones(2))
    with open(tmp_path / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(RuntimeError, match="another process is saving"):
            pm.save(tmp_path, small(2))
    assert_holds(tmp_path, 1)
    assert len(list(tmp_path.glob("shards-*"))) == 1


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "shards-of-mine").mkdir()
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(FileExistsError, match="choose another folder"):
        pm.save(tmp_path, small(1))
    (tmp_path / "manifest.json").rename(tmp_path / "app.json")
    pm.save(tmp_path, small(1))
    pm.save(tmp_path, small(2))
    assert (tmp_path / "app.json").exists() and (tmp_path / "shards-of-mine").exists()
    assert len(shards(tmp_path)) == 1


def in_a_child(f):
    """The exit code of a forked process that runs `f`."""
    if not (child := os.fork()):
        try:
            os._exit(f() or 0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_save_that_is_killed_at_any_point_leaves_a_whole_checkpoint(tmp_path):
    def save_until(count):
        left = iter(range(count, -1, -1))

        def hook(event, args):  # Python reports every file operation before it happens.
            on_files = event.startswith(("open", "os.", "shutil.", "fcntl.")) and event != "os.kill"
            if on_files and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        pm.save(folder, new)

    folder, new, survivors = tmp_path / "checkpoint", small(2), []
    pm.save(folder, small(1))
    while code := in_a_child(lambda: save_until(len(survivors))):
        assert code == -signal.SIGKILL
        survivors.append(pm.load(folder, like=small(0))["step"])
        assert_holds(folder, survivors[-1])
        pm.save(folder, small(1))
        assert len(list(folder.glob("shards-*"))) == 1
    assert survivors == sorted(survivors) and survivors.count(1) > 5 and survivors.count(2) > 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("room", [100, 400], ids=["shard", "manifest"])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, room):
    def save_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match="too large"):
            pm.save(tmp_path, new)

    pm.save(tmp_path, small(1))
    new = small(2)
    assert 100 < shards(tmp_path)[0].stat().st_size < 400
    assert in_a_child(save_with_little_room) == 0
    assert_holds(tmp_path, 1)
    assert len(list(tmp_path.glob("shards-*"))) == 1


def test_a_checkpoint_can_be_moved(tmp_path):
    pm.save(str(tmp_path / "here"), small(1))
    assert_holds(shutil.move(tmp_path / "here", tmp_path / "there"), 1)
