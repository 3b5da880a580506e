"""Running a function on a mesh."""

from puremoe.transforms.sharding.dtensor import from_dtensor, to_dtensor
from puremoe.transforms.sharding.gathering import gathered, shard_specs
from puremoe.transforms.sharding.gradient_check import check_gradients
from puremoe.transforms.sharding.mapping import shard_map, to_local, to_whole
from puremoe.transforms.sharding.pipelining import pipeline

__all__ = [
    "check_gradients",
    "from_dtensor",
    "gathered",
    "pipeline",
    "shard_map",
    "shard_specs",
    "to_dtensor",
    "to_local",
    "to_whole",
]
