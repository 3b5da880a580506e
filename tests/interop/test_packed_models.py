"""Whole 4-bit models on the backend, beside what transformers unpacks from the same files."""

from copy import deepcopy

import pytest
import torch
from torch.func import functional_call, grad, vmap

import puremoe as pm
from tests.interop.blocks import assert_same, edit_json, edit_tensors
from tests.interop.models import VOCABULARY, transformers
from tests.interop.quantised import SCHEMES, folders, raw
from tests.interop.test_backend import Calls

ROUTED = r"\.experts\."
each_scheme = pytest.mark.parametrize("scheme", ["int4", "mxfp4", "gpt-oss"])
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
TOKENS = torch.arange(12).view(2, 6) * 7 % VOCABULARY
INT4 = SCHEMES["int4"][1]


def load(folder, backend="puremoe", **options):
    pm.interop.transformers.register()
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=backend, attn_implementation="eager", **options
    )


def unpacked(folder, scheme, backend="eager"):
    kind = transformers.Mxfp4Config if scheme == "gpt-oss" else transformers.CompressedTensorsConfig
    return load(folder, backend, quantization_config=kind(dequantize=True)).float()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def trainable(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def frozen(model):
    return {name: x.detach() for name, x in model.named_parameters() if not x.requires_grad}


def logits_and_gradients(model, names):
    x = model.get_input_embeddings()(TOKENS)
    out = model(inputs_embeds=x, labels=TOKENS)
    return out.logits, torch.autograd.grad(out.loss, [x, *map(model.get_parameter, names)])


@each_scheme
def test_a_model_runs_packed_and_is_saved_as_it_was(scheme, tmp_path):
    folder, _ = folders(tmp_path, scheme, ROUTED)
    model, oracle = load(folder), unpacked(folder, scheme)
    routed = {name for name in trainable(oracle) if name.endswith("_proj") and ".experts." in name}
    assert routed and trainable(model).keys() == trainable(oracle).keys() - routed
    with Calls() as calls:
        close(*[logits_and_gradients(x, trainable(model)) for x in (model, oracle)])
    assert "stand_ins" in calls.names  # The fused primitive.
    assert_same(*[x.generate(TOKENS, max_new_tokens=3, use_cache=True) for x in (model, oracle)])

    model.save_pretrained(tmp_path / "saved")
    assert raw(tmp_path / "saved") == raw(folder)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for saved in "saved", "stacked":
        assert_same(load(tmp_path / saved).state_dict(), model.state_dict())


@each_scheme
def test_no_unpacked_weight_is_made_in_loading_or_kept_for_the_backward_pass(
    scheme, tmp_path, monkeypatch
):
    folder, plain = folders(tmp_path, scheme, ROUTED)
    size = load(plain).model.layers[1].mlp.experts.down_proj.numel()
    sizes = []

    def note(x):
        sizes.append(x.numel() * x.is_floating_point() * (not x.is_meta))
        return x

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), kwargs=None):
            result = f(*args, **(kwargs or {}))
            return note(result) if isinstance(result, torch.Tensor) else result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Other threads would not be watched.
    with Watch():
        model = load(folder)
    loaded = len(sizes)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(TOKENS)
    assert 0 < loaded < len(sizes) and max(sizes) < size


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_other_packed_weights_are_unpacked_and_plain_experts_stay_plain(scheme, tmp_path):
    which = r"shared_experts|q_a_proj|q_proj|layers\.1\..*\.experts\."
    folder, plain = folders(tmp_path, scheme, which)
    model, oracle = load(folder), load(plain, "eager")
    assert {name.split(".")[2] for name in frozen(model)} == {"1"}
    close(*[logits_and_gradients(x, trainable(model)) for x in (model, oracle)])
    model.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved").state_dict(), model.state_dict())
    if scheme == "int4":  # All of its experts are packed, as transformers' own loading needs.
        close(load(tmp_path / "saved", "eager")(TOKENS).logits, oracle(TOKENS).logits)


def test_one_of_a_layers_weights_may_be_plain(tmp_path):
    folder, plain = folders(tmp_path, "int4", ROUTED + ".*down_proj")
    model, oracle = load(folder), load(plain, "eager")
    assert "model.layers.1.mlp.experts.gate_up_proj" in trainable(model) and frozen(model)
    close(*[logits_and_gradients(x, trainable(model)) for x in (model, oracle)])


def test_the_scales_are_never_cast(tmp_path):
    folder, plain = folders(tmp_path, "int4", "experts")
    model = load(folder)
    before = deepcopy(frozen(model))
    half = load(folder, dtype=torch.bfloat16)
    rounded = load(plain, dtype=torch.bfloat16)
    assert_same(trainable(half), {name: rounded.get_parameter(name) for name in trainable(half)})
    for cast in half, model.to(torch.float16).bfloat16():
        assert_same(frozen(cast), before)
        assert cast(TOKENS).logits.dtype == torch.bfloat16
    moved = frozen(model.to("meta", torch.float16))
    assert all(x.is_meta and x.dtype == before[name].dtype for name, x in moved.items())


@each_scheme
def test_adapters_elsewhere_train(scheme, tmp_path):
    peft = pytest.importorskip("peft")
    folder, _ = folders(tmp_path, scheme, ROUTED)
    results = []
    for model in load(folder), unpacked(folder, scheme):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).train()
        model.gradient_checkpointing_enable()
        model(TOKENS, labels=TOKENS).loss.backward()
        results.append({name: x.grad for name, x in trainable(model).items()})
    assert len(results[0]) == 4
    close(*results)


def test_per_example_gradients_and_recording(tmp_path):
    folder, _ = folders(tmp_path, "gpt-oss")
    model, oracle = load(folder), unpacked(folder, "gpt-oss")
    weights = {name: x.detach() for name, x in trainable(model).items()}

    def loss(weights, tokens):
        return functional_call(model, weights, (tokens[None],)).logits.square().mean()

    actual = vmap(grad(loss), in_dims=(None, 0))(weights, TOKENS)
    oracle(TOKENS[1:]).logits.square().mean().backward()
    close({x: actual[x][1] for x in weights}, {x: oracle.get_parameter(x).grad for x in weights})
    with pm.interop.transformers.record_routing(model) as routings:
        model(TOKENS)
    assert [routing.experts.shape for routing in routings] == [(2, 6, 2)] * 2
    with pytest.raises(ValueError, match="packed experts; pass the model's folder"):
        pm.interop.transformers.load_block(model, 1)


@each_scheme
def test_a_layer_may_be_offloaded(scheme, tmp_path):
    pytest.importorskip("accelerate")
    folder, _ = folders(tmp_path, scheme, ROUTED)
    kept = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"}
    model = load(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert_same(model(TOKENS).logits, load(folder)(TOKENS).logits)


def test_other_loads_are_left_to_transformers(tmp_path):
    folder, plain = folders(tmp_path, "int4", ROUTED)
    theirs, expected = load(folder, "eager"), load(plain).state_dict()
    assert type(theirs.hf_quantizer).__module__.startswith("transformers.")
    assert_same(theirs.state_dict(), expected)
    assert_same(unpacked(folder, "int4", "puremoe").state_dict(), expected)


def test_a_model_with_stored_scales_for_activations_is_not_saved(tmp_path):
    folder, _ = folders(tmp_path, "int4")
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    edit_json(folder / "config.json", quantization_config=INT4 | {"kv_cache_scheme": cache})
    with pytest.raises(ValueError, match="not serializable"):
        load(folder).save_pretrained(tmp_path / "saved")


def with_weights(**changes):
    group = INT4["config_groups"]["group_0"]
    return INT4 | {"config_groups": {"a": group | {"weights": group["weights"] | changes}}}


def without(part):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if part in name]


ONE = "model.layers.1.mlp.experts.3.down_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (INT4 | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized.*dequantize=True"),
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights(group_size=16), "the scales of"),
        (without(f"{ONE}_scale"), f"{ONE} is stored with"),
        (lambda x: x.update({f"{ONE}_g_idx": torch.zeros(32)}), "_g_idx"),
        (without(".experts.3."), "equal experts"),
        (without(".up_proj.weight_"), r"stored as \[12, 32, 32\], but must be \[12, 64, 32\]"),
        (without(".down_proj.weight_"), "no tensors for model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_what_is_unknown_or_incomplete_is_refused(change, message, tmp_path):
    folder, _ = folders(tmp_path, "int4", ROUTED)
    if callable(change):
        edit_tensors(folder, change)
    else:
        edit_json(folder / "config.json", quantization_config=change)
    with pytest.raises(ValueError, match=message):
        load(folder)
