"""Meshes, specs and collectives."""

from puremoe.pure.sharding.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
    pvary,
    shard,
    unshard,
)
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.sharding.pieces import piece_of
from puremoe.pure.sharding.process import process_mesh
from puremoe.pure.sharding.ragged import ragged_all_to_all
from puremoe.pure.sharding.resharding import reshard, reshard_plan
from puremoe.pure.sharding.simulated import simulated_mesh
from puremoe.pure.sharding.specs import P

__all__ = [
    "Mesh",
    "P",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "piece_of",
    "pmax",
    "pmean",
    "ppermute",
    "process_mesh",
    "psum",
    "psum_scatter",
    "pvary",
    "ragged_all_to_all",
    "reshard",
    "reshard_plan",
    "shard",
    "simulated_mesh",
    "unshard",
]
