"""What the plots share: matplotlib if it is there, and a colour for each expert."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For users' own words, in which a dollar or a backslash is not markup.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_TINT = 0.35  # The share of white in a colour, so that black text shows on it.


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("plots need matplotlib; run pip install matplotlib")


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """``ax``, or if there is none, a new figure's."""
    require_matplotlib()
    from matplotlib import pyplot

    if ax is None:
        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, pyplot.Axes):
        raise TypeError(f"plot: ax is a {type(ax).__name__}; pass one Axes, such as axes[0]")
    return ax


def colours(count: int) -> np.ndarray:
    """``[count, 3]``, all different."""
    from matplotlib import colormaps

    if count <= 20:  # tab20 holds a dark and a light shade of ten hues. The dark ones come first.
        full = colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])
    else:
        full = colormaps["turbo"](np.linspace(0.05, 0.95, count))
    return _TINT + (1 - _TINT) * full[:, :3]


def add_expert_key(ax: "Axes", count: int) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize
    from matplotlib.ticker import MaxNLocator

    scale = ScalarMappable(Normalize(-0.5, count - 0.5), ListedColormap(colours(count)))
    ticks = MaxNLocator(8, integer=True, min_n_ticks=1)
    ax.figure.colorbar(scale, ax=ax, label="expert", ticks=ticks, pad=0.02, fraction=0.05)
