"""A tiny model of each family, made by transformers. Importing this skips a module without it."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

DIM, VOCABULARY = 16, 32

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": DIM,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "use_cache": False,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
HOOKED = {
    "mixtral": {**_DECODER, "num_local_experts": 4},
    "qwen3_moe": {
        **_DECODER,
        "num_experts": 12,  # As text, expert 10 sorts before expert 2.
        "moe_intermediate_size": 8,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "olmoe": {**_DECODER, "num_experts": 4},
    "deepseek_v3": {
        **_DECODER,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 8),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 4),
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 8,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
    },
    "granitemoe": {**_DECODER, "num_local_experts": 4, "residual_multiplier": 0.5},
    # Twice its experts' width is the model's, so a missed transpose would fit.
    "gpt_oss": {**_DECODER, "num_local_experts": 4, "head_dim": 8, "intermediate_size": 8},
}
FAMILIES = {
    **HOOKED,
    "switch_transformers": {
        "vocab_size": VOCABULARY,
        "d_model": DIM,
        "d_kv": 8,
        "d_ff": 24,
        "num_heads": 2,
        "num_experts": 4,
        "expert_capacity": 2,
        **dict.fromkeys(["num_layers", "num_decoder_layers"], 2),
        **dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 1),
    },
}


def tiny_model(family, **changes):
    """In float32 and evaluation mode, with no weight or bias left at its tame initial value."""
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES[family], **changes})
    kind = "AutoModelForCausalLM" if family in HOOKED else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, value in model.state_dict().items():
        value.add_(torch.randn_like(value), alpha=2 if "gate_up_proj_bias" in name else 0.3)
    return model.eval()
