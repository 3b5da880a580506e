"""Between a block's tensors in files and in memory, by transformers' own tables."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key

from puremoe.interop.transformers.parts import Parts
from puremoe.interop.transformers.stores import Store
from puremoe.pure.checks import Checker


class Conversion:
    """Follows ``from_pretrained``: every renaming applies, and then at most one converter.

    A stored tensor goes by its key here, which is its name after the renamings.

    Attributes:
        names: The block's stored tensors, by their keys.
    """

    def __init__(
        self,
        check: Checker,
        store: Store,
        stored: Iterable[str],
        parts: Parts,
        state: Iterable[str],
    ) -> None:
        self._model, self._prefix = store.model, parts.prefix
        self._in_memory = {parts.prefix + name for name in state}
        self._renamings = [t for t in store.transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in store.transforms if isinstance(t, WeightConverter)]
        self._converted: dict[str, tuple[WeightConverter, list[str]]] = {}
        self.names: dict[str, str] = {}
        in_layer = (name for name in stored if f".{parts.layer}." in name)
        for name in sorted(in_layer, key=dot_natural_key):
            if (key := self._enter(name)) and self.names.setdefault(key, name) != name:
                raise check.fail(f"{store.label} has both {self.names[key]} and {name}")

    def to_memory(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The block's ``state_dict``."""
        state = {name: stored[name] for name in self._in_memory & stored.keys()}
        for converter, keys in self._converted.values():
            if any(key in stored for key in keys):
                state |= self._run(converter, {key: stored[key] for key in keys})
        return {name.removeprefix(self._prefix): value for name, value in state.items()}

    def to_stored(
        self, state: Mapping[str, Tensor], like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The reverse. A tensor that may be stored either way round lies as in ``like``."""
        stored = {}
        for short, value in state.items():
            if (name := self._prefix + short) not in self._converted:
                stored[name] = value
                continue
            converter, _ = self._converted[name]
            either_way = any(getattr(op, "check_dims", False) for op in converter.operations)
            for key, part in self._run(converter.reverse_transform(), {name: value}).items():
                stored[key] = part.mT if either_way and part.shape != like[key].shape else part
        return stored

    def _enter(self, name: str) -> str | None:
        """Note how a stored tensor is converted, and give its key if it belongs to the block."""
        key = name
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        key = self._under_our_head(key)
        for converter in self._converters:
            target, pattern = converter.rename_source_key(key)
            if pattern is not None and target in self._in_memory:
                self._converted.setdefault(target, (converter, []))[1].append(key)
                return key
        if key not in self._in_memory and self._under_our_head(name) in self._in_memory:
            return self._under_our_head(name)  # It was saved as it is in memory.
        return key if key.startswith(self._prefix) else None

    def _under_our_head(self, name: str) -> str:
        """A model with a head and one without can load each other's files."""
        base = f"{getattr(self._model, 'base_model_prefix', '')}."
        return base * self._prefix.startswith(base) + name.removeprefix(base)

    def _run(self, converter: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(converter)  # It collects its inputs.
        for key, value in inputs.items():
            target, pattern = converter.rename_source_key(key)
            converter.add_tensor(target, key, pattern, value)
        outputs = converter.convert(target, model=self._model, config=self._model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in outputs.items()}
