"""Lets what 0.1.0 pickled, as ``torch.save`` does, find its classes."""

import sys

from puremoe.pure.routers import steered

_MOVED = "capacity config dispatch gates parallel.layout routers.balanced routing statistics"

sys.modules |= {f"puremoe.pure.{old}": sys.modules["puremoe"] for old in _MOVED.split()}
sys.modules["puremoe.interop.steered"] = steered
