"""Knowing, for every tensor on a mesh, the axes along which it varies.

``marks`` has what can be known, ``rules`` how it passes through operations, and ``eager`` and
``traced`` apply them. The rest of the library uses only the names below.
"""

from puremoe.pure.tracking.eager import as_one, untracked
from puremoe.pure.tracking.lifting import shared, sharing
from puremoe.pure.tracking.marks import CUT, POOLED, ROUTED, SENT, SUMMED, UNLIFTED, VARIES, WHOLE
from puremoe.pure.tracking.queries import (
    Axes,
    Running,
    add,
    assume,
    axes_with,
    checked,
    cut_marks,
    cuts,
    expect_replicated,
    have_history,
    inherit,
    kinds,
    lacking,
    lift,
    mark_gradients,
    place,
    read,
    remove,
    sent,
    shapes,
    shard_keys,
    within,
    write,
)
from puremoe.pure.tracking.rules import UNSEEN_MEETING
from puremoe.pure.tracking.traced import on_marks

__all__ = [
    "CUT",
    "POOLED",
    "ROUTED",
    "SENT",
    "SUMMED",
    "UNLIFTED",
    "UNSEEN_MEETING",
    "VARIES",
    "WHOLE",
    "Axes",
    "Running",
    "add",
    "as_one",
    "assume",
    "axes_with",
    "checked",
    "cut_marks",
    "cuts",
    "expect_replicated",
    "have_history",
    "inherit",
    "kinds",
    "lacking",
    "lift",
    "mark_gradients",
    "on_marks",
    "place",
    "read",
    "remove",
    "sent",
    "shapes",
    "shard_keys",
    "shared",
    "sharing",
    "untracked",
    "within",
    "write",
]
