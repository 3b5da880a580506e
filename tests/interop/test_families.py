"""Every MoE family in the installed transformers is equal to its module, or refused."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe.interop.transformers import load_block, record_routing, save_block
from tests.interop import zoo
from tests.interop.blocks import assert_same, edit_tensors
from tests.interop.models import DIM, transformers

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="the manual's tables are for 5.27"
)

MANUAL = (Path(__file__).parents[2] / "docs/interop.md").read_text("utf-8")


def listed(heading, ending=""):
    """The families in the first column of one of the manual's tables."""
    rows = MANUAL.partition(f"| {heading} |")[2].partition("\n\n")[0].split("\n")[1:]
    cells = [row.split("|")[1] for row in rows if row.endswith(ending)]
    return re.findall(r"`(\w+)`", " ".join(cells))


LOADS = listed("Loads")
ONLY_RECORDED, NEITHER = listed("Does not load", "| Yes |"), listed("Does not load", "| No |")


def block_of(model):
    """Layer 1 of the language model, or of the encoder."""
    names = (name for name, _ in model.named_modules())
    name = next(name for name in names if re.search(r"(layers|block)\.1\..*\.experts$", name))
    return model.get_submodule(name.removesuffix(".experts"))


def output_and_slope(f, x):
    y = f(x := x.clone().requires_grad_())
    y = (y[0] if isinstance(y, tuple) else y).view_as(x)
    return y, *torch.autograd.grad(y, x, x.cos())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def check_equal(model, params, config):
    x = torch.randn(3, 20, DIM)
    ours = output_and_slope(lambda x: pm.moe(params, x, config), x)
    assert_close(ours, output_and_slope(block_of(model), x))


def check_recording(model, replays):
    """What is recorded is what the experts were given, and a replay of it changes nothing."""
    block, x, given = block_of(model), torch.randn(3, 20, DIM), []
    block.experts.register_forward_pre_hook(lambda _, args: given.append(args))
    with record_routing(model) as routings:
        expected = output_and_slope(block, x)
    (routing,) = routings
    if len(given[0]) == 3 and "Longcat" not in type(block).__name__:  # That one renumbers some.
        assert routing.experts.flatten(0, 1).sort()[0].equal(given[0][1].sort()[0])
    if replays:
        with record_routing(model, replay=routings):
            assert_close(output_and_slope(block, x), expected)
    return x, routing


@pytest.mark.parametrize("family", LOADS)
def test_a_family_that_loads_is_equal_to_its_module(family, tmp_path):
    model = zoo.build(family)
    params, config = load_block(model, 1)
    check_equal(model, params, config)

    model.save_pretrained(tmp_path)
    params, config = load_block(tmp_path, 1)
    check_equal(model, params, pickle.loads(pickle.dumps(config)))
    if not family.startswith("inkling2"):  # Its activation is a module of transformers.
        pm.save(tmp_path / "ours", (params, config))
        check_equal(model, *pm.load(tmp_path / "ours"))

    if family != "switch_transformers":
        x, routing = check_recording(model, replays=family != "phimoe")
        ours = pm.route(params, x, config)
        assert_close(routing.probs, ours.probs)
        assert_close(*(pm.apply_experts(params, x, r, config) for r in (routing, ours)))

    bias, names = getattr(config.router, "bias", None), load_file(tmp_path / "model.safetensors")
    names = {name: x.shape for name, x in names.items()}
    save_block(tmp_path, 1, tree_map(torch.neg, params), bias=None if bias is None else -bias)
    assert {n: x.shape for n, x in load_file(tmp_path / "model.safetensors").items()} == names
    for value in block_of(model).state_dict().values():
        value.neg_()
    reloaded = type(model).from_pretrained(tmp_path)
    assert_same(block_of(reloaded).state_dict(), block_of(model).state_dict())


@pytest.mark.parametrize("family", [family for family in zoo.FAMILIES if family not in LOADS])
def test_any_other_family_is_refused_with_a_reason(family, tmp_path):
    model = zoo.build(family) if family in ONLY_RECORDED else zoo.outline(family)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)  # No weights are opened, nor would any be downloaded.
    # One that is newer than puremoe gets a reason too, though not its own.
    reason = r"is not supported: \w+ \w+" if family in ONLY_RECORDED + NEITHER else "supported"
    for source in model, tmp_path:
        with pytest.raises(ValueError, match=reason):
            load_block(source, 1)
    if family in ONLY_RECORDED:
        check_recording(model, replays=True)
    else:
        with pytest.raises(ValueError, match=reason):
            record_routing(model)


def test_at_least_forty_families_load():
    assert len({*LOADS} & {*zoo.FAMILIES}) >= 40


SETTINGS = [
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": True}),
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy"}),
    ("deepseek_v4", {"scoring_func": "sigmoid"}),
    ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
    ("lfm2_moe", {"use_expert_bias": False}),
    ("phimoe", {"router_jitter_noise": 0.0}),
    ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
    ("step3p7", {"swiglu_limits": None, "swiglu_limits_shared": None}),
    *[
        (family, {"norm_topk_prob": normalizes})
        for family in ("beam", "flint", "kolibri1", "lfm2_moe", "mistral4")
        for normalizes in (True, False)
    ],
]


@pytest.mark.parametrize(("family", "changes"), SETTINGS, ids=str)
def test_other_settings(family, changes):
    model = zoo.build(family, **changes)
    check_equal(model, *load_block(model, 1))


REFUSALS = [
    ("axk2", {"n_group": 4, "topk_group": 2}, "outside its best groups"),
    ("bailing_hybrid", {"share_expert_swiglu_limit_list": [2.0, 2.0]}, "must have one activation"),
    ("cohere2_moe", {"shared_expert_combination_strategy": "average"}, "averages"),
    ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] * 2}, "table of token ids"),
    ("deepseek_v4", {"scoring_func": "relu"}, "scoring_func is ReLU"),
    ("ernie4_5_moe", {"use_bias": True}, "no place for its shared_experts.gate_proj.bias"),
    ("ernie4_5_moe", {"moe_norm_min": 0.9}, "moe_norm_min"),
    ("laguna", {"moe_router_logit_softcapping": 1.0}, "caps its router's logits"),
    ("nemotron_h", {"moe_latent_size": 8}, "no place for its fc1_latent_proj.weight"),
    ("mixtral", {"hidden_act": "prelu"}, "no place for its experts.act_fn.weight"),
]


@pytest.mark.parametrize(("family", "changes", "reason"), REFUSALS, ids=str)
def test_settings_that_our_layer_lacks_are_refused(family, changes, reason):
    with pytest.raises(ValueError, match=reason):
        load_block(zoo.build(family, **changes), 1)


def test_a_model_that_is_built_on_a_family(tmp_path):
    model = zoo.build("kimi_k25")
    model.save_pretrained(tmp_path)
    check_equal(model, *load_block(tmp_path, 1))


def test_experts_that_are_stored_the_other_way_round_stay_so(tmp_path):
    """As in Qwen3-VL's published files. transformers tells by their shapes."""
    model = zoo.build("qwen3_vl_moe")
    model.save_pretrained(tmp_path)

    def transpose(tensors):
        tensors |= {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}

    edit_tensors(tmp_path, transpose)
    before, (params, config) = (
        (tmp_path / "model.safetensors").read_bytes(),
        load_block(tmp_path, 1),
    )
    check_equal(transformers.AutoModel.from_pretrained(tmp_path), params, config)
    save_block(tmp_path, 1, params)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("family", ["phimoe", "kolibri1", "deepseek_v4"])
def test_a_familys_own_router_masks_and_maps(family):
    params, config = load_block(zoo.build(family), 1)
    x, mask = torch.randn(3, 5, DIM), torch.rand(3, 5) < 0.7

    def loss(params, x, mask):
        y, routing = pm.moe(params, x.where(mask[..., None], torch.nan), config, mask=mask)
        return y.square().sum() + routing.weights.sum()

    mapped = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, mask)
    real = x[mask]
    expected = torch.func.grad(loss)(params, real, torch.ones(len(real), dtype=torch.bool))
    torch.testing.assert_close(tree_map(lambda g: g.sum(0), mapped), expected, rtol=1e-4, atol=1e-2)
