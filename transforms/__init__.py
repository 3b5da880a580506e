"""Functions of functions. Each takes any function of pytrees, and nests with ``torch.func``."""

from puremoe.transforms.capture import cuda_graph
from puremoe.transforms.gradients import value_and_grad
from puremoe.transforms.loops import scan
from puremoe.transforms.microbatches import accumulate
from puremoe.transforms.per_example import clipped_grad_sum, per_example_grad_norms
from puremoe.transforms.recompute import remat

__all__ = [
    "accumulate",
    "clipped_grad_sum",
    "cuda_graph",
    "per_example_grad_norms",
    "remat",
    "scan",
    "value_and_grad",
]
