"""Auxiliary losses on a routing. Masked tokens count in none, and with no tokens each is zero.

After ``moe(axis=...)``, a loss is that of all those ranks' tokens together, replicated.
"""

import torch
from torch import Tensor

from puremoe.kernels.reference.means import Means
from puremoe.pure.checks import Checker
from puremoe.pure.layer.statistics import Over, demand, over, pooled, token_mean, token_sum, total
from puremoe.pure.ops.means import means_p
from puremoe.pure.routers.dispatch import as_matrix, as_vector
from puremoe.pure.routers.routing import Routing, checked, masked
from puremoe.pure.severed import guarded


def balance_loss(
    routing: Routing,
    *,
    axis: Over = None,
    choices: str = "all",
    per_sequence: bool = False,
    relative: bool = False,
) -> Tensor:
    """Penalise uneven loads: ``E * sum(share of choices * mean probability)`` over the experts.

    It is 1 for uniform routing. Choices count before any is dropped, and an entry that was not
    chosen is no choice.

    Args:
        routing: A router's result.
        axis: The mesh axes whose ranks' tokens count together. By default those that ``moe`` or
            ``route`` was given; ``()`` counts this rank's alone.
        choices: Count ``"all"`` of each token's choices, or only the ``"first"``.
        per_sequence: Balance along the last token axis, and average over the sequences that have a
            real token.
        relative: Divide each token's probabilities by the sum of its chosen ones.

    >>> balance_loss(TopK(1)(torch.eye(4)))
    tensor(1.)
    """
    Checker("balance_loss").one_of("choices", choices, ("all", "first"))
    routing = checked("balance_loss", routing)
    axes = over("balance_loss", routing, axis)
    probs, mask, experts, chosen = routing.probs, routing.mask, routing.experts, routing.chosen
    if relative:
        probs, chosen = masked(probs, mask), chosen & mask[..., None]
        own = probs.gather(-1, experts.where(chosen, 0)).where(chosen, 0).sum(-1, True)
        probs = probs / own.where(chosen.any(-1, True), 1)
    if choices == "first":
        chosen = chosen & (chosen.cumsum(-1) == 1)
    if per_sequence and mask.ndim:
        mean, wanted, tokens, _ = means_p(Means(probs, mask, experts, chosen))
        return guarded(token_mean((mean * wanted.detach()).sum(-1), tokens > 0, axes))
    flat = Means(as_matrix(probs), as_vector(mask), as_matrix(experts), as_matrix(chosen))
    mean, wanted, tokens, made = means_p(flat)
    mean, wanted = pooled(axes, (mean, tokens), (wanted.detach(), made))
    return guarded((mean * wanted).sum())


def sparsity_loss(routing: Routing, k: float, *, axis: Over = None) -> Tensor:
    """Penalise the weights of ``ReLU``, the more for an expert in more demand (Wang et al., 2024).

    It is the mean over tokens of their chosen weights' sum, each times its expert's demand over
    what that would be with ``k`` experts a token and even loads. Multiply it by the coefficient
    that ``update_sparsity`` keeps.

    >>> sparsity_loss(ReLU()(torch.eye(4)), k=1)
    tensor(1.)
    """
    routing = checked("sparsity_loss", routing)
    axes = over("sparsity_loss", routing, axis)
    Checker("sparsity_loss").amount("k", k)
    if k == 0:
        raise ValueError("sparsity_loss: k is 0, but must be the experts that a token is to get")
    chosen, tokens = routing.chosen & routing.mask[..., None], total(routing.mask.sum(), axes)
    counts = total(demand(routing), axes).to(routing.probs.dtype)
    crowding = counts * (len(counts) / k) / tokens.clamp(min=1)
    costs = routing.weights.where(chosen, 0) * crowding[routing.experts.where(chosen, 0)]
    return guarded(token_mean(costs.sum(-1), routing.mask, axes))


def z_loss(routing: Routing, *, axis: Over = None) -> Tensor:
    """Penalise large router logits, which overflow in low precision.

    Args:
        routing: A router's result, with logits ``[T, E]``. Masked tokens do not count.
        axis: As in ``balance_loss``.

    Returns:
        The mean over tokens of ``logsumexp(logits) ** 2``, a scalar.

    >>> z_loss(TopK(1)(torch.zeros(3, 2)))
    tensor(0.4805)
    """
    routing = checked("z_loss", routing)
    axes = over("z_loss", routing, axis)
    logits, mask = as_matrix(routing.logits), as_vector(routing.mask)
    mean, _, tokens, _ = means_p(Means(logits, mask, None, None))
    return guarded(*pooled(axes, (mean, tokens)))


def load_importance_loss(
    routing: Routing, noise: float, *, axis: Over = None, compare: str = "logits"
) -> Tensor:
    """Penalise the spread of the experts' importance and expected load (Riquelme et al., 2021).

    Importance is the summed noise-free probability. Load is the summed chance that fresh noise
    would lift an expert over the token's last choice. The loss is the mean of their squared
    coefficients of variation.

    Args:
        routing: The result of a router with noise.
        noise: That noise's standard deviation.
        axis: As in ``balance_loss``.
        compare: What has to pass the last choice's noisy logit: the noise-free ``"logits"``, as in
            the paper, or their ``"probs"``.
    """
    check = Checker("load_importance_loss")
    check.one_of("compare", compare, ("logits", "probs"))
    if not isinstance(noise, Tensor) and not noise > 0:
        raise check.fail(f"noise is {noise}, but must be the router's, and above zero")
    routing = checked("load_importance_loss", routing)
    axes = over("load_importance_loss", routing, axis)
    clean = masked(routing.clean_logits, routing.mask)
    probs = clean.softmax(-1)
    chosen = routing.chosen & routing.mask[..., None]
    last = routing.experts.where(chosen, 0).gather(-1, chosen.cumsum(-1).argmax(-1, True))
    threshold = masked(routing.logits, routing.mask).gather(-1, last)
    chances = torch.special.ndtr(((clean if compare == "logits" else probs) - threshold) / noise)

    def spread(x: Tensor) -> Tensor:
        totals = total(token_sum(masked(x, routing.mask)), axes)
        # Not a scalar: torch gives a float32 scalar plus a Python float a float64 tangent.
        mean = totals.mean(0, keepdim=True)
        variance = (totals - mean).square().sum() / max(len(totals) - 1, 1)
        return (variance / (mean.square() + 1e-10)).squeeze(0)

    return guarded((spread(probs) + spread(chances)) / 2)
