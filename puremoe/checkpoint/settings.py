"""A ``MoEConfig`` or one of its parts as JSON. Only the classes listed here are ever made."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.pure.layer.config import Gated, MoEConfig
from puremoe.pure.layer.gating import GLU, ClampedSwiGLU
from puremoe.pure.layer.soft import Soft
from puremoe.pure.routers.across import ExpertChoice, Sinkhorn, TokenRounding
from puremoe.pure.routers.capacity import Capacity
from puremoe.pure.routers.fixed import Hash
from puremoe.pure.routers.gates import CosineGate, LinearGate
from puremoe.pure.routers.published import BiasedLogits, SparseMixer, SqrtSoftplus
from puremoe.pure.routers.steered import Steered
from puremoe.pure.routers.top_k import TopK
from puremoe.pure.routers.variable import ReLU, TopP

_ROUTERS = ExpertChoice, Hash, ReLU, Sinkhorn, Soft, Steered, TokenRounding, TopK, TopP
_PUBLISHED = BiasedLogits, ClampedSwiGLU, GLU, SparseMixer, SqrtSoftplus
CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (MoEConfig, Capacity, CosineGate, LinearGate, Gated, *_ROUTERS, *_PUBLISHED)
}
DTYPES = {str(x): x for x in vars(torch).values() if type(x) is torch.dtype}

_PLAIN = (type(None), bool, int, float, str)


def encode(x: Any, name: str = "") -> Any:
    """Raises ``TypeError`` for a field that is code, or a subclass, which may have some."""
    if type(x) in _PLAIN:
        return x
    if isinstance(x, np.generic):
        return encode(x.item(), name)
    if type(x) is Tensor and not (x.requires_grad or x.is_meta or x.is_complex()):
        return {"dtype": str(x.dtype), "shape": list(x.shape), "entries": x.flatten().tolist()}
    if CLASSES.get(type(x).__name__) is not type(x):
        raise TypeError(
            f"{name} is a {type(x).__name__}, and a checkpoint holds only settings and puremoe's "
            "own parts, never code. Save a config without it, and put it back with "
            "dataclasses.replace."
        )
    values = {f.name: encode(getattr(x, f.name), f"{name}.{f.name}") for f in fields(x)}
    return {"class": type(x).__name__, "fields": values}


def decode(x: Any) -> Any:
    """Each class checks its own fields. One that was not saved has its default."""
    if type(x) in _PLAIN:
        return x
    if "entries" in x:
        return torch.tensor(x["entries"], dtype=DTYPES[x["dtype"]], device="cpu").view(x["shape"])
    return CLASSES[x["class"]](**{name: decode(value) for name, value in x["fields"].items()})
