"""How ``from_pretrained`` loads a 4-bit model whose routed experts are to stay packed."""

import re
from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer

from puremoe.interop.transformers.converters import (
    EXPERT_WEIGHTS,
    Unpacking,
    only_stacks,
    sources_of,
    with_packed,
)
from puremoe.interop.transformers.packed import PackedWeight, check
from puremoe.interop.transformers.schemes import Scheme, scheme_of
from puremoe.pure.layer.stand_ins import shape_of

_ALL_BUT_ROUTED_EXPERTS = r"re:(?!.*\.experts\.)"
_INSTEAD = "To unpack the whole model, pass a quantization_config with dequantize=True"


def register_quantizers() -> None:
    """``register_quantizer`` refuses a name that is taken, so ours go into its table."""
    for method in "mxfp4", "compressed-tensors":
        if not issubclass(theirs := AUTO_QUANTIZER_MAPPING[method], Undecided):
            either: Any = type(theirs.__name__, (Undecided, theirs), {})
            AUTO_QUANTIZER_MAPPING[method] = either


class Undecided(HfQuantizer):
    """A quantizer is made before its model, so it becomes ours or theirs once it sees that."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._environment = args, kwargs  # Theirs would resolve to unpack, if it lacks a kernel.

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        args, environment = vars(self).pop("_environment", ((), {}))
        packs = self.pre_quantized and not getattr(self.quantization_config, "dequantize", False)
        self.__class__ = Packing if packs and _expert_weights(model) else type(self).__bases__[1]
        self.validate_environment(*args, **environment)
        self.preprocess_model(model, dtype, **kwargs)


class Packing(HfQuantizer):
    """Keeps the routed experts as they are stored. Any other weight is unpacked, and can train."""

    quantization_config: Any
    is_trainable = is_qat_trainable = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise check.fail(f"transformers cannot divide packed experts among ranks. {_INSTEAD}")
        self._loading = model, kwargs["checkpoint_files"] or []

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The files say which weights are packed, once these say where each one goes."""
        model, files = vars(self).pop("_loading")
        scheme, experts = self._scheme(model.name_or_path), _expert_weights(model)
        stored = {k: x for file in files for k, x in load_state_dict(file, "meta").items()}
        packed, self._has_unpacked = _packed_parts(scheme, stored), False
        for target, (names, converter) in sources_of(model, weight_conversions, packed).items():
            if target in experts and only_stacks(converter):
                parts = [packed[name] for name in names]
                _replace(experts[target], target, scheme, parts, stacked=converter is None)
            elif target.endswith(".weight") and converter is None:
                self._has_unpacked = True
            else:
                raise check.fail(f"{names[0]} cannot be rearranged while it is packed. {_INSTEAD}")
        conversions = with_packed(scheme, weight_conversions)
        # transformers would only warn of these, and leave them uninitialised.
        for name in sorted(model.state_dict().keys() - sources_of(model, conversions, stored)):
            if name in experts or name.rpartition(".")[0] in experts:
                raise check.fail(f"{model.name_or_path} has no tensors for {name}")
        return conversions

    def _scheme(self, label: str) -> Any:
        settings = {"quantization_config": self.quantization_config.to_dict()}
        try:
            return scheme_of(check, label, settings)
        except ValueError as error:
            raise ValueError(f"{error}. {_INSTEAD}") from None

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        if isinstance(converter, Unpacking):  # Its scales must not be rounded on the way.
            return None
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for module in model.modules():
            if isinstance(module, PackedWeight):
                module.requires_grad_(False)
        if self._has_unpacked:  # So that a saved config tells the truth.
            settings = self.quantization_config.quantization_config
            settings.ignore = [*(settings.ignore or []), _ALL_BUT_ROUTED_EXPERTS]

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """Not if the config calls for stored scales of activations, which are not loaded."""
        settings = self.quantization_config.to_dict()
        rules = [x.get("input_activations") for x in settings.get("config_groups", {}).values()]
        return all(x["dynamic"] is True for x in [*rules, settings.get("kv_cache_scheme")] if x)


def _expert_weights(model: Any) -> dict[str, Any]:
    """The module of each weight that the backend will run, by the weight's name."""
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules()
        if hasattr(module, "is_concatenated") and module.config._experts_implementation == "puremoe"
        for name in EXPERT_WEIGHTS
        if hasattr(module, name)
    }


def _packed_parts(scheme: Scheme, stored: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """Each packed weight's tensors, by its plain name, once they are just those of the scheme."""
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, x in stored.items():
        # A dot is what save_pretrained(save_original_format=False) leaves.
        if match := re.fullmatch(r"(.*(?:\.weight|\.experts\.\w+_proj))[._](?!bias$)(\w+)", name):
            found[match[1]]["_" + match[2]] = x
    packed = {stem: own for stem, own in found.items() if own.keys() & {*scheme.endings}}
    for stem, own in packed.items():
        if own.keys() != {*scheme.endings} or stem in stored:
            raise check.fail(
                f"{stem} is stored with the endings {[''] * (stem in stored) + sorted(own)}, but "
                f"{scheme.format} has {sorted(scheme.endings)}"
            )
    return {stem: [own[ending] for ending in scheme.endings] for stem, own in packed.items()}


def _replace(
    module: Any, target: str, scheme: Scheme, parts: list[list[Tensor]], *, stacked: bool
) -> None:
    """Put an empty packed weight in the place of a plain one, if the stored parts fill it."""
    name = target.rpartition(".")[2]
    plain = getattr(module, name)
    shape = tuple((plain.mT if module.is_transposed else plain).shape)

    def joined(*own: Tensor) -> Tensor:
        if stacked:
            return own[0]
        rows, spare = divmod(sum(x.shape[0] if x.ndim else 0 for x in own), len(plain))
        if spare or not rows or any(x.shape[1:] != own[0].shape[1:] for x in own):
            raise check.fail(f"the stored parts of {target} do not make {len(plain)} equal experts")
        dtype = reduce(torch.promote_types, {x.dtype for x in own})
        return own[0].new_empty((len(plain), rows, *own[0].shape[1:]), dtype=dtype)

    weight = PackedWeight(scheme, map(joined, *parts))
    if module.is_transposed != scheme.transposed:
        raise check.fail(f"{target} cannot be transposed while it is packed. {_INSTEAD}")
    if (found := shape_of(check, target, weight(target))) != shape:
        raise check.fail(f"{target} is stored as {list(found)}, but must be {list(shape)}")
    delattr(module, name)
    setattr(module, name, weight)
