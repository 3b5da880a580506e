"""A model's folder: which files are touched, faulty ones, and saves that fail or race."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe.checkpoint import disk
from puremoe.interop.transformers import load_block, save_block
from tests.damage import memory_cap, mutated
from tests.interop.blocks import (
    INDEX,
    SMALL_SHARDS,
    assert_same,
    block_of,
    edit_json,
    edit_tensors,
    saved,
)
from tests.interop.models import DIM, FAMILIES, tiny_model


def bytes_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != disk.LOCK}


def shards_of_the_block(folder):
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    return {file for name, file in files.items() if "layers.1.block_sparse_moe" in name}


def test_only_the_blocks_shards_are_read_or_rewritten(tmp_path):
    model = saved(tmp_path, **SMALL_SHARDS)
    others = {file.name for file in tmp_path.glob("*.safetensors")} - shards_of_the_block(tmp_path)
    for name in others:
        (tmp_path / name).write_text("never opened")
    for file in tmp_path.iterdir():
        file.chmod(0o640)
    before, (params, _) = bytes_in(tmp_path), load_block(tmp_path, 1)
    assert_same(params, load_block(model, 1)[0])
    save_block(tmp_path, 1, params)
    assert others and bytes_in(tmp_path) == before
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in before} == {0o640}


def test_a_name_on_the_hub_fetches_only_the_blocks_shards(tmp_path, monkeypatch):
    import huggingface_hub as hub

    commit, cache = "c" * 40, tmp_path / "models--lab--tiny"
    snapshot = cache / "snapshots" / commit
    model = saved(snapshot, **SMALL_SHARDS)
    (cache / "refs").mkdir()
    (cache / "refs" / "v2").write_text(commit)
    fetched, download = set(), hub.hf_hub_download

    def from_the_cache(name, file, **options):
        path = download(name, file, **options, cache_dir=tmp_path, local_files_only=True)
        fetched.add(file)
        return path

    monkeypatch.setattr(hub, "hf_hub_download", from_the_cache)
    params, _ = load_block("lab/tiny", 1, revision="v2")
    assert_same(params, load_block(model, 1)[0])
    assert fetched == {"config.json", INDEX, *shards_of_the_block(snapshot)}
    with pytest.raises(FileNotFoundError, match="save_block: there is no folder lab/tiny"):
        save_block("lab/tiny", 1, params)
    with pytest.raises(FileNotFoundError, match="no folder lab/typo, and the Hub gave no config"):
        load_block("lab/typo", 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    folder = tmp_path / "mon modèle"
    model = saved(folder, **SMALL_SHARDS)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    params, config = load_block(folder, 1)
    assert_same(params, load_block(model, 1)[0])
    assert config == pm.MoEConfig(DIM, 24, 4, pm.TopK(2, normalize=True))


W1 = "model.layers.1.block_sparse_moe.experts.3.w1.weight"


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_tensor(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: value}))


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def indexed(files):
    def shard(folder):
        (folder / "model.safetensors").rename(folder / "shard")
        names = dict.fromkeys(load_file(folder / "shard"), "shard")
        save_file({}, folder / "empty")
        (folder / INDEX).write_text(json.dumps({"weight_map": files and names | files}))

    return shard


FAULTS = {
    "model_type 'llama', has no layer with experts": configured(model_type="llama"),
    "model_type None": configured(model_type=None),
    "quantised with gptq": configured(quantization_config={"quant_method": "gptq"}),
    "quantised with .*load_in_4bit": configured(quantization_config={"load_in_4bit": True}),
    "(?s)invalid: .*num_local_experts": configured(num_local_experts="four"),
    "not supported: .*k is 5, but there are 4 experts": configured(num_experts_per_tok=5),
    "invalid: transformers does not know 'swiglu2'": configured(hidden_act="swiglu2"),
    r"has shape \[24, 16\], but must be \[20, 16\]": configured(intermediate_size=20),
    "experts.3.w1.weight, which its config does not call for": configured(num_local_experts=3),
    "weight_scale_inv, which .* would be ignored": with_tensor(f"{W1}_scale_inv", torch.ones(1)),
    "w1.weight in .* is torch.int8": with_tensor(W1, torch.ones(24, DIM, dtype=torch.int8)),
    "layer 1 of .* has no experts.3.w1.weight": lambda folder: edit_tensors(
        folder, lambda tensors: tensors.pop(W1)
    ),
    "has both .*w1.weight and .*w1.weight": with_tensor(W1.removeprefix("model."), torch.ones(1)),
    "mlp.experts.down_proj, which .* would be ignored": with_tensor(
        "model.layers.1.mlp.experts.down_proj", torch.ones(4, DIM, 24)
    ),
    "safetensors is cut short": cut("model.safetensors", -1),
    "safetensors is cut short, damaged": cut("model.safetensors", 0),
    "config.json is not valid JSON": cut("config.json", 50),
    "config.json holds a list": lambda folder: (folder / "config.json").write_text("[]"),
    "experts is 1,000,000,000, and the limit": configured(num_local_experts=10**9),
    "intermediate_size is 1,000,000,.*, and the limit": configured(intermediate_size=10**30),
    "(?s)invalid: .*hidden_size": configured(hidden_size=1e30),
    "num_hidden_layers is 1,000,000,000": configured(num_hidden_layers=10**9),
    "num_labels is 1,000,000,000": configured(num_labels=10**9),
    "nested more than 32 deep": configured(extra=json.loads("[" * 600 + "]" * 600)),
    "the limit is 16 MiB": lambda folder: os.truncate(folder / "config.json", 2**24 + 1),
    "'../weights', which is no file name": configured(transformers_weights="../weights"),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "has neither model.safetensors nor": lambda folder: (folder / "model.safetensors").unlink(),
    'has no "weight_map"': indexed(None),
    "has no lost": indexed({W1: "lost"}),
    "empty, which lacks it": indexed({W1: "empty"}),
    "'../shard', which is no file name": indexed({W1: "../shard"}),
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("mixtral"))
    return folder


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_folder_is_explained_and_left_alone(message, mixtral, tmp_path):
    folder = Path(shutil.copytree(mixtral, tmp_path / "copy"))
    FAULTS[message](folder)
    before, (params, _) = bytes_in(folder), load_block(mixtral, 1)
    for call in lambda: load_block(folder, 1), lambda: save_block(folder, 1, params):
        with memory_cap(), pytest.raises((ValueError, FileNotFoundError), match=message):
            call()
    assert bytes_in(folder) == before


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mutated_config_gives_a_block_that_runs_or_a_refusal(family, tmp_path):
    saved(tmp_path, family)
    path, draw, outcomes = tmp_path / "config.json", random.Random(family), set()
    settings, (expected, _) = json.loads(path.read_text()), load_block(tmp_path, 1)
    for _ in range(100):
        path.write_text(json.dumps(mutated(settings, draw)))
        try:
            with memory_cap():
                params, config = load_block(tmp_path, 1)
        except ValueError as error:
            assert str(error).startswith("load_block: ") and str(tmp_path) in str(error)
            outcomes.add("refused")
        else:
            assert_same(params, expected)
            assert not pm.moe(params, torch.randn(2, 3, DIM), config)[0].isnan().any()
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


def test_switch_builds_no_more_experts_than_the_files_could_hold(tmp_path):
    saved(tmp_path, "switch_transformers")
    edit_json(tmp_path / "config.json", num_experts=2**16)
    with pytest.raises(ValueError, match=r"65,536 experts, but \d+ tensors"):
        load_block(tmp_path, 1)


@pytest.mark.parametrize("architectures", [None, ["RemoteModel"], ["LlamaForCausalLM"]], ids=str)
def test_the_saved_class_need_not_be_known(architectures, tmp_path):
    model = saved(tmp_path)
    edit_json(tmp_path / "config.json", architectures=architectures, attn_implementation="a/kernel")
    assert_same(load_block(tmp_path, 1)[0], load_block(model, 1)[0])


def test_the_weights_are_those_that_the_config_names(tmp_path):
    chosen = saved(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "chosen.safetensors")
    saved(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="chosen.safetensors")
    theirs = type(chosen).from_pretrained(tmp_path)
    assert_same(load_block(tmp_path, 1)[0], load_block(theirs, 1)[0])
    assert_same(load_block(tmp_path, 1)[0], load_block(chosen, 1)[0])


def test_wrong_arguments_are_explained(mixtral):
    qwen, (params, _) = tiny_model("qwen3_moe"), load_block(mixtral, 1)
    half, huge = tiny_model("mixtral").half(), tree_map(lambda p: 1e6 * p, params)
    calls = {
        r"layer 0 .* is dense or absent; the layers with experts are \[1\]": (load_block, qwen, 0),
        r"the layers with experts are \[0, 1\]": (load_block, mixtral, 2),
        "layer is -1": (load_block, mixtral, -1),
        "is a file; pass the model's folder": (load_block, mixtral / "config.json", 1),
        "there is no folder": (load_block, str(mixtral / "absent"), 1),
        "pass a whole MoE model": (load_block, block_of(qwen), 1),
        "is on the meta device": (save_block, tiny_model("mixtral").to("meta"), 1, params),
        r'params\["router"\]\["weight"\] has shape \[4, 16\]': (save_block, qwen, 1, params),
        r'params\["shared"\] would be ignored': (save_block, mixtral, 1, params | {"shared": {}}),
        "would overflow as torch.float16": (save_block, half, 1, huge),
        "overwritten with NaN": (save_block, mixtral, 1, tree_map(torch.log, params)),
    }
    for message, (f, *args) in calls.items():
        with pytest.raises((ValueError, OSError), match=message):
            f(*args)
    with pytest.raises(ValueError, match="no place for a balancing bias"):
        save_block(mixtral, 1, params, bias=torch.zeros(4))
    with pytest.raises(ValueError, match=r"revision is 'v2', but .* is not on the Hub"):
        load_block(mixtral, 1, revision="v2")
    with pytest.raises(ValueError, match="dtype is 'auto'"):
        load_block(mixtral, 1, dtype="auto")


def test_a_full_disk_leaves_every_shard_as_it_was(tmp_path, monkeypatch):
    saved(tmp_path, **SMALL_SHARDS)
    before, (params, _), room = bytes_in(tmp_path), load_block(tmp_path, 1), [1]

    def save_until_full(*args):
        if not room:
            raise SafetensorError("No space left on device")
        room.pop()
        save_file(*args)

    monkeypatch.setattr("puremoe.interop.transformers.stores.save_file", save_until_full)
    with pytest.raises(OSError, match=r"could not rewrite .* No space left"):
        save_block(tmp_path, 1, tree_map(torch.neg, params))
    assert not room and bytes_in(tmp_path) == before


def test_a_save_that_is_cut_short_between_files_is_never_read_as_whole(tmp_path, monkeypatch):
    saved(tmp_path, **SMALL_SHARDS)
    new, moves = tree_map(torch.neg, load_block(tmp_path, 1)[0]), [Path.replace]
    with monkeypatch.context() as patch:
        patch.setattr(disk, "replace", lambda *paths: moves.pop()(*paths))
        with pytest.raises(IndexError):
            save_block(tmp_path, 1, new)
    monkeypatch.setattr(disk, "attempts", lambda: range(2))
    with pytest.raises(ValueError, match=r"cut short.* move the files in .*\.puremoe-arriving"):
        load_block(tmp_path, 1)
    for file in (tmp_path / ".puremoe-arriving").iterdir():
        file.replace(tmp_path / file.name)
    assert_same(load_block(tmp_path, 1)[0], new)
    save_block(tmp_path, 1, new)


def test_a_load_beside_a_save_does_not_mix_their_files(tmp_path, monkeypatch):
    from puremoe.interop.transformers import stores

    saved(tmp_path, **SMALL_SHARDS)
    new, opened = tree_map(torch.neg, load_block(tmp_path, 1)[0]), []

    def save_before_the_second_file(*args):
        opened.append(args)
        if len(opened) == 2:
            save_block(tmp_path, 1, new)
        return safe_open(*args)

    monkeypatch.setattr(stores, "safe_open", save_before_the_second_file)
    assert_same(load_block(tmp_path, 1)[0], new)


def test_two_layers_of_one_file_can_be_saved_at_once(tmp_path):
    saved(tmp_path)
    blocks = [load_block(tmp_path, layer)[0] for layer in range(2)]
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):
            blocks = tree_map(lambda p: p + 1, blocks)
            list(threads.map(save_block, [tmp_path] * 2, range(2), blocks))
            assert_same([load_block(tmp_path, layer)[0] for layer in range(2)], blocks)
