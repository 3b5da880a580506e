"""Importing this lets ``torch.export.save`` and ``torch.load`` take our named tuples."""

import torch

from puremoe.checkpoint.nodes import OURS
from puremoe.pure import internals

for cls in OURS.values():
    internals.register_named_tuple(cls, serialized_type_name=f"puremoe.{cls.__name__}")
    torch.serialization.add_safe_globals([cls])  # An exported program keeps its example inputs.
