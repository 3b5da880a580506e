"""What the layer is measured against."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def route(params: Any, x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    logits = (x @ params["router"]["weight"].T).float()
    scores, chosen = logits.topk(k)
    return logits, chosen, scores.softmax(-1)


def sorted_experts(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Sort, gather, two of torch's grouped products, and a weighted sum."""
    k, count = chosen.shape[-1], len(experts["up"])
    ids, order = chosen.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(count, device=x.device), right=True).int()
    gate, up = F.grouped_mm(x[order // k], experts["up"].mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, experts["down"].mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[places].unflatten(0, chosen.shape) * weights.to(x.dtype)[..., None]).sum(1)


def baseline(params: Any, x: Tensor, k: int) -> Tensor:
    return sorted_experts(params["experts"], x, *route(params, x, k)[1:])


def compiled_baseline() -> Callable[[Any, Tensor, int], Tensor]:
    torch.compiler.reset()  # Or the ninth shape would pass the limit on recompilation.
    return torch.compile(baseline, fullgraph=True, dynamic=False)


def loop(params: Any, x: Tensor, k: int) -> Tensor:
    """A loop over experts, as written by hand for a CPU."""
    _, chosen, weights = route(params, x, k)
    y = torch.zeros_like(x)
    experts = zip(params["experts"]["up"].unbind(), params["experts"]["down"].unbind(), strict=True)
    for e, (up, down) in enumerate(experts):
        token, choice = (chosen == e).nonzero(as_tuple=True)
        gate, value = (x.index_select(0, token) @ up.T).chunk(2, -1)
        y.index_add_(0, token, (F.silu(gate) * value) @ down.T * weights[token, choice, None])
    return y


def one_token(params: Any, x: Tensor, k: int) -> Tensor:
    """A loop over the experts that ``x [1, D]`` has chosen."""
    _, chosen, weights = route(params, x, k)
    y, experts = torch.zeros_like(x), params["experts"]
    for e, weight in zip(chosen[0].tolist(), weights[0], strict=True):
        gate, value = (x @ experts["up"][e].T).chunk(2, -1)
        y += (F.silu(gate) * value) @ experts["down"][e].T * weight
    return y


def floor(params: Any, x: Tensor, k: int) -> Callable[[], None]:
    """The layer's six products on perfectly even groups, and nothing else."""
    up, down = params["experts"]["up"].detach(), params["experts"]["down"].detach()
    rows, hidden, pre = (
        torch.randn(len(up), len(x) * k // len(up), width, dtype=x.dtype, device=x.device)
        for width in (x.shape[-1], down.shape[-1], up.shape[1])
    )

    forward = (rows, up.mT), (hidden, down.mT)
    pairs = *forward, (rows, down), (rows.mT, hidden), (pre, up), (pre.mT, rows)
    # A CPU would spend much of the time on the pages of new results.
    results = [torch.bmm(a, b) if x.is_cpu else None for a, b in pairs]

    def products() -> None:
        for (a, b), result in zip(pairs, results, strict=True):
            torch.bmm(a, b, out=result)

    return products
