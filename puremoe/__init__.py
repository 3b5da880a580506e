"""Mixture-of-Experts training as pure functions on pytrees of torch tensors."""

from puremoe.pure.optim import *  # noqa: F403
from puremoe.pure.sharding import *  # noqa: F403
from puremoe.transforms import *  # noqa: F403
from puremoe.transforms.sharding import *  # noqa: F403
