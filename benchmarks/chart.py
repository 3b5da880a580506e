"""Draws the README's chart from docs/performance.md: ``python -m benchmarks.chart``."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "puremoe": "#1f6feb",
    "SonicMoE": "#e8913a",
    "grouped_mm": "#9aa4af",
    "dense einsum": "#5f9e6e",
}


def table(header: str) -> dict[str, list[str]]:
    """The rows, by their first cell, of the table whose first line starts with ``header``."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    lines = page[page.index(header) :].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {name: cells for name, *cells in rows}


def number(cell: str) -> float:
    return float(cell.split()[0])


def draw(axes: Axes, title: str, cases: list[str], times: dict[str, list[float]]) -> None:
    """Each bar is as high as its time over ours, and is labelled with its milliseconds."""
    for i, (name, milliseconds) in enumerate(times.items()):
        places = [place + (i - 1) * 0.29 for place in range(len(cases))]
        heights = [ms / ours for ms, ours in zip(milliseconds, times["puremoe"], strict=True)]
        bars = axes.bar(places, heights, 0.27, label=name, color=COLOURS[name])
        axes.bar_label(bars, [f"{ms:.1f}" for ms in milliseconds], fontsize=8)
    axes.set_xticks(range(len(cases)), cases)
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left", fontsize=8, columnspacing=1)


def main() -> None:
    figure = Figure(figsize=(9.5, 3.5), layout="constrained")
    left, right = figure.subplots(ncols=2, width_ratios=(3, 2))

    rows, shapes = table("| Shape | Floor | puremoe |"), ["fine", "qwen3", "olmoe", "mixtral"]
    columns = {"puremoe": 1, "SonicMoE": 2, "grouped_mm": 3}
    times = {name: [number(rows[shape][i]) for shape in shapes] for name, i in columns.items()}
    draw(left, "The layer, forward and backward", shapes, times)

    rows = table("| | Per-example, eager |")
    names = {
        "puremoe": "puremoe",
        "grouped_mm": "Sort and `grouped_mm`",
        "dense einsum": "Dense einsum",
    }
    times = {name: [number(cell) for cell in rows[row][1::2]] for name, row in names.items()}
    draw(right, "Gradients under vmap", ["64 examples", "32 models"], times)

    left.set_ylabel("Time over puremoe's (lower is faster)")
    figure.supxlabel("Labels are milliseconds in a CUDA graph, on an H100 in bfloat16", fontsize=9)
    figure.savefig(DOCS / "speed.png", dpi=130)


if __name__ == "__main__":
    main()
