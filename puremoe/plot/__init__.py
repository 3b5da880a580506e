"""Plots of routings and layouts. Each draws on a matplotlib ``Axes`` and returns it.

matplotlib is the ``plot`` extra, and is imported by the first plot.
"""

from puremoe.plot.loads import expert_load
from puremoe.plot.shards import layout
from puremoe.plot.text import tokens

__all__ = ["expert_load", "layout", "tokens"]
