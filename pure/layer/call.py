"""What both halves of the layer do first: check a call, and flatten its token axes."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from puremoe.kernels.precision import autocast
from puremoe.pure import tracking
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig, Params, Shapes
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.ranks import Ranks
from puremoe.pure.routers.capacity import Capacity
from puremoe.pure.routers.dispatch import as_matrix, as_vector, shaped_like
from puremoe.pure.routers.routing import Routing
from puremoe.pure.sharding.mesh import Axis, frames


class Call(NamedTuple):
    """One call of the layer, with one token axis.

    Attributes:
        x: ``[T, D]``, not yet rounded by autocast: the gate sees it so. Masked rows may be NaN.
        mask: ``[T]``.
        ranks: Where the experts are, if on a mesh.
    """

    check: Checker
    config: MoEConfig
    x: Tensor
    mask: Tensor | None
    ranks: Ranks | None

    def ready(self, group: str, params: Params, shapes: Shapes, x: Tensor) -> Params:
        """A group of parameters, checked against ``x``, and cast if autocast is on."""
        self.check.params(f'params["{group}"]', params, shapes, x)
        ready = dict(params)
        for name, value in params.items():
            if value.dtype != x.dtype:
                ready[name] = autocast(value)
                self.check.same_kind(f'params["{group}"]["{name}"]', ready[name], "x", x)
        return ready

    def returned(self, routing: Routing, x: Tensor) -> Routing:
        """``routing`` for the caller, with the token axes of ``x``. It knows this call's axes."""
        routing = shaped_like(routing, x)
        if frames():
            tracking.remove([routing.logits], tracking.ROUTED)
        if self.ranks:
            axes = self.ranks.parallel.axes
            tracking.add([routing.logits], axes, tracking.VARIES | tracking.ROUTED)
        return routing


def begin(
    check: Checker, x: Tensor, config: MoEConfig, mask: Tensor | None, axis: Axis | Parallel | None
) -> Call:
    if not isinstance(config, MoEConfig):
        raise TypeError(
            f"{check.caller}: config is a {type(config).__name__}; call moe(params, x, config), "
            "route(params, x, config) or apply_experts(params, x, routing, config)"
        )
    check.floating("x", x)
    if x.ndim == 0 or x.shape[-1] != config.dim:
        width = x.shape[-1] if x.ndim else "none"
        raise check.fail(f"x has width {width}, but config.dim is {config.dim}")
    if mask is not None:
        check.boolean("mask", mask, x.shape[:-1])
        check.same_device("mask", mask, "x", x)
        mask = as_vector(mask)
    if isinstance(config.capacity, Capacity) and config.capacity.per_sequence:
        config = replace(config, capacity=config.capacity.sized_for(x))  # While x has its axes.
    ranks = None if axis is None else Ranks(axis, config)
    return Call(check, config, as_matrix(ranks.mine(x) if ranks else x), mask, ranks)
