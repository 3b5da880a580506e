"""Mixture-of-Experts training as pure functions on pytrees of torch tensors."""

from puremoe import interop, pickles, plot  # noqa: F401
from puremoe.arrays import from_numpy, to_numpy
from puremoe.checkpoint import load, save
from puremoe.pure.keys import bernoulli, fold_in, key, normal, split, uniform
from puremoe.pure.layer.config import Gated, MoEConfig, init_moe
from puremoe.pure.layer.experts import apply_experts
from puremoe.pure.layer.losses import balance_loss, load_importance_loss, sparsity_loss, z_loss
from puremoe.pure.layer.moe import moe
from puremoe.pure.layer.parallel import Parallel, moe_specs
from puremoe.pure.layer.rebalance import move_experts, place_experts
from puremoe.pure.layer.route import route
from puremoe.pure.layer.soft import Soft
from puremoe.pure.layer.statistics import RoutingStats, routing_stats, update_bias, update_sparsity
from puremoe.pure.layer.upcycle import upcycle
from puremoe.pure.ops.matmul import grouped_matmul
from puremoe.pure.optim import (
    LossScale,
    Optimizer,
    OptimizerState,
    UpdateRule,
    adam,
    adamw,
    clip_by_global_norm,
    constant_schedule,
    cosine_schedule,
    global_norm,
    init_loss_scale,
    optimizer,
    sgd,
    update_loss_scale,
    warmup_schedule,
)
from puremoe.pure.optim.sharded import shard_optimizer, state_specs
from puremoe.pure.routers.across import ExpertChoice, Sinkhorn, TokenRounding
from puremoe.pure.routers.capacity import Capacity, dense_dispatch, queue_slots
from puremoe.pure.routers.dispatch import Plan, combine, dispatch, plan
from puremoe.pure.routers.fixed import Hash, Replay
from puremoe.pure.routers.gates import CosineGate, LinearGate
from puremoe.pure.routers.routing import RouterTraits, Routing
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.routers.variable import ReLU, TopP
from puremoe.pure.sharding import (
    Mesh,
    P,
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    ppermute,
    process_mesh,
    psum,
    psum_scatter,
    pvary,
    ragged_all_to_all,
    reshard,
    reshard_plan,
    shard,
    simulated_mesh,
    unshard,
)
from puremoe.transforms import (
    accumulate,
    clipped_grad_sum,
    cuda_graph,
    per_example_grad_norms,
    remat,
    value_and_grad,
)
from puremoe.transforms.sharding import (
    check_gradients,
    from_dtensor,
    shard_map,
    to_dtensor,
    to_local,
    to_whole,
)

__all__ = [
    "Capacity",
    "CosineGate",
    "ExpertChoice",
    "Gated",
    "Hash",
    "LinearGate",
    "LossScale",
    "Mesh",
    "MoEConfig",
    "Optimizer",
    "OptimizerState",
    "P",
    "Parallel",
    "Plan",
    "ReLU",
    "Replay",
    "RouterTraits",
    "Routing",
    "RoutingStats",
    "Sinkhorn",
    "Soft",
    "TokenRounding",
    "TopK",
    "TopP",
    "UpdateRule",
    "accumulate",
    "adam",
    "adamw",
    "all_gather",
    "all_to_all",
    "apply_experts",
    "axis_index",
    "axis_size",
    "balance_loss",
    "bernoulli",
    "check_gradients",
    "clip_by_global_norm",
    "clipped_grad_sum",
    "combine",
    "constant_schedule",
    "cosine_schedule",
    "cuda_graph",
    "dense_dispatch",
    "dispatch",
    "fold_in",
    "from_dtensor",
    "from_numpy",
    "global_norm",
    "grouped_matmul",
    "init_loss_scale",
    "init_moe",
    "interop",
    "key",
    "load",
    "load_importance_loss",
    "moe",
    "moe_specs",
    "move_experts",
    "normal",
    "optimizer",
    "per_example_grad_norms",
    "place_experts",
    "plan",
    "plot",
    "pmax",
    "pmean",
    "ppermute",
    "process_mesh",
    "psum",
    "psum_scatter",
    "pvary",
    "queue_slots",
    "ragged_all_to_all",
    "remat",
    "reshard",
    "reshard_plan",
    "route",
    "routing_stats",
    "save",
    "sgd",
    "shard",
    "shard_map",
    "shard_optimizer",
    "simulated_mesh",
    "sparsity_loss",
    "split",
    "state_specs",
    "to_dtensor",
    "to_local",
    "to_numpy",
    "to_whole",
    "uniform",
    "unshard",
    "upcycle",
    "update_bias",
    "update_loss_scale",
    "update_sparsity",
    "value_and_grad",
    "warmup_schedule",
    "z_loss",
]
