"""Manifests that have a valid checksum, but are wrong."""

import json
import os
import random
import shutil
import zlib

import numpy as np
import pytest
import torch

import puremoe as pm
from puremoe.pure import tree
from puremoe.pure.routers.steered import Steered
from tests.checkpoint.test_checkpoint import VERSION_1, Pair
from tests.damage import memory_cap, mutated

TENSORS = {
    "up": torch.arange(48.0).view(2, 8, 3),
    "state": Pair(torch.arange(4).bfloat16(), (torch.tensor(3), ())),
}
LIKE = {**TENSORS, "name": ""}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def contents_of(folder):
    return json.loads((folder / "manifest.json").read_text())["contents"]


def rewrite(folder, contents):
    checksum = zlib.crc32(json.dumps(contents, sort_keys=True).encode())
    heading = {"format": "puremoe checkpoint", "version": 1, "checksum": checksum}
    (folder / "manifest.json").write_text(json.dumps({**heading, "contents": contents}))


EDITS = {
    "one in another's place": lambda pieces: [pieces[0], *pieces[:-1]],
    "one too many": lambda pieces: [*pieces, pieces[0]],
    "one too few": lambda pieces: pieces[1:],
    "one moved": lambda pieces: [{**pieces[0], "start": [0, 1, 0]}, *pieces[1:]],
    "none": lambda pieces: [],
}


@pytest.mark.parametrize("edit", EDITS)
def test_pieces_must_fill_their_tensor_exactly_once(edit, folder):
    contents = contents_of(folder)
    leaf = contents["leaves"]['["up"]']
    leaf["pieces"] = EDITS[edit](leaf["pieces"])
    rewrite(folder, contents)
    with pytest.raises(ValueError, match=r'manifest\.json .* pieces of tree\["up"\] overlap'):
        pm.load(folder, like=LIKE)


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_manifest_gives_the_saved_tensors_or_a_refusal(seed, folder):
    draw, contents, outcomes = random.Random(seed), contents_of(folder), []
    for _ in range(200):
        rewrite(folder, mutated(contents, draw))
        try:
            with memory_cap():
                loaded = pm.load(folder, like=LIKE)
        except (ValueError, FileNotFoundError) as error:
            assert str(error).startswith("load: ") and str(folder) in str(error)
            outcomes.append("refused")
        else:
            del loaded["name"]  # Another string would be as valid.
            torch.testing.assert_close(loaded, TENSORS, rtol=0, atol=0)
            outcomes.append("loaded")
    assert set(outcomes) == {"refused", "loaded"}


def test_a_mutated_outline_gives_the_saved_tensors_or_a_refusal(tmp_path):
    w = torch.arange(6.0).view(2, 3)
    config = pm.MoEConfig(8, 16, 4, Steered(pm.TopK(2), torch.ones(4)), capacity=pm.Capacity(1.0))
    tensors = {"a": [w, w.T, None], "b": Pair(w, (np.arange(3),)), "c": pm.adam(0.1).init(w[0])}
    pm.save(tmp_path, (tensors, config))
    draw, contents, outcomes = random.Random(0), contents_of(tmp_path), set()
    for _ in range(500):
        rewrite(tmp_path, mutated(contents, draw))
        try:
            with memory_cap():
                loaded = tree.leaves(pm.load(tmp_path)[0])
        except (ValueError, FileNotFoundError) as error:
            assert str(error).startswith("load: ") and str(tmp_path) in str(error)
            outcomes.add("refused")
        else:
            assert [x.tolist() for x in loaded] == [x.tolist() for x in tree.leaves(tensors)]
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


@pytest.mark.parametrize("size", [10**3, 10**15], ids=["true size", "false size"])
def test_a_shape_that_no_file_could_hold_is_refused_before_it_is_made(size, tmp_path):
    pm.save(tmp_path, np.zeros(3))
    contents = contents_of(tmp_path)
    leaf = contents["leaves"][""]
    leaf["shape"] = leaf["pieces"][0]["shape"] = [10**14]
    rewrite(tmp_path, contents | {"files": dict.fromkeys(contents["files"], size)})
    with memory_cap(), pytest.raises(ValueError, match=r"larger than its file|truncated"):
        pm.load(tmp_path)


def test_a_manifest_cannot_name_another_class(tmp_path):
    pm.save(tmp_path, pm.TopK(2))
    contents = contents_of(tmp_path)
    contents["leaves"][""]["value"] = {"class": "print", "fields": {}}
    rewrite(tmp_path, contents)
    with pytest.raises(ValueError, match="no value that this puremoe writes"):
        pm.load(tmp_path)


@pytest.mark.parametrize("depth", [40, 600, 1_000_000])
def test_nesting_has_a_limit(depth, folder):
    path = folder / "manifest.json"
    path.write_text(f'{{"a": {"[" * depth}{"]" * depth}, {path.read_text()[1:]}')
    with memory_cap(), pytest.raises(ValueError, match="nested more than 32 deep"):
        pm.load(folder, like=LIKE)


def test_size_has_a_limit(folder):
    os.truncate(folder / "manifest.json", 2**33)
    with memory_cap(), pytest.raises(ValueError, match="the limit is 1,024 MiB"):
        pm.load(folder, like=LIKE)


def test_a_manifest_past_the_limit_is_never_written(folder, monkeypatch):
    monkeypatch.setattr("puremoe.checkpoint.manifest.LARGEST", 10_000)
    with pytest.raises(ValueError, match="the manifest would have"):
        pm.save(folder, "x" * 10_000)
    assert pm.load(folder, like=LIKE)["name"] == "version 1"
