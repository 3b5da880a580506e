"""Upcycled models, beside the dense ones that they came from."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch

import puremoe as pm
from puremoe.interop.transformers import load_block, upcycle_model
from tests.interop import zoo
from tests.interop.blocks import assert_same
from tests.interop.models import VOCABULARY, transformers

SCALED_ROPE = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
DENSE = {
    "Llama": {"tie_word_embeddings": True, "rope_parameters": SCALED_ROPE, "head_dim": 4},
    "Mistral": {"sliding_window": 3, "hidden_act": "gelu_new"},
    "Qwen2": {"rms_norm_eps": 0.1},
    "Qwen3": {"head_dim": 4, "attention_bias": True, **SLIDING, "max_window_layers": 2},  # In none.
    "Qwen3_5": {"layer_types": ["linear_attention", "full_attention"]},
    "Granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_bias": True},
    "Olmo2": {},
}
TOKENS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


def dense_model(name="Llama", head="ForCausalLM", **changes):
    return zoo.build(name, getattr(transformers, name + head), **DENSE.get(name, {}) | changes)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual(TOKENS)[0], expected(TOKENS)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("sizes", [(4, 2, 1), (4, 1, 1), (12, 6, 3)], ids=str)
@pytest.mark.parametrize("name", DENSE)
def test_the_twin_has_the_same_logits(name, sizes):
    dense, (count, k, split) = dense_model(name), sizes
    twin = upcycle_model(dense, count, k, split=split)
    assert_same_logits(twin, dense)
    assert twin.config._experts_implementation == "puremoe" and not twin.training
    _, config = load_block(twin, 1)
    assert (config.num_experts, config.router.k, config.hidden) == (count, k, 12 // split)


LOAD_WITHOUT_PUREMOE = """
import pathlib, sys
sys.modules["puremoe"] = None
import torch, transformers
root = pathlib.Path(sys.argv[1])
for name, (tokens, logits) in torch.load(root / "expected.pt").items():
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        root / name, output_loading_info=True
    )
    assert not any(report.values()), report
    torch.testing.assert_close(model(tokens).logits, logits, rtol=1e-5, atol=1e-5)
    print(name)
"""


def test_what_is_saved_loads_without_puremoe(tmp_path):
    expected = {}
    for name in DENSE:
        dense = dense_model(name)
        upcycle_model(dense, 6, 3, split=3).save_pretrained(tmp_path / name)
        expected[name] = TOKENS, dense(TOKENS).logits.detach()
    torch.save(expected, tmp_path / "expected.pt")
    command = [sys.executable, "-c", LOAD_WITHOUT_PUREMOE, tmp_path]
    loaded = subprocess.run(command, capture_output=True, text=True)
    assert loaded.stdout.split() == [*DENSE], loaded.stderr


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification", "ForQuestionAnswering"])
def test_other_heads(head):
    dense = dense_model("Qwen3", head)
    assert_same_logits(upcycle_model(dense, 4, 2), dense)


def test_it_generates_as_the_loaded_model_did_but_has_a_name_of_its_own(tmp_path):
    dense_model().save_pretrained(tmp_path)
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    dense.generation_config.update(max_new_tokens=5, eos_token_id=None, repetition_penalty=3.0)
    twin = upcycle_model(dense, 4, 2)
    assert twin.generate(TOKENS).equal(dense.generate(TOKENS))
    assert twin.config._attn_implementation == dense.config._attn_implementation == "sdpa"
    assert not twin.name_or_path  # peft would record it as an adapter's base.


def test_training_keeps_ties_and_leaves_the_dense_model_alone():
    dense = dense_model().train()
    dense.model.layers[0].requires_grad_(False)
    before, state = deepcopy(dense.state_dict()), torch.get_rng_state()
    twin = upcycle_model(dense, 4, 2)
    assert torch.get_rng_state().equal(state) and twin.training
    twin(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(twin.parameters(), lr=1).step()
    assert_same(dense.state_dict(), before)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    frozen, trained = (layer.mlp.experts.down_proj for layer in twin.model.layers)
    assert frozen[0].equal(frozen[1]) and not trained[0].equal(trained[1])


def test_the_key_draws_each_layers_router_and_the_redrawn_units():
    dense = dense_model()
    first, again, other = (
        upcycle_model(dense, 4, 2, redraw=0.25, key=key) for key in (None, pm.key(0), pm.key(1))
    )
    assert_same(first.state_dict(), again.state_dict())
    routers = [layer.mlp.gate.weight for model in (first, other) for layer in model.model.layers]
    assert len(torch.stack(routers).unique(dim=0)) == 4
    is_new = (
        first.model.layers[1].mlp.experts.down_proj != dense.model.layers[1].mlp.down_proj.weight
    )
    assert is_new.any(1).sum(1).tolist() == [3] * 4


def test_sixteen_bits_are_kept_and_a_split_that_could_tie_is_refused():
    dense = dense_model().bfloat16()
    twin = upcycle_model(dense, 4, 2)
    assert {p.dtype for p in twin.parameters()} == {torch.bfloat16}
    assert_same(
        twin.model.layers[0].mlp.experts.down_proj[3], dense.model.layers[0].mlp.down_proj.weight
    )
    with pytest.raises(ValueError, match="can tie"):
        upcycle_model(dense, 4, 2, split=2)


def test_a_hook_that_the_twin_would_lack_is_refused():
    dense = dense_model()
    dense.model.norm.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.raises(ValueError, match=r"model\.norm has a hook"):
        upcycle_model(dense, 4, 2)


def with_another_activation():
    model = dense_model()
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    return model


def with_an_mlp_of_the_users_own_class():
    mlp = (model := dense_model()).model.layers[1].mlp
    mlp.__class__ = type("Scaled", (type(mlp),), {"__module__": __name__})
    return model


def with_a_layer_removed():
    del (model := dense_model()).model.layers[1]
    return model


def with_adapters(unwrap):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(dense_model(), peft.LoraConfig(target_modules=["up_proj"]))
    return wrapped.get_base_model() if unwrap else wrapped


REFUSED = {
    "Gemma.* has no MoE twin .* pm.upcycle": lambda: dense_model("Gemma"),
    "no place for .*k_proj.bias": lambda: dense_model(attention_bias=True),
    "no place for .*down_proj.bias": lambda: dense_model(mlp_bias=True),
    "sliding windows": lambda: dense_model("Qwen3", max_window_layers=1),
    "no twin among transformers' FlexOlmo": lambda: dense_model(
        "Olmo2", "ForSequenceClassification"
    ),
    "is on the meta device": lambda: dense_model().to("meta"),
    "has Tanh.* set config.hidden_act": with_another_activation,
    r"layers\.1\.mlp is a .*Scaled": with_an_mlp_of_the_users_own_class,
    "has no model.layers.1": with_a_layer_removed,
    "PeftModel.* merge_and_unload": lambda: with_adapters(unwrap=False),
    "no place for .*up_proj.* Merge any adapters": lambda: with_adapters(unwrap=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_the_twin_cannot_match_is_refused(message):
    with pytest.raises(ValueError, match=message):
        upcycle_model(REFUSED[message](), 4, 2)


def test_wrong_sizes_are_explained():
    dense = dense_model()
    calls = {
        "k is 5, but there are 4": (4, 5, {}),
        "num_experts is 0": (0, 1, {}),
        "does not divide 4 experts": (4, 3, {"split": 3}),
        "does not divide k, 2": (8, 2, {"split": 4}),
        "does not divide the MLPs' width, 12": (10, 5, {"split": 5}),
        "redraw is 50, but must be a share": (4, 2, {"redraw": 50}),
        "key is 0": (4, 2, {"key": 0}),
    }
    for message, (count, k, options) in calls.items():
        with pytest.raises(ValueError, match=f"upcycle_model: .*{message}"):
            upcycle_model(dense, count, k, **options)
