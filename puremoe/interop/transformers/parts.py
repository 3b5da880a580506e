"""Finding a model's MoE blocks, and the modules within them."""

import re
from typing import Any

from torch import nn

_LAYER = re.compile(r"(?:^|\.)(?:layers|block)\.(\d+)\.")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # Compiled, checkpointed.
_FAMILY = re.compile(r"transformers\.models\.(\w+)\.\w+")
_SHARED = "shared_experts", "shared_expert", "shared_mlp"


def plain(name: str) -> str:
    """A tensor's or module's name, without the levels that torch's wrappers add."""
    return _WRAPPERS.sub("", name)


def family_of(thing: object) -> str | None:
    """The folder of ``transformers.models`` that defines the class of a module or a config."""
    found = (_FAMILY.fullmatch(kind.__module__) for kind in type(thing).__mro__)
    return next((match[1] for match in found if match), None)


class Parts:
    """One block. Its modules copy their settings from the config once, and then go by their own.

    So a setting is read as an attribute of this, from the router or else from the block.
    """

    def __init__(self, prefix: str, layer: int, block: Any) -> None:
        self.prefix, self.layer, self.block = prefix, layer, block
        self.family, self.experts = family_of(block), block.experts
        self.router: Any = getattr(block, "gate", None) or getattr(block, "router", None)

    def __getattr__(self, name: str) -> Any:
        for module in *self.router.modules(), self.block:
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"{self.prefix[:-1]} has no {name} in this version of transformers")

    def mlps(self) -> list[nn.Module]:
        """The modules that apply an activation."""
        is_stacked = not isinstance(self.experts, nn.ModuleDict)
        routed = [self.experts] if is_stacked else [*self.experts.values()]
        shared = [getattr(self.block, name, None) for name in _SHARED]
        return routed + [mlp for mlp in shared if mlp and any(p.numel() for p in mlp.parameters())]


def blocks_in(model: nn.Module) -> list[Parts]:
    """Those in numbered layers, however the model is wrapped."""
    return [
        Parts(prefix, int(match[1]), module)
        for prefix, module in modules_of(model).items()
        if "experts" in dict(module.named_children()) and (match := _LAYER.search(prefix))
    ]


def stranger_in(root: nn.Module, prefix: str = "") -> str | None:
    """Names a module with tensors that transformers did not put there, such as an adapter."""
    for name, module in modules_of(root).items():
        kind = type(module)
        is_theirs = kind.__module__.startswith(("transformers.", "torch."))
        if not is_theirs and [*module.parameters(), *module.buffers()]:
            return f"{(prefix + name)[:-1]} is a {kind.__module__}.{kind.__name__}"
    return None


def modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """By their prefixes. What a wrapper holds comes after it, and so takes its place."""
    return {plain(name and f"{name}."): module for name, module in root.named_modules()}
