"""transformers' tables from stored tensors to a model's, extended to packed weights."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from puremoe.interop.transformers.packed import check
from puremoe.interop.transformers.schemes import Scheme
from puremoe.pure.layer.stand_ins import dequantize

EXPERT_WEIGHTS = "gate_up_proj", "up_proj", "down_proj"
_END = r"(?![\w.])"  # A pattern also serves as a name, where transformers drops this but not "$".


def with_packed(scheme: Scheme, conversions: list[Any]) -> list[Any]:
    """These, made to put packed experts into a ``PackedWeight`` and to unpack any other weight."""
    places = {ending: f".{ending[1:]}" for ending in scheme.endings}
    extended = [
        WeightRenaming(f"experts.{name}{ending}{_END}", f"experts.{name}{place}{_END}")
        for name in EXPERT_WEIGHTS
        for ending, place in places.items()
    ]
    for one in conversions:
        if isinstance(one, WeightConverter) and one.target_patterns[0].endswith(EXPERT_WEIGHTS):
            extended += [_twin(one, *pair) for pair in [("", ""), *places.items()]]
        else:
            extended.append(one)
    stored = [f"weight{ending}{_END}" for ending in scheme.endings]
    return [*extended, Unpacking(stored, "weight", [Unpack(scheme)])]


def sources_of(model: Any, conversions: list[Any], stored: Iterable[str]) -> dict[str, Any]:
    """For each of the model's tensors that these names lead to, those names and their converter."""
    conversions = deepcopy(conversions)  # They note whether they have been used.
    renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
    converters = [x for x in conversions if isinstance(x, WeightConverter)]
    by_pattern: dict[Any, Any] = {pattern: x for x in converters for pattern in x.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    sources: dict[str, Any] = {}
    for name in stored:
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target in state:
            sources.setdefault(target, ([], by_pattern.get(pattern)))[0].append(name)
    return sources


def only_stacks(converter: Any) -> bool:
    """Whether it moves whole rows, and so serves codes and scales as it does values."""
    steps = [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", [])]
    return steps in ([], [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _twin(converter: Any, ending: str, place: str) -> Any:
    sources = [x.removesuffix("$") + ending + _END for x in converter.source_patterns]
    steps = converter.operations
    if ending and only_stacks(converter):
        steps = [Stack(), *steps[1:]]
    twin = WeightConverter(sources, converter.target_patterns[0] + place + _END, steps)
    twin.scope_prefix, twin.base_model_prefix = converter.scope_prefix, converter.base_model_prefix
    return twin


class Stack(MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return Unstack()


class Unstack(ConversionOps):
    """transformers 5.17 would drop the last axis of the scales, where a row has only one."""

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        first = next(iter(input_dict.values()))
        shape = (first if isinstance(first, Tensor) else first[0]).shape[1:]
        parts = SplitModulelist().convert(input_dict, *args, **kwargs)
        return {name: x.view(shape) for name, x in parts.items()}


class Unpacking(WeightConverter):
    def was_used(self) -> bool:
        return False  # Saving undoes the converters that were used, and this one is to stand.


class Unpack(ConversionOps):
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def convert(
        self, input_dict: Any, source_patterns: Any, target_patterns: Any, **kwargs: Any
    ) -> Any:
        name, stored = kwargs["full_layer_name"], [input_dict[x][0] for x in source_patterns]
        dtype = kwargs["model"].get_parameter(name).dtype
        return {name: dequantize(self.scheme.read(check, name, stored), dtype)}
