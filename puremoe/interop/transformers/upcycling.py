"""A dense model as its twin: the MoE architecture that differs from it only in the MLPs."""

from copy import deepcopy
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from puremoe.interop.transformers.activations import gated_by
from puremoe.interop.transformers.block import Block
from puremoe.interop.transformers.parts import Parts, blocks_in, stranger_in
from puremoe.interop.transformers.patches import patch_in
from puremoe.interop.transformers.skeleton import skeleton
from puremoe.interop.transformers.stores import Model
from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.layer.upcycle import check_options, upcycle

_check = Checker("upcycle_model")

_QWEN = {"norm_topk_prob": True, "use_sliding_window": False}
_NO_SHARED = {"shared_expert_intermediate_size": 0}
TWINS: dict[str, tuple[str, dict[str, Any]]] = {  # By model_type, with the settings that it needs.
    "llama": ("mixtral", {"sliding_window": None}),
    "mistral": ("mixtral", {}),
    "qwen2": ("qwen2_moe", {**_QWEN, **_NO_SHARED, "qkv_bias": True}),
    "qwen3": ("qwen3_moe", _QWEN),
    "qwen3_5_text": ("qwen3_5_moe_text", _NO_SHARED),
    "granite": ("granitemoe", {}),
    "olmo2": ("flex_olmo", {"norm_topk_prob": True}),
}
_IDENTITY = "model_type", "architectures", "auto_map", "_name_or_path", "transformers_weights"
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_BY_HAND = "upcycle its MLPs one at a time with pm.upcycle, and put each in a pm.interop.nn.MoE"


def upcycled(
    model: Any, num_experts: int, k: int, split: int, redraw: float, key: Tensor | None
) -> Any:
    key = keys.key(0) if key is None else key
    keys.check_key(_check.caller, key)
    kind = _twin_class(model)
    _check_sizes(model, num_experts, k, split, redraw)
    twin = skeleton(kind, _twin_config(model.config, kind, num_experts, k, split))
    blocks = blocks_in(twin)
    _copy_the_rest(model, twin, blocks)
    for parts in blocks:
        mlp = model.get_submodule(_dense_name(parts))
        _fill(twin, parts, mlp, keys.fold_in(key, parts.layer), split, redraw)
    if model.can_generate():
        twin.generation_config = deepcopy(model.generation_config)
    return twin.train(model.training)


def _twin_class(model: Any) -> Any:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise _check.fail(
            f"model is a {name}; pass a model from transformers. If it is wrapped or has adapters, "
            "pass the model within, such as peft's merge_and_unload() gives"
        )
    if (model_type := model.config.model_type) not in TWINS:
        raise _check.fail(
            f"{name} has no MoE twin in transformers, as {', '.join(TWINS)} have; {_BY_HAND}"
        )
    configs = type(model.config), transformers.CONFIG_MAPPING[TWINS[model_type][0]]
    dense, sparse = (c.__name__.removesuffix("Config").removesuffix("Text") for c in configs)
    kind = getattr(transformers, sparse + name.removeprefix(dense), None)
    if kind is None or type(model) is not getattr(transformers, name, None):
        raise _check.fail(
            f"{name} has no twin among transformers' {sparse} classes; upcycle the "
            f"{dense}ForCausalLM or the model with no head"
        )
    return kind


def _check_sizes(model: Any, num_experts: int, k: int, split: int, redraw: float) -> None:
    for name, value in ("num_experts", num_experts), ("k", k):
        _check.count(name, value)
    check_options(_check, num_experts, split, redraw)
    if k > num_experts:
        raise _check.fail(f"k is {k}, but there are {num_experts} experts; lower k")
    for name, value in ("k", k), ("the MLPs' width", model.config.intermediate_size):
        if value % split:
            raise _check.fail(f"split is {split}, which does not divide {name}, {value}")
    if split > 1 and k < num_experts and model.dtype.itemsize < 4 and not redraw:
        raise _check.fail(
            f"in {model.dtype}, a router's logits for two copies of an MLP can tie, and a token "
            "would get one slice twice and another not at all. To split, pass model.float()."
        )


def _twin_config(dense: Any, kind: Any, num_experts: int, k: int, split: int) -> Any:
    if dense.model_type.startswith("qwen") and "sliding_attention" in dense.layer_types:
        raise _check.fail(f"Qwen's MoE models treat sliding windows in another way; {_BY_HAND}")
    settings = {name: value for name, value in dense.to_dict().items() if name not in _IDENTITY}
    config = kind.config_class.from_dict(
        settings | TWINS[dense.model_type][1],
        attn_implementation=dense._attn_implementation,
        experts_implementation="puremoe",
    )
    has_own_width = hasattr(kind.config_class, "moe_intermediate_size")
    width = "moe_intermediate_size" if has_own_width else "intermediate_size"
    count = "num_local_experts" if hasattr(config, "num_local_experts") else "num_experts"
    sizes = {width: dense.intermediate_size // split, count: num_experts, "num_experts_per_tok": k}
    config.update({name: int(value) for name, value in sizes.items()})
    return config


def _dense_name(parts: Parts) -> str:
    return parts.prefix.rsplit(".", 2)[0] + ".mlp"


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """With the buffers that are not saved, and tied weights under each of their names."""
    every = {"remove_duplicate": False}
    return dict(chain(model.named_parameters(**every), model.named_buffers(**every)))  # type: ignore[arg-type]


def _copy_the_rest(model: nn.Module, twin: nn.Module, blocks: list[Parts]) -> None:
    """Everything but the MLPs, once each tensor of either model is accounted for."""
    given, in_blocks = _tensors(model), tuple(parts.prefix for parts in blocks)
    places = {name: x for name, x in _tensors(twin).items() if not name.startswith(in_blocks)}
    in_mlps = {f"{_dense_name(parts)}.{name}.weight" for parts in blocks for name in _PROJECTIONS}
    if extra := given.keys() - places.keys() - in_mlps:
        raise _check.fail(
            f"{type(twin).__name__} has no place for {min(extra)}. Merge any adapters and undo any "
            f"quantisation; or else {_BY_HAND}"
        )
    if stranger := stranger_in(model):
        raise _check.fail(f"{stranger}, whose effect would be lost; {_BY_HAND}")
    if patch := patch_in(model):
        raise _check.fail(f"{patch}, and the effect would be lost. Do that to the result instead")
    for name in *places, *in_mlps:
        if name not in given:
            raise _check.fail(f"the model has no {name}, which its config calls for")
        _check.floating(name, given[name], places[name].shape if name in places else None)
        if given[name].is_meta:
            raise _check.fail(f"{name} is on the meta device; load the model without offloading")
    for name, copy in deepcopy({name: given[name] for name in places}).items():  # Ties survive.
        owner, _, leaf = name.rpartition(".")
        setattr(twin.get_submodule(owner), leaf, copy)


def _fill(twin: nn.Module, parts: Parts, mlp: Any, key: Tensor, split: int, redraw: float) -> None:
    gate, up, down = (getattr(mlp, name).weight for name in _PROJECTIONS)
    parts.block.to(down.dtype).to_empty(device=down.device).requires_grad_(down.requires_grad)
    for weight in parts.block.parameters():
        weight.detach().zero_()  # Qwen keeps a gate for shared experts of no width.
    block = Block(_check, Model(_check, twin), parts.layer, decoder=False)
    if repr(gated_by(mlp.act_fn)) != repr(block.config.activation):
        raise _check.fail(f"{_dense_name(parts)} has {mlp.act_fn}; set config.hidden_act to match")
    dense = {"up": torch.cat([gate, up]).detach(), "down": down.detach()}
    block.save(upcycle(key, dense, block.config, split=split, redraw=redraw), None)
