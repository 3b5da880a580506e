"""Tokens coloured by their expert."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from puremoe.plot import canvas
from puremoe.pure.checks import Checker
from puremoe.pure.routers.routing import Routing, checked

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_check = Checker("plot.tokens")
_VISIBLE = {"\n": "↵", "\t": "→", " ": " "}
_COLUMN, _LINE = 0.095, 0.21  # A character's cell, in inches.


class _Cell(NamedTuple):
    token: int
    line: int
    column: int
    text: str


def tokens(
    text: Sequence[str] | bytes, routing: Routing, *, columns: int = 72, ax: "Axes | None" = None
) -> "Axes":
    """Write out a text, with each token on the colour of the best expert that kept it.

    A token that is masked, or that every expert dropped, is grey on white.

    Args:
        text: A string for each token of the routing, in order. In a ``str`` or ``bytes``, each
            character or byte is a token.
        routing: What ``moe`` or a router returned for them.
        columns: The characters in a line.
        ax: Where to draw. By default, in a new figure.
    """
    _check.count("columns", columns)
    routing = checked("plot.tokens", routing)
    words = [chr(b) if b < 128 else "·" for b in text] if isinstance(text, bytes) else list(text)
    if not all(isinstance(word, str) for word in words):
        raise _check.fail("text must hold a string for each token; decode the ids one by one")
    if len(words) != routing.mask.numel() or not words:
        raise _check.fail(
            f"text has {len(words)} tokens, and the routing has {routing.mask.numel()}; "
            "give the same tokens to both, and at least one"
        )
    kept = routing.kept & routing.mask[..., None]
    best = routing.experts.gather(-1, kept.byte().argmax(-1, keepdim=True))[..., 0]
    experts, count = best.where(kept.any(-1), -1).flatten().tolist(), routing.logits.shape[-1]
    cells = list(_wrap(words, columns))
    lines = cells[-1].line + 1

    ax = canvas.axes(ax, columns * _COLUMN + 0.8, max(lines * _LINE + 0.2, 1.4))
    ax.set(xlim=(0, columns), ylim=(lines, 0), aspect=_LINE / _COLUMN)
    ax.set_axis_off()
    canvas.add_expert_key(ax, count)
    _draw(ax, cells, experts, count, columns)
    return ax


def _wrap(words: Sequence[str], columns: int) -> Iterator[_Cell]:
    """Where the tokens go. One is cut in two only at a line end of its own, or if it must be."""
    line = column = 0
    for token, word in enumerate(words):
        if column and column + len(word.partition("\n")[0]) > columns:
            line, column = line + 1, 0
        for piece in (word or " ").splitlines(keepends=True):
            shown = "".join(_VISIBLE.get(c, c if c.isprintable() else "·") for c in piece)
            while shown:
                if column == columns:
                    line, column = line + 1, 0
                fits, shown = shown[: columns - column], shown[columns - column :]
                yield _Cell(token, line, column, fits)
                column += len(fits)
            if piece.endswith("\n"):
                line, column = line + 1, 0


def _draw(ax: "Axes", cells: list[_Cell], experts: list[int], count: int, columns: int) -> None:
    from matplotlib.patches import Rectangle

    ax.figure.canvas.figure.draw_without_rendering()  # The type is sized to the laid-out axes.
    size = 1.6 * ax.get_window_extent().width / ax.figure.dpi * 72 / columns
    colours = canvas.colours(count)
    for token, line, column, text in cells:
        expert = experts[token]
        if expert >= 0:
            box = (column, line + 0.05), len(text), 0.9
            ax.add_patch(Rectangle(*box, facecolor=colours[expert], edgecolor="white", lw=0.4))
        ax.text(
            column + len(text) / 2,
            line + 0.72,
            text,
            color="black" if expert >= 0 else "grey",
            family="monospace",
            size=size,
            ha="center",
            in_layout=False,
            **canvas.VERBATIM,
        )
