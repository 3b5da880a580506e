"""Hugging Face transformers: run, upcycle and record its models, and read and write their blocks.

The modules below this one import transformers, and so are loaded on use.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from puremoe.pure.checks import Checker
from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.routers.routing import Routing

__all__ = ["load_block", "record_routing", "register", "save_block", "upcycle_model"]


def register() -> None:
    """Make ``experts_implementation="puremoe"`` a choice for every model with the experts hook.

    Routing stays in the model, and its weights are used where they lie. Call this before building
    or loading a model with that choice, or before ``model.set_experts_implementation("puremoe")``.
    A model in MXFP4 or int4 that is loaded with it keeps its routed experts packed.
    """
    _require_transformers("register")
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from puremoe.interop.transformers.backend import run_experts
    from puremoe.interop.transformers.quantizer import register_quantizers

    register_quantizers()
    for interface in ExpertsInterface, FP8ExpertsInterface:
        interface.register("puremoe", run_experts)


def load_block(
    source: str | os.PathLike[str] | nn.Module,
    layer: int,
    *,
    decoder: bool = False,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    packed: bool = False,
) -> tuple[Params, MoEConfig]:
    """Read one MoE block of Mixtral, Qwen, DeepSeek, GLM, GPT-OSS or most other families.

    Args:
        source: A model, a folder of safetensors that ``save_pretrained`` wrote, or a name on the
            Hugging Face Hub. Only the files that hold the block are opened or downloaded.
        layer: Its layer's number, from 0.
        decoder: For Switch, take the decoder's layer and not the encoder's.
        revision: A branch, tag or commit on the Hub.
        dtype: By default, as stored; or bfloat16 for what is quantised.
        device: By default, the CPU for files and its own for a model.
        packed: Keep the experts of a quantised model as they are stored, as ``quantize`` would.

    Returns:
        ``(params, config)``, with which ``moe`` computes what the block does in evaluation mode.
        The parameters are copies. A balancing bias is ``config.router.bias``.
    """
    _require_transformers("load_block")
    from puremoe.interop.transformers.block import Block
    from puremoe.interop.transformers.stores import open_store

    check = Checker("load_block")
    check.optional_dtype("dtype", dtype)
    store = open_store(check, source, hub=True, revision=revision)
    return Block(check, store, layer, decoder).load(dtype, device, packed)


def save_block(
    target: str | os.PathLike[str] | nn.Module,
    layer: int,
    params: Params,
    *,
    decoder: bool = False,
    bias: Tensor | None = None,
) -> None:
    """Overwrite one MoE block of a model, and leave the rest of it as it is.

    Args:
        target: A model, or a local folder as for ``load_block``. The files that hold the block are
            replaced once all their successors are written.
        layer: Its layer's number, from 0.
        params: As ``load_block`` gave them. They are rounded to the dtypes or the quantisation that
            is stored, and packed weights are written exactly. NaN is refused.
        decoder: For Switch, take the decoder's layer and not the encoder's.
        bias: ``[E]``, a new balancing bias, if the block has one. By default the stored one stays.
    """
    _require_transformers("save_block")
    from puremoe.interop.transformers.block import Block
    from puremoe.interop.transformers.stores import open_store

    check = Checker("save_block")
    Block(check, open_store(check, target, hub=False), layer, decoder).save(params, bias)


def upcycle_model(
    model: nn.Module,
    num_experts: int,
    k: int,
    *,
    split: int = 1,
    redraw: float = 0.0,
    key: Tensor | None = None,
) -> Any:
    """Make a dense model into one of transformers' own MoE models, with the same logits.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Granite or OLMo 2. It is left as it is.
        num_experts: How many experts take the place of each MLP.
        k: Choices for each token. With 1, the routers get no gradient from the output.
        split: Cut each MLP into so many narrower experts. It divides ``num_experts`` and ``k``.
        redraw: The share of each expert's hidden units to draw anew, which changes the logits.
        key: Draws the routers and those units. By default ``key(0)``.

    Returns:
        A model of the twin architecture, such as Mixtral for Llama, whose experts run on puremoe.
        What its ``save_pretrained`` writes loads without puremoe.
    """
    _require_transformers("upcycle_model")
    from puremoe.interop.transformers.upcycling import upcycled

    register()
    return upcycled(model, num_experts, k, split, redraw, key)


def record_routing(
    model: nn.Module, *, replay: Sequence[Routing | Tensor] | None = None
) -> AbstractContextManager[list[Routing]]:
    """Within ``with``, collect a ``Routing`` from each call of one of the model's MoE layers.

    Each has the token axes ``[B, S]``, masks what the model's ``attention_mask`` does, and carries
    gradients to its router. A layer that a checkpoint runs again is not recorded again.

    Args:
        model: From transformers, with any experts backend. It may be wrapped.
        replay: Makes the layers choose as these say, one entry for each call: expert ids
            ``[B, S, K]``, or a ``Routing`` for its ``experts``. The present logits weigh them.

    Returns:
        A context that gives the list, in the order of the calls.
    """
    _require_transformers("record_routing")
    from puremoe.interop.transformers.recording import Recorder

    return Recorder(model, replay).recording()


def _require_transformers(caller: str) -> None:
    try:
        import_module("transformers.integrations.moe")
    except ImportError as error:
        raise ImportError(
            f"{caller}: transformers 5.17 or newer is needed ({error}); "
            "pip install 'puremoe[transformers]'"
        ) from error
