"""Optimizers, schedules and loss scaling, as pure functions on pytrees."""

from puremoe.pure.optim.loss_scale import LossScale, init_loss_scale, update_loss_scale
from puremoe.pure.optim.norm import clip_by_global_norm, global_norm
from puremoe.pure.optim.optimizers import Optimizer, adam, adamw, optimizer, sgd
from puremoe.pure.optim.rules import UpdateRule
from puremoe.pure.optim.schedules import constant_schedule, cosine_schedule, warmup_schedule
from puremoe.pure.optim.state import OptimizerState

__all__ = [
    "LossScale",
    "Optimizer",
    "OptimizerState",
    "UpdateRule",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_schedule",
    "global_norm",
    "init_loss_scale",
    "optimizer",
    "sgd",
    "update_loss_scale",
    "warmup_schedule",
]
