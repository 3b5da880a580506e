"""Hugging Face transformers: run its models on our kernels, and read and write their MoE blocks.

The modules below this one import transformers, and so are loaded on use.
"""

import os
from importlib import import_module

import torch
from torch import Tensor, nn

from puremoe.kernels.precision import FLOATS
from puremoe.pure.checks import Checker
from puremoe.pure.keys import Device
from puremoe.pure.layer.config import MoEConfig, Params

__all__ = ["load_block", "register", "save_block"]


def register() -> None:
    """Make ``experts_implementation="puremoe"`` a choice for every model with the experts hook.

    Routing stays in the model, and its weights are used where they lie. Call this before building
    or loading a model with that choice, or before ``model.set_experts_implementation("puremoe")``.
    """
    _require_transformers("register")
    from transformers.integrations.moe import ExpertsInterface

    from puremoe.interop.transformers.backend import run_experts

    ExpertsInterface.register("puremoe", run_experts)


def load_block(
    source: str | os.PathLike[str] | nn.Module,
    layer: int,
    *,
    decoder: bool = False,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> tuple[Params, MoEConfig]:
    """Read one MoE block of Mixtral, Qwen3-MoE, OLMoE, DeepSeek-V3, GraniteMoE, GPT-OSS or Switch.

    Args:
        source: A model, a folder of safetensors that ``save_pretrained`` wrote, or a name on the
            Hugging Face Hub. Only the files that hold the block are opened or downloaded.
        layer: Its layer's number, from 0.
        decoder: For Switch, take the decoder's layer and not the encoder's.
        revision: A branch, tag or commit on the Hub.
        dtype: By default, as stored.
        device: By default, the CPU for files and its own for a model.

    Returns:
        ``(params, config)``, with which ``moe`` computes what the block does in evaluation mode.
        The parameters are copies. DeepSeek-V3's balancing bias is ``config.router.bias``.
    """
    _require_transformers("load_block")
    from puremoe.interop.transformers.block import Block
    from puremoe.interop.transformers.stores import open_store

    check = Checker("load_block")
    if dtype is not None and dtype not in FLOATS:
        raise check.fail(f"dtype is {dtype!r}; use None or one of {FLOATS}")
    store = open_store(check, source, hub=True, revision=revision)
    return Block(check, store, layer, decoder).load(dtype, device)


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
        params: As ``load_block`` gave them. They are rounded to the dtypes that are stored. NaN is
            refused.
        decoder: For Switch, take the decoder's layer and not the encoder's.
        bias: ``[E]``, a new balancing bias for DeepSeek-V3. By default the stored one stays.
    """
    _require_transformers("save_block")
    from puremoe.interop.transformers.block import Block
    from puremoe.interop.transformers.stores import open_store

    check = Checker("save_block")
    Block(check, open_store(check, target, hub=False), layer, decoder).save(params, bias)


def _require_transformers(caller: str) -> None:
    try:
        import_module("transformers.integrations.moe")
    except ImportError as error:
        raise ImportError(
            f"{caller}: transformers 5.17 or newer is needed ({error}); "
            "pip install 'puremoe[transformers]'"
        ) from error
