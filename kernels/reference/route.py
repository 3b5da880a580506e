"""From tokens to their experts, weights and rows, and back. Leading axes are batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels import dense, gram
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.sort import sort_all, sort_unchecked


class Rule(NamedTuple):
    """``TopK``'s options, with 0 for no groups; and whether to sort the choices into a plan."""

    k: int
    score: str
    normalize: bool
    scale: float
    groups: int = 0
    keep_groups: int = 0
    group_best: int = 0
    plans: bool = False


class Route(NamedTuple):
    rule: Rule
    x: Tensor  # [T, D], or without a gate the logits, in at least float32.
    gate: Tensor | None  # [E, D]
    mask: Tensor | None  # [T]
    bias: Tensor | None  # [E], with all the batch axes and the logits' dtype.


class Routed(NamedTuple):
    """The fields of a ``Routing``, and those of its ``Plan`` or empty tensors."""

    logits: Tensor
    probs: Tensor
    weights: Tensor
    experts: Tensor
    kept: Tensor
    chosen: Tensor
    mask: Tensor
    targets: Tensor
    sources: Tensor
    offsets: Tensor


class Backward(NamedTuple):
    of: Route
    d_logits: Tensor | None
    d_probs: Tensor | None
    d_weights: Tensor | None
    logits: Tensor | None  # For sigmoid scores.
    probs: Tensor
    weights: Tensor
    experts: Tensor
    keep: int
    needs: Sequence[int]  # The gradients of x and of the gate.


def forward(a: Route) -> Routed:
    rule, logits = a.rule, masked(unmasked_logits(a), a.mask)
    *batch, tokens, count = logits.shape
    experts = top_k(_ranks(rule, logits, a.bias), rule.k)
    real = logits.new_ones((*batch, tokens), dtype=torch.bool)
    real = real if a.mask is None else real.logical_and_(a.mask)
    kept, chosen = (real[..., None].expand(experts.shape).clone() for _ in range(2))
    plan: Sequence[Tensor] = [experts.new_empty((*batch, 0), dtype=torch.int32) for _ in range(3)]
    if rule.plans and a.mask is None:
        plan = sort_all(experts, count)
    elif rule.plans:
        plan = sort_unchecked(experts, kept, count, tokens * rule.k)
    return Routed(logits, *weigh(rule, logits, experts, a.mask), experts, kept, chosen, real, *plan)


def backward(b: Backward, dx: Tensor | None = None) -> list[Tensor]:
    """The gradients that are needed. That of ``x`` is added to ``dx``, in place, if given."""
    return through_gate(b, tokens_for(b), logits_gradient(b).contiguous(), dx)


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked tokens' rows. Multiplying would not do: padding may hold NaN."""
    return x if mask is None else x.where(mask[..., None], 0)


def unmasked_logits(a: Route) -> Tensor:
    if a.gate is None:
        return a.x.clone(memory_format=torch.contiguous_format)
    return dense.linear(a.x, a.gate, wide(a.x.dtype, a.gate.dtype))


def top_k(scores: Tensor, k: int) -> Tensor:
    """The indices of the ``k`` best scores. Ties go to the lowest, and NaN ranks as -inf."""
    ranked = scores.nan_to_num(-math.inf, math.inf, -math.inf)
    if scores.is_cpu:  # topk is quicker than sorting, and differs only on ties.
        values, indices = ranked.topk(min(k + 1, scores.shape[-1]))
        if not (values[..., 1:] == values[..., :-1]).any():
            return indices[..., :k].contiguous()
    return ranked.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()


def scores_of(logits: Tensor, score: str) -> Tensor:
    """What a balancing bias is added to, and what a group sums."""
    if score == "softmax_after":
        return logits
    return logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)


def _ranks(rule: Rule, logits: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not rule.groups:
        return logits  # They have the scores' order, and saturate into no ties.
    ranks = scores_of(logits, rule.score)
    ranks = ranks if bias is None else ranks + bias[..., None, :]
    if not rule.groups:
        return ranks
    grouped = ranks.unflatten(-1, (rule.groups, ranks.shape[-1] // rule.groups))
    totals = grouped.gather(-1, top_k(grouped, min(rule.group_best, grouped.shape[-1]))).sum(-1)
    is_open = torch.zeros_like(totals, dtype=torch.bool)
    is_open.scatter_(-1, top_k(totals, rule.keep_groups), True)
    return grouped.where(is_open[..., None], -math.inf).flatten(-2)


def weigh(
    rule: Rule, logits: Tensor, experts: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The probabilities of all experts, and the weights of the chosen. It is differentiable."""
    # In logarithms, rescaling is a softmax, which neither divides by zero nor underflows.
    # torch's own logsigmoid fails under nested vmaps on a GPU.
    logs = -F.softplus(-logits, threshold=40) if rule.score == "sigmoid" else logits
    probs = logs.softmax(-1)
    if rule.normalize:
        weights = logs.gather(-1, experts).softmax(-1)
    elif rule.score == "sigmoid":
        weights = logits.gather(-1, experts).sigmoid()
    else:
        weights = probs.gather(-1, experts)
    return probs, masked(weights if rule.scale == 1 else weights * rule.scale, mask)


def logits_gradient(b: Backward) -> Tensor:
    """It is differentiable."""
    rule, probs = b.of.rule, b.probs
    g = torch.zeros_like(probs)
    if b.d_weights is not None:
        pulls = b.d_weights * b.weights
        pull = pulls.sum(-1, keepdim=True)
        if rule.normalize:
            pulls = pulls - b.weights * (pull / (rule.scale or 1))
        elif rule.score != "sigmoid":
            g = -pull * probs
        g = g.scatter_add(-1, b.experts, pulls)
    if b.d_probs is not None:
        g = g + probs * (b.d_probs - (b.d_probs * probs).sum(-1, keepdim=True))
    if b.logits is not None:
        g = g * (-b.logits).sigmoid()
    g = masked(g if b.d_logits is None else g + b.d_logits, b.of.mask)
    return g.to(gradient_dtype(b.of))


def gradient_dtype(a: Route) -> torch.dtype:
    return a.x.dtype if a.gate is None else dense.common_dtype(a.x, a.gate)


def tokens_for(b: Backward) -> Tensor:
    """The gate's gradient sums over all tokens, so the masked ones must be zero."""
    return masked(b.of.x, b.of.mask) if b.needs[1] else b.of.x


def through_gate(
    b: Backward,
    x: Tensor,
    g: Tensor,
    dx: Tensor | None,
    product: dense.Product = dense.matmul,
    wide_product: dense.Product = gram.wide_matmul,
) -> list[Tensor]:
    """The rest of ``backward``. Without ``dx``, it is differentiable if the products are."""
    if (gate := b.of.gate) is None:
        return [g] if b.needs[0] else []
    if dx is not None and gate.ndim == 2 and x.dtype == gate.dtype:
        dx.flatten(0, -2).addmm_(g.flatten(0, -2), gate)
    elif b.needs[0]:
        own = dense.input_gradient(product, g, gate, x.dtype)
        dx = own if dx is None else dx.add_(own)
    grads = [] if dx is None else [dx]
    if b.needs[1] == gram.SQUARES:
        grads.append(gram.squares(g, x, wide_product))
    elif b.needs[1]:
        grads.append(dense.weight_gradient(product, g, x, b.keep, gate.dtype))
    return grads
