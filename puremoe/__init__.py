"""Mixture-of-Experts training as pure functions on pytrees of torch tensors."""

from puremoe.checkpoint import load, save
from puremoe.pure.capacity import Capacity, dense_dispatch, queue_slots
from puremoe.pure.config import Gated, MoEConfig, init_moe
from puremoe.pure.dispatch import Plan, combine, dispatch, plan
from puremoe.pure.gates import CosineGate, LinearGate
from puremoe.pure.keys import bernoulli, fold_in, key, normal, split, uniform
from puremoe.pure.layer import moe
from puremoe.pure.losses import balance_loss, load_importance_loss, z_loss
from puremoe.pure.matmul import grouped_matmul
from puremoe.pure.optim import *  # noqa: F403
from puremoe.pure.parallel.layout import Parallel, moe_specs
from puremoe.pure.parallel.optimizer import shard_optimizer, state_specs
from puremoe.pure.parallel.rebalance import move_experts, place_experts
from puremoe.pure.routers.balanced import ExpertChoice, Sinkhorn, Soft
from puremoe.pure.routers.fixed import Hash, Replay
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.routing import Routing
from puremoe.pure.sharding import *  # noqa: F403
from puremoe.pure.statistics import RoutingStats, routing_stats, update_bias
from puremoe.transforms import *  # noqa: F403
from puremoe.transforms.sharding import *  # noqa: F403
