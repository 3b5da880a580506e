"""The means over real tokens that the usual losses are made of. Leading axes are batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.reference.route import masked


class Means(NamedTuple):
    """With choices, the mean of ``x``. Without, that of its squared ``logsumexp``."""

    x: Tensor  # [T, E], in at least float32.
    mask: Tensor  # [T]
    experts: Tensor | None  # [T, K]
    chosen: Tensor | None  # [T, K]


class Backward(NamedTuple):
    of: Means
    d_mean: Tensor
    tokens: Tensor
    keep: int
    needs: Sequence[int]


def forward(a: Means) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean; each expert's choices over their mean, ``[E]``; and how many tokens and choices.

    It is differentiable.
    """
    x, count = masked(a.x, a.mask), a.x.shape[-1]
    tokens = a.mask.sum(-1).to(x.dtype)
    if a.experts is None or a.chosen is None:
        mean = x.logsumexp(-1).square().where(a.mask, 0).sum(-1) / tokens.clamp(min=1)
        return mean, tokens.new_zeros((*tokens.shape, 0)), tokens, torch.zeros_like(tokens)
    counts = count_choices(a.experts, a.chosen & a.mask[..., None], count)
    choices = counts.sum(-1).to(x.dtype)
    demand = counts * (count / choices.clamp(min=1))[..., None]
    return x.sum(-2) / tokens.clamp(min=1)[..., None], demand, tokens, choices


def backward(b: Backward) -> list[Tensor]:
    """It is differentiable."""
    x, mask, tokens = b.of.x, b.of.mask, b.tokens.clamp(min=1)[..., None, None]
    if b.of.experts is None:
        x = masked(x, mask)
        g = 2 * b.d_mean[..., None, None] / tokens * x.logsumexp(-1, True) * x.softmax(-1)
    else:
        g = (b.d_mean[..., None, :] / tokens).expand(x.shape)
    return [masked(g, mask).contiguous()] if b.needs[0] else []


def count_choices(experts: Tensor, counted: Tensor, num_experts: int) -> Tensor:
    """How often each expert appears in ``experts [..., T, K]`` where ``counted``; ``[..., E]``."""
    known = experts.clamp(0, num_experts - 1)
    votes = (counted & (known == experts)).long().flatten(-2)
    blank = torch.zeros((*votes.shape[:-1], num_experts), dtype=torch.int64, device=votes.device)
    return blank.scatter_add(-1, known.flatten(-2), votes)
