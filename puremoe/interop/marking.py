"""Telling the layers which scalar is the loss."""

from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from puremoe.kernels.precision import wide
from puremoe.pure.checks import Checker
from puremoe.pure.layer.auxiliary import marked

Marked = TypeVar("Marked", Tensor, nn.Module)

_check = Checker("mark_loss")
_IGNORED = -100  # A label that counts in no loss of transformers.


def mark_loss(loss: Marked, *, share: float | Tensor = 1.0) -> Marked:
    """Have the backward pass add every ``MoE``'s balance and z-losses to this loss.

    Its value stays the same. Whatever then divides or scales it does so to those losses too.

    Args:
        loss: A scalar. Or a model, which from now on marks the loss that it returns: alone, first
            in a tuple, or as ``"loss"``.
        share: For a loss that has already been divided by the size of several micro-batches: the
            part of them that this one is. A model takes it from ``num_items_in_batch``.

    Returns:
        The loss to go on with, or the model.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> mlp = interop.nn.MoE(None, config, drop_in=True, balance_loss=0.01)
    >>> (mark_loss(mlp(torch.ones(3, 8)).square().mean()) / 4).backward()
    """
    if isinstance(loss, nn.Module):
        if share != 1:
            raise _check.fail("share is for one loss, and a model returns many; leave it out")
        loss.register_forward_hook(_mark_output, with_kwargs=True)
        return loss
    _check.floating("loss", loss, ())
    if not isinstance(share, Tensor):
        _check.amount("share", share)
        share = loss.new_full((), share, dtype=wide(loss.dtype))
    return marked(loss, share.detach().reshape(()).to(loss.device))


def _mark_output(model: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> Any:
    """An output with no loss is left alone. If the layers then need one, they say so."""

    def mark(x: Any) -> Any:
        is_loss = isinstance(x, Tensor) and x.ndim == 0 and x.requires_grad
        return mark_loss(x, share=_share(model, kwargs, x.dtype)) if is_loss else x

    if isinstance(output, MutableMapping) and "loss" in output:
        output["loss"] = mark(output["loss"])
    elif isinstance(output, tuple) and output and (loss := mark(output[0])) is not output[0]:
        return getattr(output, "_make", tuple)([loss, *output[1:]])
    return mark(output)


def _share(model: Any, kwargs: Mapping[str, Any], dtype: torch.dtype) -> float | Tensor:
    """transformers' ``Trainer`` has the model divide by the labels of all the micro-batches."""
    if (total := kwargs.get("num_items_in_batch")) is None:
        return 1.0
    if (labels := kwargs.get("shift_labels")) is None:
        if (labels := kwargs.get("labels")) is None:
            raise _check.fail("the model got num_items_in_batch, but no labels=... to count")
        labels = labels[..., 1:] if _predicts_next_token(model) else labels
    return (labels != _IGNORED).sum().to(wide(dtype)) / total


def _predicts_next_token(model: Any) -> bool:
    if getattr(model, "loss_type", None) is None:
        return False
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    is_causal = LOSS_MAPPING.get(model.loss_type) is ForCausalLMLoss
    return is_causal and not getattr(model.config, "is_encoder_decoder", False)
