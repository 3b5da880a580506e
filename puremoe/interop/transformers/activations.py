"""transformers' activations in our terms."""

from typing import Any

from torch import nn
from torch.nn import functional as F
from transformers import activations

from puremoe.pure import internals
from puremoe.pure.activations.fusing import GATED
from puremoe.pure.layer.config import Gated
from puremoe.pure.layer.gating import GLU

# Functions and exact classes: a subclass may compute something else.
_NAMES: dict[Any, str] = {
    **dict.fromkeys([F.silu, nn.SiLU, activations.SiLUActivation], "silu"),
    **dict.fromkeys([F.gelu, nn.GELU, activations.GELUActivation], "gelu"),
    **dict.fromkeys([F.relu, nn.ReLU], "relu"),
    activations.ReLUSquaredActivation: "relu2",
}
_GATED_FORMS = {plain: name for name, plain in GATED.items()}


def fused_name(act: Any, *, gated: bool) -> str | None:
    """Our name for ``act(pre)``, or if gated for ``act(gate) * up``; ``None`` if in any doubt."""
    if isinstance(act, nn.Module):
        # A named activation is never called, so whatever was attached to it would be skipped.
        if internals.has_hooks(act) or "forward" in vars(act):
            return None
        if getattr(act, "approximate", "none") != "none":
            return None
        act = type(act)
    plain = _NAMES.get(act)
    return _GATED_FORMS.get(plain) if plain and gated else plain


def gated_by(act: Any, limit: float | None = None, *, clamps_first: bool = False) -> str | Gated:
    """``act(gate) * up``, by its name if it has one."""
    name = fused_name(act, gated=True) if limit is None else None
    return name or Gated(GLU(fused_name(act, gated=False) or act, limit, clamps_first))
