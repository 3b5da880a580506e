"""An activation as the kernels see it: straight-line code for one hidden unit.

It travels as text, which ``pure/activations`` writes. Values are numbered: first the unit's parts,
which are its columns of the pre-activation, and then the result of each step.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide

# What a formula may use. A comparison gives 1 or 0, and an extreme keeps a NaN on either side.
UNARY = ("neg", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor")
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "eq")


class Code(NamedTuple):
    """``results`` are the unit, its slope for each part, and each slope's slopes.

    The steps come in that order too, so a lower derivative needs only the first few.
    """

    parts: int
    steps: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    def up_to(self, order: int) -> "Code":
        results = self.results[: sum(self.parts**i for i in range(order + 1))]
        return Code(self.parts, self.steps[: max(0, max(results) + 1 - self.parts)], results)


class Activation(NamedTuple):
    """
    Attributes:
        alternates: Whether a unit's two parts are neighbours, and not one in each half of a row.
        calls: For torch. A step is an ATen operation's name, its arguments and its keywords, in
            which ``(i,)`` stands for a value.
        formula: For compilers. A step is ``("number", x)``, ``("constant", slot)``, or one of
            ``UNARY``, ``BINARY`` and ``"where"`` followed by the numbers of its operands.
        constants: These are kept out of the formula, so that new ones compile nothing.
    """

    alternates: bool
    calls: Code
    formula: Code
    constants: tuple[float, ...]

    @property
    def parts(self) -> int:
        return self.calls.parts

    def split(self, pre: Tensor) -> Sequence[Tensor]:
        """The parts of ``pre``, in at least float32."""
        pre = cast(pre, wide(pre.dtype))
        return (pre[..., 0::2], pre[..., 1::2]) if self.alternates else pre.chunk(self.parts, -1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if self.alternates:
            return torch.stack([*parts], -1).reshape(*parts[0].shape[:-1], 2 * parts[0].shape[-1])
        return parts[0] if len(parts) == 1 else torch.cat([*parts], -1)

    def at(self, pre: Tensor, order: int = 0) -> list[Tensor]:
        """The results up to that derivative. They may be views of ``pre``, or of each other."""
        return run(self.calls.up_to(order), self.split(pre))


def run(calls: Code, parts: Sequence[Tensor], detach: Any = Tensor.detach) -> list[Tensor]:
    values, like = [*parts], parts[0]
    for name, args, keywords in calls.steps:
        args = [values[x[0]] if type(x) is tuple else x for x in args]
        if name == "full":
            values.append(torch.full_like(like, *args))
        elif name == "as_float":
            values.append(args[0].to(like.dtype))
        else:
            f = detach if name == "detach" else getattr(torch.ops.aten, name)
            values.append(f(*args, **dict(keywords)))
    return [values[i] for i in calls.results]


@lru_cache(256)
def parse(text: str) -> Activation:
    alternates, calls, formula, constants = _tuples(json.loads(text))
    return Activation(alternates, Code(*calls), Code(*formula), constants)


def _tuples(x: Any) -> Any:
    return (*map(_tuples, x),) if type(x) is list else x
