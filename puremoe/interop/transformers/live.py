"""A live block's settings. Its modules copy them from the config once, and then go by their own."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_FIELDS = {  # The config's field, by the module's attribute.
    "top_k": "num_experts_per_tok",
    "num_group": "n_group",
    "alpha": "swiglu_alpha",
    "limit": "swiglu_limit",
    **{name: name for name in ("n_group", "topk_group", "norm_topk_prob")},
    **{name: name for name in ("routed_scaling_factor", "expert_capacity")},
}
_ACTIVATIONS = {"act_fn": "hidden_act", "act": "dense_act_fn"}


def settings_of(modules: Iterable[nn.Module]) -> dict[str, Any]:
    """By the config's names. Parents come first, so that a router's ``top_k`` beats its block's."""
    settings: dict[str, Any] = {}
    for module in modules:
        if not [*module.parameters()]:  # An activation may have an ``alpha`` or an ``act`` too.
            continue
        settings |= {
            field: vars(module)[name] for name, field in _FIELDS.items() if name in vars(module)
        }
        for name, field in _ACTIVATIONS.items():
            act = getattr(module, name, None)
            if act is not None and repr(first := settings.setdefault(field, act)) != repr(act):
                raise ValueError(
                    f"the experts must have one activation, but have {first} and {act}"
                )
    return settings
