"""Expert load over training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from puremoe.arrays import to_numpy
from puremoe.plot import canvas
from puremoe.pure.checks import Checker

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_check = Checker("plot.expert_load")


def expert_load(
    loads: Tensor | Sequence[Any], *, steps: Sequence[int] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw each expert's share of the assignments over training, as stacked bands.

    With even loads, the bands line up with the colour key.

    Args:
        loads: ``[steps, E]``, or a list with ``routing_stats(routing).load`` for each step.
        steps: The number of each step. By default they count from 1.
        ax: Where to draw. By default, in a new figure.
    """
    try:
        counts = np.array(to_numpy(loads), dtype=float)
    except (TypeError, ValueError):
        raise _check.fail("loads is no table; give each step's routing_stats(...).load") from None
    if counts.ndim != 2 or not counts.size:
        raise _check.fail(f"loads has shape {list(counts.shape)}, but must be [steps, E]")
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise _check.fail("loads must be finite, and not negative")
    numbers = np.arange(1, len(counts) + 1) if steps is None else np.array(to_numpy(steps))
    if numbers.shape != (len(counts),):
        raise _check.fail(
            f"steps has shape {list(numbers.shape)}, but loads has {len(counts)} rows"
        )
    totals = counts.sum(1, keepdims=True)
    shares = 100 * counts / np.where(totals > 0, totals, 1)
    if len(counts) == 1:  # A band needs two ends.
        numbers, shares = numbers + np.array([-0.5, 0.5]), shares.repeat(2, 0)

    ax = canvas.axes(ax, 6.4, 3.0)
    ax.stackplot(numbers, shares.T, colors=canvas.colours(counts.shape[1]), linewidth=0)
    ax.set(xlabel="step", ylabel="share of the load, %", ylim=(0, 100))
    ax.margins(x=0)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    canvas.add_expert_key(ax, counts.shape[1])
    return ax
