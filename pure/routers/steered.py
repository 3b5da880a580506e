"""A loaded block's balancing bias, which is neither a parameter nor a setting."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from puremoe.pure.reprs import as_call
from puremoe.pure.routers.routing import RouterTraits, Routing, is_fused, traits_of


@dataclass(frozen=True, eq=False)
class Steered:
    """A router with the balancing bias that it was trained with, unless a call brings another."""

    router: Any
    bias: Tensor

    __repr__ = as_call

    @property
    def traits(self) -> RouterTraits:
        # The bias goes by the experts' numbers.
        return traits_of(self.router)._replace(symmetric=False, fused=is_fused(self.router))

    def operands(self, x: Tensor, gate: Any, mask: Any, bias: Tensor | None, plans: bool) -> Any:
        bias = self.bias.to(x.device) if bias is None else bias
        return self.router.operands(x, gate, mask, bias, plans)

    def __call__(self, logits: Tensor, *, bias: Tensor | None = None, **options: Any) -> Routing:
        bias = self.bias.to(logits.device) if bias is None else bias
        return self.router(logits, bias=bias, **options)


def bias_for(router: Any, given: Tensor | None, device: torch.device) -> Tensor | None:
    """The bias of a call. It belongs to the layer, so a router that stands in gets it too."""
    return router.bias.to(device) if given is None and isinstance(router, Steered) else given
