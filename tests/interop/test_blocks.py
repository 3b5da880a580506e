"""Loading and saving blocks, beside the models that transformers made and saved."""

import json
import os
import pickle
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.checkpoint import disk
from puremoe.interop.transformers import load_block, save_block
from tests.damage import memory_cap, mutated
from tests.helpers import output_and_gradients, randn
from tests.interop.models import DIM, FAMILIES, HOOKED, tiny_model, transformers

SMALL_SHARDS = {"max_shard_size": "4KB"}
FORMS = {"single": {}, "sharded": SMALL_SHARDS, "as in memory": {"save_original_format": False}}
INDEX = "model.safetensors.index.json"

NEEDS_A_NEW_ORACLE = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="older transformers may ignore Switch's capacity and GPT-OSS's swiglu settings",
)
VARIANTS = [
    *[(family, {}) for family in HOOKED],
    (
        "switch_transformers",
        {"router_bias": True, "dense_act_fn": "gelu_new", "expert_capacity": 7},
    ),
    pytest.param("switch_transformers", {}, marks=NEEDS_A_NEW_ORACLE),
    ("mixtral", {"num_experts_per_tok": 1, "hidden_act": "gelu_new"}),
    ("qwen3_moe", {"norm_topk_prob": False, "hidden_act": "gelu"}),
    ("olmoe", {"norm_topk_prob": True}),
    ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 0, "routed_scaling_factor": 1.5}),
    pytest.param("gpt_oss", {"swiglu_limit": 1.0, "swiglu_alpha": 1.2}, marks=NEEDS_A_NEW_ORACLE),
]


def block_of(model, decoder=False):
    if model.config.is_encoder_decoder:
        return (model.decoder if decoder else model.encoder).block[1].layer[-1].mlp
    layer = model.model.layers[1]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {(file.name, name): x for file in files for name, x in load_file(file).items()}


def bytes_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != disk.LOCK}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def saved(folder, family="mixtral", **form):
    model = tiny_model(family)
    model.save_pretrained(folder, **form)
    return model


def check_against(model, params, config, decoder=False):
    """The output and all gradients. Theirs come to our layout by loading them as if weights."""
    block, x = block_of(model.double(), decoder), randn(3, 7, DIM)
    ours = output_and_gradients(lambda p, x: pm.moe(p, x, config)[0], params, x, of=x.cos())
    y = block(x.requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    y.backward(x.detach().cos())
    for p in block.parameters():
        p.data = torch.zeros_like(p) if p.grad is None else p.grad
    grads, _ = load_block(model, 1, decoder=decoder, dtype=torch.float64)
    for actual, expected in zip(ours, [y, *tree_leaves(grads), x.grad], strict=True):
        # Their routers work in float32, whatever the model's dtype.
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=str)
def test_output_and_gradients_match(family, changes, tmp_path):
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path)
    params, config = load_block(tmp_path, 1, dtype=torch.float64)
    check_against(model, params, pickle.loads(pickle.dumps(config)))


@NEEDS_A_NEW_ORACLE
def test_switchs_decoder_and_its_capacity_for_each_sequence(tmp_path):
    model = saved(tmp_path, "switch_transformers")
    params, config = load_block(tmp_path, 1, decoder=True, dtype=torch.float64)
    for length in 5, 11:
        kept = pm.moe(params, randn(DIM).expand(3, length, DIM), config)[1].kept
        assert kept[..., 0].tolist() == [[True] * 2 + [False] * (length - 2)] * 3
    check_against(model, params, config, decoder=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_writing_back_gives_the_same_tensors(family, form, tmp_path):
    model = saved(tmp_path, family, **FORMS[form])
    assert (tmp_path / INDEX).exists() == (form == "sharded")
    before, (params, _) = tensors_in(tmp_path), load_block(str(tmp_path), 1)
    assert_same(params, load_block(model, 1)[0])

    save_block(tmp_path, 1, tree_map(torch.neg, params))
    reloaded = type(model).from_pretrained(tmp_path)
    for p in block_of(model).parameters():
        p.data.neg_()
    assert_same(reloaded.state_dict(), model.state_dict())

    save_block(tmp_path, 1, params)
    assert_same(tensors_in(tmp_path), before)


@pytest.mark.parametrize("family", FAMILIES)
def test_writing_into_a_model(family):
    source, target = tiny_model(family), tiny_model(family)
    params, config = load_block(source, 1)
    bias = getattr(config.router, "bias", None)
    save_block(target, 1, tree_map(torch.Tensor.requires_grad_, params), bias=bias)
    tree_map(lambda p: p.detach().zero_(), params)  # Neither model shares their memory.
    assert_same(block_of(target).state_dict(), block_of(source).state_dict())
    assert all(p.any() for p in block_of(target).parameters())


EDITS = [
    *[(family, "top_k", 4) for family in HOOKED],
    *[(family, "act_fn", torch.nn.Tanh()) for family in HOOKED if family != "gpt_oss"],
    ("qwen3_moe", "norm_topk_prob", False),
    ("deepseek_v3", "routed_scaling_factor", 0.5),
    ("deepseek_v3", "topk_group", 1),
    pytest.param("deepseek_v3", "num_group", 2, marks=NEEDS_A_NEW_ORACLE),
    ("gpt_oss", "alpha", 0.5),
    ("gpt_oss", "limit", 0.5),
    pytest.param("switch_transformers", "act", torch.nn.Tanh(), marks=NEEDS_A_NEW_ORACLE),
    pytest.param("switch_transformers", "expert_capacity", 1, marks=NEEDS_A_NEW_ORACLE),
]


@pytest.mark.parametrize(("family", "name", "value"), EDITS, ids=str)
def test_a_live_block_has_the_settings_of_its_modules(family, name, value):
    model = tiny_model(family)
    holders = [module for module in block_of(model).modules() if hasattr(module, name)]
    for module in holders:
        setattr(module, name, value)
    assert holders
    check_against(model, *load_block(model, 1, dtype=torch.float64))


def test_settings_that_a_live_block_does_not_read_are_ignored():
    model = tiny_model("mixtral")
    model.config.num_experts_per_tok, model.config.hidden_act, block_of(model).top_k = 1, "relu", 3
    params, config = load_block(model, 1, dtype=torch.float64)
    assert config.activation == "swiglu"
    check_against(model, params, config)


def test_experts_with_different_activations_are_refused():
    model = tiny_model("deepseek_v3")
    block_of(model).shared_experts.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match=r"one activation, but have .* and Tanh"):
        load_block(model, 1)


def test_a_wrapped_model_is_not_called_dense():
    model = tiny_model("mixtral")
    wrapper = torch.nn.ModuleDict({"base_model": torch.nn.ModuleDict({"model": model})})
    wrapper.config = model.config
    with pytest.raises(ValueError, match="wrapped or has adapters"):
        load_block(wrapper, 1)


def test_a_model_without_a_head(tmp_path):
    model = tiny_model("olmoe")
    model.model.save_pretrained(tmp_path)
    assert_same(load_block(tmp_path, 1)[0], load_block(model, 1)[0])


def test_dtypes_and_the_balancing_bias(tmp_path, device):
    model = saved(tmp_path, "deepseek_v3")
    params, config = load_block(tmp_path, 1, dtype=torch.bfloat16, device=device)
    assert {(p.dtype, p.device.type) for p in tree_leaves(params)} == {
        (torch.bfloat16, device.type)
    }
    assert_same(config.router.bias.cpu(), block_of(model).gate.e_score_correction_bias)

    bias = torch.zeros(12, device=device).index_fill(0, torch.tensor([3, 4, 5], device=device), 9)
    x = torch.randn(5, DIM).to(device, torch.bfloat16)
    assert pm.moe(params, x, config, bias=bias)[1].experts.unique().tolist() == [3, 4, 5]
    save_block(tmp_path, 1, params, bias=bias)
    written, config = load_block(tmp_path, 1, device=device)
    assert_same((written, config.router.bias), (tree_map(torch.Tensor.float, params), bias))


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


def test_mxfp4_is_read_but_not_written(tmp_path):
    model = tiny_model("gpt_oss", hidden_size=32, intermediate_size=64)
    model.save_pretrained(tmp_path)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantise(tensors):
        for name in "gate_up_proj", "down_proj":
            weight, key = (
                getattr(block_of(model).experts, name),
                f"model.layers.1.mlp.experts.{name}",
            )
            codes = torch.randint(16, weight.mT.shape).unflatten(-1, (-1, 32))
            scales = torch.randint(120, 128, codes.shape[:-1])
            values = magnitudes[codes % 8] * (-1) ** (codes // 8) * 2.0 ** (scales[..., None] - 127)
            weight.data = values.flatten(-2).mT
            del tensors[key]
            tensors[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{key}_scales"] = scales.byte()

    edit_tensors(tmp_path, quantise)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    params, _ = load_block(tmp_path, 1, dtype=torch.float32)
    assert_same(params, load_block(model, 1)[0])
    with pytest.raises(ValueError, match="quantised with mxfp4, which can be read but not written"):
        save_block(tmp_path, 1, params)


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
    "model_type 'llama', which is not supported": configured(model_type="llama"),
    "model_type None": configured(model_type=None),
    "quantised with fp8": configured(quantization_config={"quant_method": "fp8"}),
    "quantised with .*load_in_4bit": configured(quantization_config={"load_in_4bit": True}),
    "(?s)invalid: .*num_local_experts": configured(num_local_experts="four"),
    "invalid: .*k is 5, but there are 4 experts": configured(num_experts_per_tok=5),
    "invalid: .*swiglu2": configured(hidden_act="swiglu2"),
    r"has shape \[24, 16\], but must be \[20, 16\]": configured(intermediate_size=20),
    "experts.3.w1.weight, which its config does not call for": configured(num_local_experts=3),
    "weight_scale_inv, which .* would be ignored": with_tensor(f"{W1}_scale_inv", torch.ones(1)),
    "w1.weight in .* is torch.int8": with_tensor(W1, torch.ones(24, DIM, dtype=torch.int8)),
    f"has no {W1}": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(W1)),
    "safetensors is cut short": cut("model.safetensors", -1),
    "safetensors is cut short, damaged": cut("model.safetensors", 0),
    "config.json is not valid JSON": cut("config.json", 50),
    "config.json holds a list": lambda folder: (folder / "config.json").write_text("[]"),
    "experts is 1,000,000,000, and the limit": configured(num_local_experts=10**9),
    "a width is 1,000,000,.*, and the limit": configured(intermediate_size=10**30),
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
        "has no config; pass a whole model": (load_block, block_of(qwen), 1),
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


def test_a_module_keeps_the_balancing_bias_with_its_weights():
    model, x = tiny_model("deepseek_v3"), randn(1, 20, DIM).float()
    layer, other = (
        pm.interop.nn.MoE(*load_block(m, 1)) for m in (model, tiny_model("deepseek_v3"))
    )
    other.double().float().load_state_dict(layer.state_dict())
    expected = block_of(model).float()(x)
    torch.testing.assert_close(other(x)[0], expected)
    torch.testing.assert_close(pm.moe(other.params, x, other.config)[0], expected)
    exact = other.bias.clone()
    assert_same(other.bfloat16().bias, exact)


def test_modules_made_from_one_config_have_their_own_biases():
    params, config = load_block(tiny_model("deepseek_v3"), 1)
    layers = torch.nn.ModuleList(pm.interop.nn.MoE(params, config) for _ in range(2))
    biases = {f"{i}.bias": torch.randn_like(config.router.bias) for i in range(2)}
    layers.load_state_dict(biases, strict=False)
    assert_same(dict(layers.named_buffers()), biases)


def test_device_zero_is_not_taken_for_no_device():
    model = tiny_model("mixtral")
    if torch.cuda.is_available():
        assert load_block(model, 1, device=0)[0]["experts"]["up"].is_cuda
    elif not torch.accelerator.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            load_block(model, 1, device=0)


def test_a_block_is_found_in_a_compiled_model_and_under_any_head():
    model = tiny_model("qwen3_moe")
    expected = load_block(model, 1)[0]
    answering = transformers.Qwen3MoeForQuestionAnswering(model.config)
    answering.transformer = model.model
    for source in torch.compile(model), answering:
        assert_same(load_block(source, 1)[0], expected)


def test_loading_into_too_narrow_a_dtype_is_refused():
    model = tiny_model("mixtral")
    block_of(model).gate.weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"gate\.weight would overflow as torch\.float16"):
        load_block(model, 1, dtype=torch.float16)
