"""Checkpoints: any pytree, written by any mesh and read by any other."""

from puremoe.checkpoint.reading import load
from puremoe.checkpoint.writing import save

__all__ = ["load", "save"]
