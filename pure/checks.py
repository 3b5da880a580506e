"""Checks at the public boundary. An error names the argument, what was seen and the remedy."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels.precision import FLOATS
from puremoe.pure import internals

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Shape = Sequence[int | str] | None  # A letter stands for any size, and None for any shape.


class Checker:
    """Raises in the name of ``caller``."""

    def __init__(self, caller: str) -> None:
        self.caller = caller

    def fail(self, problem: str) -> ValueError:
        return ValueError(f"{self.caller}: {problem}")

    def tensor(self, name: str, x: Any, shape: Shape = None) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.caller}: {name} is a {type(x).__name__}; pass a torch tensor")
        refuse_dtensor(self.caller, name, x)
        if shape is not None and not _fits(x.shape, shape):
            wanted = ", ".join(map(str, shape))
            raise self.fail(f"{name} has shape {list(x.shape)}, but must be [{wanted}]")

    def floating(self, name: str, x: Any, shape: Shape = None) -> None:
        self.tensor(name, x, shape)
        if x.dtype not in FLOATS:
            raise self.fail(
                f"{name} is {x.dtype}; cast it to float64, float32, float16 or bfloat16"
            )

    def integer(self, name: str, x: Any, shape: Shape = None) -> None:
        self.tensor(name, x, shape)
        if x.dtype not in _INTEGERS:
            raise self.fail(f"{name} is {x.dtype}, but must hold integers; use .long()")

    def boolean(self, name: str, x: Any, shape: Shape = None) -> None:
        self.tensor(name, x, shape)
        if x.dtype != torch.bool:
            raise self.fail(f"{name} is {x.dtype}, but must be torch.bool; use .bool()")

    def same_device(self, name: str, x: Tensor, other_name: str, other: Tensor) -> None:
        if x.device != other.device:
            raise self.fail(
                f"{name} is on {x.device}, but {other_name} is on {other.device}; "
                "move one with .to(device)"
            )

    def same_kind(self, name: str, x: Tensor, other_name: str, other: Tensor) -> None:
        self.same_device(name, x, other_name, other)
        if x.dtype != other.dtype:
            raise self.fail(
                f"{name} is {x.dtype}, but {other_name} is {other.dtype}; "
                "cast one with .to(dtype), or use torch.autocast"
            )

    def params(self, name: str, params: Any, shapes: Mapping[str, Shape], x: Tensor) -> None:
        """``params`` is a dict of exactly these floating-point tensors, on the device of ``x``."""
        self.entries(name, params, shapes)
        for key, shape in shapes.items():
            leaf = params[key]
            is_float = (
                isinstance(leaf, Tensor) and leaf.dtype in FLOATS and not dtensor_problem(leaf)
            )
            if is_float and leaf.shape == shape and leaf.device == x.device:
                continue  # A small layer would notice the calls below.
            path = f'{name}["{key}"]'
            self.floating(path, leaf, shape)
            self.same_device(path, leaf, "x", x)

    def entries(
        self, name: str, params: Any, keys: Collection[str], *, exactly: bool = True
    ) -> None:
        if not isinstance(params, (dict, Mapping, torch.nn.ParameterDict)):
            raise TypeError(
                f"{self.caller}: {name} is a {type(params).__name__}; pass a dict from init_moe"
            )
        for key in keys:
            if key not in params:
                raise self.fail(
                    f'{name}["{key}"] is missing (there is {list(params)}); '
                    "make the parameters with init_moe and the same config"
                )
        for key in params if exactly else ():
            if key not in keys:
                raise self.fail(
                    f'{name}["{key}"] would be ignored, as the config calls for {list(keys)}; '
                    "remove it, or turn on the option that uses it"
                )

    def count(self, name: str, value: Any, least: int = 1) -> None:
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or value < least:
            raise self.fail(f"{name} is {value!r}, but must be an integer of at least {least}")

    def amount(self, name: str, value: Any) -> None:
        if not isinstance(value, (int, float, np.number)) or not 0 <= value < math.inf:
            raise self.fail(f"{name} is {value!r}, but must be a finite number, not negative")

    def optional_dtype(self, name: str, dtype: Any) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise self.fail(f"{name} is {dtype!r}; use None or one of {FLOATS}")

    def one_of(self, name: str, value: Any, options: Collection[str]) -> None:
        if value not in options:
            raise self.fail(f"{name} is {value!r}; use one of {', '.join(map(repr, options))}")


def _fits(seen: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(seen) != len(shape):
        return False
    return not [
        got for got, size in zip(seen, shape, strict=True) if type(size) is not str and size != got
    ]


def dtensor_problem(x: object) -> str | None:
    """What to tell the user if ``x`` is a DTensor, or a transform's wrapper of one."""
    if internals.transforms_active() and not torch.compiler.is_compiling():
        x = internals.unwrapped(x) if isinstance(x, torch.Tensor) else x
    if type(x).__name__ != "DTensor":  # By name, because its module is slow to import.
        return None
    return (
        "is a DTensor, but must be a plain tensor. Take its full_tensor(), or take the shards "
        "and specs from from_dtensor to shard_map(..., local=True)"
    )


def refuse_dtensor(who: str, name: str, x: object) -> None:
    if problem := dtensor_problem(x):
        raise TypeError(f"{who}: {name} {problem}")
