"""The layer as a ``torch.nn.Module``."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from puremoe.interop.steered import Steered
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig, Params
from puremoe.pure.layer.moe import moe
from puremoe.pure.layer.renumbered import is_marked, mark
from puremoe.pure.routers.routing import Routing

__all__ = ["MoE"]


class MoE(nn.Module):
    """``moe`` with its parameters, named by their paths: ``router.weight``, ``experts.up``...

    Args:
        params: From ``init_moe``, ``upcycle`` or ``load_block``. The module shares their memory.
        config: The layer. A loaded block's balancing bias is copied to the buffer ``bias``.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> layer = MoE(init_moe(key(0), config), config)
    >>> y, routing = layer(torch.ones(3, 8))
    >>> list(layer.state_dict())
    ['experts.down', 'experts.up', 'router.weight']
    """

    bias: Tensor | None

    def __init__(self, params: Params, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        leaves, structure = tree.flatten(params)
        names = [".".join(map(str, path)) for path in structure.paths()]
        self._names = tree.unflatten(structure, names)
        tied: dict[Tensor, nn.Parameter] = {}
        for name, path, leaf in zip(names, tree.paths(params, "params"), leaves, strict=True):
            Checker("MoE").floating(path, leaf)
            parameter = leaf if isinstance(leaf, nn.Parameter) else nn.Parameter(leaf)
            *parents, last = name.split(".")
            reduce(_child, parents, self).register_parameter(last, tied.setdefault(leaf, parameter))

    @property
    def config(self) -> MoEConfig:
        """The layer, with the module's present ``bias`` if it has one."""
        if self.bias is None:
            return self._config
        return replace(self._config, router=Steered(self._config.router, self.bias))

    @config.setter
    def config(self, config: MoEConfig) -> None:
        if not isinstance(config, MoEConfig):
            raise TypeError(f"MoE: config is a {type(config).__name__}; call MoE(params, config)")
        bias = None
        if isinstance(router := config.router, Steered):
            # A copy: one config may serve many layers, and each loads and updates its own bias.
            config, bias = replace(config, router=router.router), router.bias.clone()
        self._config = config
        self.register_buffer("bias", bias)

    @property
    def params(self) -> Params:
        """The module's present parameters, as the pure functions take them."""
        # Looked up each time: ``fully_shard`` and ``functional_call`` swap the attributes.
        return tree.map(lambda name: reduce(getattr, name.split("."), self), self._names)

    def forward(self, x: Tensor, **options: Any) -> tuple[Tensor, Routing]:
        """``moe(self.params, x, self.config, **options)``, in training and evaluation alike."""
        return moe(self.params, x, self.config, **options)

    def extra_repr(self) -> str:
        return repr(self.config)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if is_marked(self._names.get("router")):
            state[prefix + "renumbered"] = torch.tensor(True)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """The mark of ``move_experts`` comes and goes with the gate's weights."""
        if state.pop(prefix + "renumbered", False):
            mark(self._names)
        elif is_marked(self._names.get("router")) and any(
            name.startswith(prefix + "router.") for name in state
        ):
            self._names["router"] = dict(self._names["router"])
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``to`` and its kin move the bias, but must not round it: that would change choices."""
        exact = self.bias
        super()._apply(fn, recurse)
        if exact is not None and self.bias is not None and self.bias.itemsize < 4:
            self.bias = exact.to(self.bias.device)
        return self


def _child(parent: Any, name: str) -> Any:
    if name not in dict(parent.named_children()):
        parent.add_module(name, nn.Module())
    return getattr(parent, name)
