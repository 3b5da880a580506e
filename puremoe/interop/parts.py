"""The children of ``MoE`` that hold its parameters: router, experts and shared experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from puremoe.kernels.precision import autocast
from puremoe.pure import internals
from puremoe.pure.checks import Checker
from puremoe.pure.layer.call import begin
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.experts import apply_experts, shared_experts
from puremoe.pure.layer.moe import moe
from puremoe.pure.layer.route import gate_logits, route
from puremoe.pure.routers.dispatch import with_axes
from puremoe.pure.routers.routing import Routing, traits_of

_check = Checker("moe")


class Part(nn.Module):
    """Holds one entry of the layer's parameters, and is called for the work that uses them.

    The layer hands it that work as ``apply``. So settings stay in one place, and a wrapper that
    casts its inputs cannot round the balancing bias.
    """

    def forward(self, *inputs: Any, apply: Callable[..., Any]) -> Any:
        return apply(self, *inputs)


def is_bare(child: Any) -> bool:
    """Whether nothing could tell if ``child`` were not called."""
    if not isinstance(child, nn.Module):
        return True
    is_patched = type(child).forward is not Part.forward or "forward" in vars(child)
    return not (is_patched or internals.has_hooks(child))


def moe_by_parts(
    call: Callable[..., Any], x: Tensor, config: MoEConfig, **options: Any
) -> tuple[Tensor, Routing]:
    """``moe`` in steps, where ``call(name, f, *inputs)`` is ``f({name: parameters}, *inputs)``."""
    router, mask, axis = options["router"], options["mask"], options["axis"]
    if router is not None and (traits_of(router).slots or traits_of(config.router).slots):
        config = replace(config, router=router)
    if traits_of(config.router).slots:
        logits = call("router", partial(_logits, config=config, mask=mask), x)
        y, routing = call("experts", partial(_mixed, config=config, **options), x, logits)
    else:
        routing = call("router", partial(route, config=config, **options), x)
        if axis is None:
            config = _with_budget(config, config.router if router is None else router, x)
        y = call("experts", partial(apply_experts, config=config, axis=axis), x, routing)
    if config.shared_hidden:
        y = y + call("shared", partial(_shared, config=config, mask=mask), x)
    return y, routing


def _with_budget(config: MoEConfig, router: Any, x: Tensor) -> MoEConfig:
    """``apply_experts`` does not know the router, and would have a row for every listed expert."""
    rows, tokens = traits_of(router).rows, x.numel() // config.dim
    if rows is None or config.budget is not None or not tokens:
        return config
    return replace(config, budget=rows(tokens, config.gate_outputs) / tokens)


def _logits(params: Params, x: Tensor, config: MoEConfig, mask: Tensor | None) -> Tensor:
    return with_axes(gate_logits(begin(_check, x, config, mask, None), params["router"]), x)


def _mixed(
    params: Params, x: Tensor, logits: Tensor, config: MoEConfig, **options: Any
) -> tuple[Tensor, Routing]:
    def gate(*_: Any) -> Tensor:
        return logits.reshape(-1, logits.shape[-1])

    config = replace(config, gate=gate, shared_hidden=0, shared_gate=False)
    return moe({"router": {}, **params}, x, config, **options)


def _shared(params: Params, x: Tensor, config: MoEConfig, mask: Tensor | None) -> Tensor:
    call = begin(_check, x, config, mask, None)
    return with_axes(shared_experts(call, params["shared"], autocast(call.x)), x)
