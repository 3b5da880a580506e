"""Importing this lets ``torch.export.save`` and ``torch.load`` take our named tuples."""

import torch

from puremoe.pure import internals
from puremoe.pure.layer.statistics import RoutingStats
from puremoe.pure.optim import LossScale, OptimizerState
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.routers.routing import Routing
from puremoe.pure.weights import STAND_INS

for cls in LossScale, OptimizerState, Plan, Routing, RoutingStats, *STAND_INS:
    internals.register_named_tuple(cls, serialized_type_name=f"puremoe.{cls.__name__}")
    torch.serialization.add_safe_globals([cls])  # An exported program keeps its example inputs.
