"""Sorting choices into rows. Leading axes are batches."""

import torch
from torch import Tensor
from torch.nn import functional as F


def sort(
    experts: Tensor, kept: Tensor, num_experts: int, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Give each kept assignment a row: by expert, then by choice, then by token.

    Returns:
        ``targets [T, K]``, each assignment's row or -1; ``sources [R]``, each row's assignment
        ``t * K + k`` or -1; and ``offsets [E + 1]``, where each expert's rows start.
    """
    unknown = kept & ((experts < 0) | (experts >= num_experts))
    if unknown.any():
        raise ValueError(
            f"plan: routing.experts holds {int(experts[unknown][0])}, but there are "
            f"{num_experts} experts; set routing.kept to False where a choice is to be skipped"
        )
    return sort_unchecked(experts, kept, num_experts, num_rows)


def sort_unchecked(
    experts: Tensor, kept: Tensor, num_experts: int, num_rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    targets, sources, offsets = sort_all(experts.where(kept, num_experts), num_experts)
    offsets = offsets.clamp(max=num_rows)
    live = torch.arange(sources.shape[-1], device=experts.device) < offsets[..., -1:]
    sources = F.pad(sources.where(live, -1), (0, num_rows - sources.shape[-1]), value=-1)
    return targets.where(targets < offsets[..., -1:, None], -1), sources.contiguous(), offsets


def sort_all(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """``sort`` with a row for every assignment. The id ``num_experts`` comes last."""
    *batch, tokens, choices = experts.shape
    queues, order = experts.mT.flatten(-2).int().sort(stable=True)
    rows = torch.arange(tokens * choices, device=experts.device)
    sources = rows.view(tokens, choices).T.take(order)
    targets = order.new_empty(order.shape).scatter_(-1, sources, rows.expand_as(order))
    bounds = torch.arange(num_experts + 1, dtype=torch.int32, device=experts.device)
    offsets = torch.searchsorted(queues.contiguous(), bounds.repeat(*batch, 1), out_int32=True)
    return targets.view(experts.shape).int(), sources.int().contiguous(), offsets


def offsets(sizes: Tensor, num_rows: int) -> Tensor:
    """Where each group starts."""
    starts = F.pad(sizes.cumsum(-1), (1, 0))
    fits = ((sizes >= 0) & (sizes <= num_rows) & (starts[..., 1:] <= num_rows)).all(-1)
    if not fits.all():
        bad = sizes[~fits][0].tolist()
        raise ValueError(
            f"grouped_matmul: sizes {bad} sum to {sum(bad)}, but there are {num_rows} rows; "
            "no size may be negative, nor their sum more than the rows"
        )
    return starts.int().contiguous()
