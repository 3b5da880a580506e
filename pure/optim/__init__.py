"""Optimizers, schedules and loss scaling, as pure functions on pytrees."""

from puremoe.pure.optim.average import ema
from puremoe.pure.optim.loss_scale import LossScale, init_loss_scale, update_loss_scale
from puremoe.pure.optim.muon import muon, muon_adamw
from puremoe.pure.optim.norm import clip_by_global_norm, global_norm
from puremoe.pure.optim.optimizers import Optimizer, adam, adamw, optimizer, sgd
from puremoe.pure.optim.partition import partition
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
    "ema",
    "global_norm",
    "init_loss_scale",
    "muon",
    "muon_adamw",
    "optimizer",
    "partition",
    "sgd",
    "update_loss_scale",
    "warmup_schedule",
]
