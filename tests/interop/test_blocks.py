"""Loading and saving blocks, beside the models that transformers made and saved."""

import pickle
from copy import deepcopy
from functools import wraps

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.interop.transformers import load_block, save_block
from tests.helpers import output_and_gradients, randn
from tests.interop import zoo
from tests.interop.blocks import (
    INDEX,
    SMALL_SHARDS,
    assert_same,
    block_of,
    saved,
)
from tests.interop.models import DIM, FAMILIES, HOOKED, tiny_model, transformers

FORMS = {"single": {}, "sharded": SMALL_SHARDS, "as in memory": {"save_original_format": False}}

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


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {(file.name, name): x for file in files for name, x in load_file(file).items()}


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
    with pytest.raises(ValueError, match=r"one activation, but have swiglu and .*Tanh"):
        load_block(model, 1)


def test_a_block_with_no_adapter_is_read_and_written_through_peft():
    peft, model = pytest.importorskip("peft"), tiny_model("mixtral")
    expected, block = load_block(model, 1), block_of(model)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    params, config = load_block(wrapped, 1)
    assert_same(params, expected[0])
    assert config == expected[1]
    save_block(wrapped, 1, tree_map(torch.neg, params))
    assert_same(block.experts.down_proj, -params["experts"]["down"])


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {"target_modules": [], "target_parameters": ["gate.weight"]},
        {"target_modules": ["shared_expert_gate"]},
    ],
    ids=["experts", "router", "shared"],
)
def test_an_adapter_in_the_block_is_named_and_can_be_merged(targets):
    peft, model = pytest.importorskip("peft"), zoo.build("qwen2_moe")
    params, x = load_block(model, 1)[0], torch.randn(2, 5, DIM)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))
    for call in lambda: load_block(wrapped, 1), lambda: save_block(wrapped, 1, params):
        with pytest.raises(ValueError, match=r"is a peft\..* Merge any adapters"):
            call()
    adapted = block_of(model)(x)
    params, config = load_block(wrapped.merge_and_unload(), 1)
    torch.testing.assert_close(pm.moe(params, x, config)[0], adapted, rtol=1e-5, atol=1e-4)


def test_a_router_of_the_users_own_class_is_refused():
    model = tiny_model("mixtral")
    router = block_of(model).gate
    router.__class__ = type("Sharper", (type(router),), {"__module__": __name__})
    with pytest.raises(ValueError, match=r"mlp\.gate is a .*Sharper"):
        load_block(model, 1)


def doubled(f):
    return wraps(f)(lambda *args, **kwargs: 2 * f(*args, **kwargs))


PATCHES = {
    "mlp has a hook": lambda block, _: block.register_forward_hook(lambda m, x, y: 2 * y),
    "mlp.gate has a hook": lambda block, _: block.gate.register_forward_pre_hook(lambda m, x: None),
    "mlp.forward has been": lambda block, put: put(block, "forward", doubled(block.forward)),
    "gate.forward has been": lambda block, put: put(
        block.gate, "forward", deepcopy(block.gate).forward
    ),
    "experts.forward has been": lambda block, put: put(
        type(block.experts), "forward", doubled(type(block.experts).forward)
    ),
    "experts._apply_gate has been": lambda block, put: put(block.experts, "_apply_gate", torch.sin),
}


@pytest.mark.parametrize("message", PATCHES)
def test_a_hook_or_a_replaced_method_is_refused(message, monkeypatch):
    model = tiny_model("mixtral")
    params, _ = load_block(model, 1)
    PATCHES[message](block_of(model), monkeypatch.setattr)
    with pytest.raises(ValueError, match=f"load_block: .*{message}"):
        load_block(model, 1)
    save_block(model, 1, params)  # The weights are the same whatever is done with them.


def test_transformers_own_hooks_and_a_compiled_forward_are_no_patches():
    model = tiny_model("mixtral")
    expected, _ = load_block(model, 1)
    model(torch.zeros(1, 3, dtype=torch.long), output_router_logits=True)
    block_of(model).forward = torch.compile(block_of(model).forward)
    torch.testing.assert_close(load_block(model, 1)[0], expected, rtol=0, atol=0)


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
