"""The picture of a training run: its loss, and each block's expert load."""

import math
from pathlib import Path

import puremoe as pm
from puremoe.lm.train import History

SUFFIXES = ".png", ".svg", ".pdf", ".jpg", ".jpeg"


def save(path: Path, history: History, heldout_bits: float, unigram_bits: float) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a screen.

    blocks = history.loads.shape[1]
    across = min(blocks, 2)
    down = 1 + math.ceil(blocks / across)
    figure = Figure(figsize=(9, 2.6 * down), layout="constrained")
    grid = figure.add_gridspec(down, across)

    loss = figure.add_subplot(grid[0, :])
    loss.plot(history.steps, history.bits, lw=1, label="training batch")
    loss.plot(history.steps[-1], heldout_bits, "o", label="held out", clip_on=False)
    loss.axhline(unigram_bits, color="grey", ls=":", label="byte frequencies alone")
    loss.set(title="Loss", xlabel="step", ylabel="bits a byte")
    loss.locator_params("x", integer=True, min_n_ticks=1)
    loss.legend()
    for block, loads in enumerate(history.loads.unbind(1)):
        ax = figure.add_subplot(grid[1 + block // across, block % across])
        pm.plot.expert_load(loads, steps=history.steps, ax=ax).set_title(f"Block {block}")
    figure.savefig(path)
