"""A model with no memory behind its tensors, which shows what a config amounts to."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from puremoe.interop.transformers.families import FAMILIES, refuse
from puremoe.interop.transformers.parts import family_of
from puremoe.pure.checks import Checker

_LIMITS = {  # By a pattern for a setting's name. transformers makes lists and modules so many.
    r"(^|_)(layers|depth)$": 2**10,
    r"(^|_)(experts|labels)$": 2**16,
    r"(hidden|intermediate)_size$|^d_(model|ff)$": 2**20,
}
# What transformers raises for a config that makes no sense.
INVALID = (
    *(StrictDataclassError, ArithmeticError, AssertionError, AttributeError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)


def skeleton(kind: Any, config: Any) -> Any:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # Absent shared experts.
        return kind(config)


def skeleton_of_files(
    check: Checker, label: str, settings: Mapping[str, Any], count_tensors: Callable[[], int]
) -> Any:
    """The model that ``from_pretrained`` would fill from a folder. Counting may mean a download."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise check.fail(f"{label} has model_type {model_type!r}, which transformers does not know")
    try:
        _check_limits(settings)
        # Eager, since another choice in the file could need a package or a download.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        kind: Any = transformers.CONFIG_MAPPING[model_type]
        config = kind.from_dict(kind._decode_special_floats(settings), **eager)
        family = family_of(config.get_text_config())
        # Switch has a module for each expert, and those take time and memory.
        if family == "switch_transformers" and config.num_experts > (tensors := count_tensors()):
            raise ValueError(f"it has {config.num_experts:,} experts, but {tensors:,} tensors")
        if family in FAMILIES:
            return skeleton(_architecture(config), config)
    except INVALID as error:
        cause = f"transformers does not know {error}" if isinstance(error, KeyError) else error
        raise check.fail(f"the config of {label} is invalid: {cause}") from error
    refuse(check, f"{label}, with model_type {model_type!r},", {family, family_of(config)})


def _architecture(config: Any) -> Any:
    """The class that was saved; or if that is not one of transformers', the one with no head."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind
    return transformers.MODEL_MAPPING[type(config)]


def _check_limits(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(value, dict):
            _check_limits(value)
        for pattern, limit in _LIMITS.items():
            if isinstance(value, int) and value > limit and re.search(pattern, name):
                raise ValueError(f"{name} is {value:,}, and the limit is {limit:,}")
