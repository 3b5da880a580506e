"""Moving the layers' balancing biases when an optimizer steps.

No earlier moment is safe: a checkpoint may yet run a layer again, and must find the same bias. It
also makes one move of all the micro-batches, as if they had been one batch.
"""

import itertools
from functools import cache
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from puremoe.pure import internals

# In the order of their making, which is the same on all ranks.
_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_serials = itertools.count()
_with_an_optimizer: WeakSet[nn.Module] = WeakSet()


def enrol(layer: nn.Module) -> None:
    """Have ``layer.update_bias()`` called after each step of its optimizer, while it lives."""
    _listen()
    _layers[next(_serials)] = layer


@cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)


@internals.untraced
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    layers = [*_layers.values()]
    held = {id(p) for group in optimizer.param_groups for p in group["params"]} if layers else ()
    for layer in layers:
        if is_its_own := any(id(p) in held for p in layer.parameters()):
            _with_an_optimizer.add(layer)
        # One that is frozen, or trained through a master copy, has only other weights' steps.
        if is_its_own or layer not in _with_an_optimizer:
            layer.update_bias()
