"""A tiny model of any family in the installed transformers, with no list of them."""

import dataclasses
import re
import warnings
from pathlib import Path

import torch

from tests.interop.models import DIM, VOCABULARY, transformers

EXPERTS, LAYERS = 8, 2

# A model with experts has the hook, or a module or a count that is named for them.
_SIGN = re.compile(r"use_experts_implementation|self\.experts = |config\.num_(local_)?experts\b")
_SOURCES = Path(transformers.models.__path__[0]).glob("*/modeling_*.py")
FAMILIES = sorted({file.parent.name for file in _SOURCES if _SIGN.search(file.read_text("utf-8"))})

# By a pattern for a setting's name. Odd values, so that a setting that we ignored would show.
_TINY = {
    r"vocab_size.*|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|d_model|embed_dim|out_hidden_size|moe_hidden_size": DIM,
    r"shared?_.*(size|dim)|moe_shared_expert_intermediate_size": 20,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|d_ff": 12,
    r"num_hidden_layers|num_layers|num_decoder_layers|depth|(en|de)coder_layers": LAYERS,
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 3,
    r"(moe_)?n(um)?_shared_experts": 2,
    r"n_group": 4,
    r"topk_group": 2,
    r".*(routed|router)_scaling_factor|route_scale": 1.7,
    r"swiglu_limit|mlp_(gate|up)_softcap": 0.8,
    r"swiglu_limits(_shared)?|.*swiglu_limit_list": [0.8] * LAYERS,
    r"swiglu_alpha": 1.3,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r".*num_(attention_|key_value_|key_|value_)?heads": 2,
    r".*head_dim|.*lora_rank|d_kv": 8,
    r"(pad|bos|eos)_token_id": 0,
    r"text_hidden_size|projector_(in|out)put_dim|vision_output_dim|output_channels": DIM,
    r"adapter_(in_dim|out_dim|input_size)|downsample_hidden_size": DIM,
    r"downsample_channels": [DIM, DIM],
}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_INDEXER = {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_budget": 4}
# Settings without which a config is invalid, or layer 1 has no experts.
_NEEDS = {
    "axk2": {"n_group": None, "topk_group": None},
    "beam": _SPARSE,
    "cohere2_moe": {"shared_expert_combination_strategy": "sum"},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "n_layers": LAYERS, "n_heads": 2},
    "deepseek_ocr2": _SPARSE,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "doge": {"is_moe": True},
    "dots3_note": _SPARSE,
    "ernie4_5_vl_moe": {"moe_intermediate_size": [12, 8], "hidden_size": 256, "head_dim": 128},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True},
    "glm5_next": {**_SPARSE, "qk_rope_head_dim": 0},
    "granitemoehybrid": {"mamba_n_heads": 2, "mamba_d_state": 4},
    "hy_v4_vl": {"qk_rope_head_dim": 64},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nllb_moe": {"encoder_sparse_step": 1},
    "phimoe": {"router_jitter_noise": 0.3},
    "qwen3_omni_moe": {"encoder_attention_heads": 2},
    "qwen4_exp": {**_INDEXER, "indexer_compress_ratio": 2},
    "step3p7": _SPARSE,
    "switch_transformers": {"num_sparse_encoder_layers": 1, "expert_capacity": 2},
    "vitpose_backbone": {"part_features": 4},
    "zaya": {"num_experts_per_tok": 1},
}
_CLASSES = {
    "diffusion_gemma": "DiffusionGemmaModel",
    "muse_spark": "MuseSparkTextModel",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "vitpose_backbone": "VitPoseBackbone",
}


def _tiny_config(kind, changes):
    settings = {}
    for name in (field.name for field in dataclasses.fields(kind)):
        if name in changes:
            settings[name] = changes[name]
        elif name in kind.sub_configs and (part := getattr(kind(), name)):
            settings[name] = _tiny_config(type(part), changes)
        elif fits := [value for pattern, value in _TINY.items() if re.fullmatch(pattern, name)]:
            settings[name] = fits[0]
    return kind(**settings)


def _class_of(family):
    """The one that is published: with all modalities, and a head."""
    names = [_CLASSES[family]] if family in _CLASSES else []
    module = getattr(transformers.models, family)
    for ending in "ForConditionalGeneration", "ForCausalLM", "ForTokenClassification":
        names += [name for name in module.__all__ if name.endswith(ending)]
    return getattr(module, names[0])


def outline(family):
    """On the meta device, where it costs nothing if these patterns leave it large."""
    with torch.device("meta"):
        return build(family)


def build(family, kind=None, **changes):
    """In float32 and evaluation mode, with no weight or bias left at its tame initial value."""
    kind = kind or _class_of(family)
    config = _tiny_config(kind.config_class, _NEEDS.get(family, {}) | changes)
    config._attn_implementation = config._experts_implementation = "eager"
    assert all(getattr(config.get_text_config(), name) == x for name, x in changes.items())
    with warnings.catch_warnings(action="ignore"):
        model = kind(config)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.normal_(std=0.4)
    return model.eval()
