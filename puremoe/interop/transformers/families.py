"""What each family's block computes. Its sizes and biases are read off its tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import nn
from torch.nn import functional as F

from puremoe.interop.transformers.activations import fused_name, gated_by
from puremoe.interop.transformers.parts import Parts, blocks_in, family_of
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import Gated
from puremoe.pure.layer.gating import GLU, ClampedSwiGLU
from puremoe.pure.routers.capacity import Capacity
from puremoe.pure.routers.published import BiasedLogits, SparseMixer, SqrtSoftplus
from puremoe.pure.routers.scoring import Scoring
from puremoe.pure.routers.top_k import TopK

# Routers, from a block's settings.


def _softmax(s: Parts) -> TopK:
    return TopK(s.top_k, normalize=bool(s.norm_topk_prob))


def _rescaled(s: Parts) -> TopK:
    """A softmax over the chosen logits comes to the same."""
    return TopK(s.top_k, normalize=True)


def _sigmoid(s: Parts, normalize: Any = True, scale: float = 1.0, **groups: Any) -> TopK:
    return TopK(s.top_k, score="sigmoid", normalize=bool(normalize), scale=scale, **groups)


def _groups(s: Parts) -> dict[str, int]:
    is_limited = s.num_group is not None and s.topk_group != s.num_group
    return {"groups": s.num_group, "keep_groups": s.topk_group} if is_limited else {}


def _deepseek_v2(s: Parts) -> TopK:
    methods = "greedy", "group_limited_greedy"
    Checker("DeepSeek-V2").one_of("topk_method", s.topk_method, methods)
    groups: Any = {} if s.topk_method == "greedy" else {**_groups(s), "group_best": 1}
    return TopK(s.top_k, normalize=False, scale=s.routed_scaling_factor, **groups)


def _deepseek_v3(s: Parts) -> TopK:
    return _sigmoid(s, s.norm_topk_prob, s.routed_scaling_factor, **_groups(s))


def _deepseek_v4(s: Parts) -> Scoring:
    if type(s.score_fn) is nn.Sigmoid:
        return _sigmoid(s, scale=s.routed_scaling_factor)
    if type(s.score_fn).__name__ == "SqrtSoftplusActivation":
        return SqrtSoftplus(s.top_k, normalize=True, scale=s.routed_scaling_factor)
    raise ValueError(f"its scoring_func is {s.score_fn}, and not sigmoid or sqrtsoftplus")


def _mistral4(s: Parts, normalize: bool) -> TopK:
    groups: Any = _groups(s)
    return TopK(s.top_k, normalize=normalize, scale=s.routed_scaling_factor, **groups)


def _cohere(s: Parts) -> TopK:
    Checker("Cohere").one_of("expert_selection_fn", s.expert_selection_fn, ("softmax", "sigmoid"))
    return _rescaled(s) if s.expert_selection_fn == "softmax" else _sigmoid(s, s.norm_topk_prob)


def _kolibri(s: Parts) -> Scoring:
    return BiasedLogits(s.top_k, score="sigmoid", normalize=bool(s.norm_topk_prob))


# Activations, from a module that holds the routed or the shared experts.


def _glu(mlp: Any) -> str | Gated:
    return gated_by(mlp.act_fn)


def _ungated(act: Any) -> Any:
    return fused_name(act, gated=False) or act


def _clamped_before(mlp: Any) -> str | Gated:
    limit = mlp.limit if hasattr(mlp, "limit") else mlp.swiglu_limit
    return gated_by(getattr(mlp, "act_fn", F.silu), limit, clamps_first=True)


def _clamped_after(mlp: Any) -> str | Gated:
    return gated_by(mlp.act_fn, mlp.limit)


def _gpt_oss(mlp: Any) -> Gated:
    return Gated(ClampedSwiGLU(mlp.alpha, mlp.limit))


def _llama4(mlp: Any) -> str | Gated:
    return gated_by(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn)


# Options of the layer, and the settings that it has none for.

Options = Callable[[Parts], dict[str, Any]]


def _unless(is_set: Callable[[Parts], Any], reason: str) -> Options:
    def options(s: Parts) -> dict[str, Any]:
        if is_set(s):
            raise ValueError(reason)
        return {}

    return options


def _never(reason: str) -> Options:
    return _unless(lambda s: True, reason)


def _switch(s: Parts) -> dict[str, Any]:
    return {"capacity": Capacity(slots=s.expert_capacity, per_sequence=True)}


class Family(NamedTuple):
    """A family whose ``options`` always raise can be recorded, but not loaded."""

    router: Callable[[Parts], Scoring]
    activation: Callable[[Any], Any] = _glu
    options: Options = lambda s: {}
    scale: Callable[[Parts], float] = lambda s: 1.0  # What the block puts on the experts' sum.


def _block_scale(s: Parts) -> float:
    return s.block.routed_scaling_factor


_ROWS = {
    "aria granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe minimax "
    "mixtral qwen3_5_moe qwen3_vl_moe": Family(_rescaled),
    "flex_olmo lara_mini mellum olmoe qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe qwen4_exp "
    "qwen4_moe": Family(_softmax),
    "deepseek_ocr2 deepseek_v2 unlimited_ocr": Family(_deepseek_v2),
    "deepseek_v3 deepseek_v32 dots1 dots3_note exaone_moe glm4_moe glm4_moe_lite glm4v_moe "
    "glm_moe_dsa kimi_linear mimo_v2_flash minicpm5_moe solar_open": Family(_deepseek_v3),
    "afmoe": Family(lambda s: _sigmoid(s, scale=s.route_scale)),
    "axk1": Family(_deepseek_v3, options=_never("a norm follows its experts")),
    "axk2": Family(
        _deepseek_v3, options=_unless(_groups, "experts outside its best groups can be chosen")
    ),
    "bailing_hybrid": Family(_deepseek_v3, _clamped_after),
    "beam": Family(lambda s: _sigmoid(s, s.norm_topk_prob, **_groups(s)), scale=_block_scale),
    "cohere2_moe": Family(
        _cohere,
        options=_unless(
            lambda s: s.num_shared_experts and s.shared_expert_combination_strategy != "sum",
            "it averages the shared experts with the routed ones",
        ),
    ),
    "deepseek_v4": Family(
        _deepseek_v4,
        _clamped_before,
        _unless(lambda s: s.is_hash, "this layer routes by a table of token ids"),
    ),
    "ergo": Family(
        lambda s: _sigmoid(s, scale=s.routed_scaling_factor),
        options=_never("a norm follows each expert"),
    ),
    "ernie4_5_moe": Family(
        _rescaled, options=_unless(lambda s: s.norm_min > 1e-6, "its moe_norm_min is not tiny")
    ),
    "flint": Family(lambda s: _sigmoid(s, s.norm_topk_prob)),
    "glm5_next": Family(_deepseek_v3, _clamped_before),
    "gpt_oss": Family(_rescaled, _gpt_oss),
    "hy_v3": Family(lambda s: _sigmoid(s, scale=s.router_scaling_factor)),
    "hy_v4 hy_v4_vl": Family(
        _deepseek_v3, options=_never("it clamps its routed experts, but not its shared ones")
    ),
    "inkling2 inkling2_loop": Family(_deepseek_v4, lambda mlp: Gated(mlp.act_fn)),
    "jamba": Family(lambda s: TopK(s.top_k, normalize=False)),
    "kolibri1 kolibri1_1": Family(_kolibri),
    "laguna": Family(
        _sigmoid,
        options=_unless(lambda s: s.router_logit_softcapping > 0, "it caps its router's logits"),
        scale=_block_scale,
    ),
    "lfm2_moe": Family(
        lambda s: _sigmoid(s, s.norm_topk_prob, s.routed_scaling_factor),
        options=_unless(
            lambda s: hasattr(s, "expert_bias") and not s.use_expert_bias,
            "its expert_bias is switched off",
        ),
    ),
    "llama4": Family(lambda s: _sigmoid(s, False), _llama4, lambda s: {"weighting": "before"}),
    "longcat_flash": Family(
        lambda s: TopK(s.top_k, normalize=False, scale=s.routed_scaling_factor),
        options=_never("some of its experts are the identity"),
    ),
    "minimax_m2": Family(_sigmoid),
    "minimax_m3_vl": Family(
        _sigmoid,
        lambda mlp: Gated(ClampedSwiGLU(mlp.swiglu_alpha, mlp.swiglu_limit)),
        scale=_block_scale,
    ),
    "mistral4": Family(lambda s: _mistral4(s, bool(s.norm_topk_prob))),
    "mistral_large4": Family(lambda s: _mistral4(s, True)),
    "muse_spark": Family(
        lambda s: _sigmoid(s, scale=s.routed_scaling_factor),
        options=_never("its experts lie between projections and norms"),
    ),
    "nemotron_h": Family(_deepseek_v3, lambda mlp: _ungated(mlp.act_fn)),
    "openai_privacy_filter": Family(
        lambda s: TopK(s.top_k, normalize=True, scale=1 / s.top_k),
        _gpt_oss,
        scale=lambda s: s.block.num_experts,
    ),
    "phimoe": Family(lambda s: SparseMixer(2, 2 * s.router_jitter_noise)),
    "step3p7": Family(_sigmoid, _clamped_after, scale=_block_scale),
    "switch_transformers": Family(lambda s: TopK(1), lambda mlp: _ungated(mlp.act), _switch),
}
FAMILIES: dict[str | None, Family] = {
    name: family for names, family in _ROWS.items() for name in names.split()
}

REFUSED: dict[str | None, str] = {
    "dbrx": "it keeps its experts in flat matrices, and weighs them by a p-norm",
    "diffusion_gemma": "its router and its experts read differently normalised tokens",
    "doge": "its experts are single neurons, found by product keys",
    "ernie4_5_vl_moe": "it has separate experts for text and for images",
    "gemma4": "its router and its experts read differently normalised tokens",
    "inkling": "its router weighs the shared experts too",
    "jetmoe": "it adds a bias to the experts' sum, and has experts in attention",
    "nllb_moe": "it rescales its weights after dropping, by a capacity that depends on the mode",
    "vitpose_backbone": "it has no router, as the caller names the expert",
    "zaya": "its router is an MLP that carries a state from layer to layer",
}


def known_blocks(check: Checker, label: str, model: nn.Module) -> list[Parts]:
    """The model's blocks, of which there is at least one."""
    if blocks := [block for block in blocks_in(model) if block.family in FAMILIES]:
        return blocks
    refuse(check, label, {family_of(module) for module in model.modules()})


def refuse(check: Checker, label: str, families: set[str | None]) -> NoReturn:
    """Say why a model made of these families has no block for us."""
    for family in REFUSED.keys() & families:
        raise check.fail(f"{label} is of {family}, which is not supported: {REFUSED[family]}")
    raise check.fail(
        f"{label} has no layer with experts of a family that is supported; pass a whole MoE model "
        "from transformers"
    )


def _gate_with(act: Any, gate: Any, up: Any) -> Any:
    """A config that version 0.1.0 pickled may name this."""
    return GLU(act, None, False)(gate, up)
