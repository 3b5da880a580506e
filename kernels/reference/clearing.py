"""Zeroing a tensor in place, on a condition that the host has not seen."""

from torch import Tensor


def clear_unless(keeps: Tensor, x: Tensor) -> None:
    """``keeps`` is one boolean, and ``x`` is contiguous."""
    if not (keeps.is_cpu and keeps):  # Looking is free there, and saves a pass.
        x.masked_fill_(~keeps, 0)
