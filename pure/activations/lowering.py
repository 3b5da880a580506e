"""Rewriting torch's simpler operations in those of a formula."""

import math
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

from puremoe.kernels.activations import UNARY, Code
from puremoe.pure.activations.recording import UntraceableError

_NUMBERS = 0, 1, -1, 2, 0.5  # Compilers gain from seeing these. Any other is a constant.


class _Formula:
    def __init__(self, parts: int) -> None:
        self.parts = parts
        self.steps: dict[tuple[Any, ...], int] = {}
        self.constants: dict[float, int] = {}

    def step(self, *step: Any) -> "_Value":
        return _Value(self, self.steps.setdefault(step, self.parts + len(self.steps)))

    def value(self, x: Any) -> "_Value":
        if isinstance(x, _Value):
            return x
        if x in _NUMBERS:
            made = self.step("number", float(x))
        else:
            made = self.step("constant", self.constants.setdefault(float(x), len(self.constants)))
        made.known = x
        return made


class _Value:
    known: float | None = None

    def __init__(self, formula: _Formula, number: int) -> None:
        self.formula, self.number = formula, number

    def then(self, name: str, *others: Any) -> "_Value":
        return self.formula.step(name, *(self.formula.value(x).number for x in (self, *others)))

    def __mul__(self, other: Any) -> "_Value":
        other = self.formula.value(other)
        return other if self.known == 1 else self if other.known == 1 else self.then("mul", other)

    def where(self, yes: Any, no: Any) -> "_Value":
        return self.then("where", yes, no)

    def under(self, numerator: float) -> "_Value":
        return self.formula.value(numerator).then("div", self)

    def complement(self) -> "_Value":
        return self.formula.value(1) - self

    __add__, __sub__ = partialmethod(then, "add"), partialmethod(then, "sub")
    __lt__, __neg__ = partialmethod(then, "lt"), partialmethod(then, "neg")
    equals = partialmethod(then, "eq")


def _power(x: Any, exponent: Any) -> Any:
    n = exponent.known
    if n is not None and -4 <= n < 0:
        return _power(x, x.formula.value(-n)).under(1)
    if n in (0, 1, 2, 3, 4):
        return math.prod([x] * int(n), start=x.formula.value(1))
    return x.then("sqrt") if n == 0.5 else x.then("pow", exponent)


def _clamp(x: Any, least: Any = None, most: Any = None) -> Any:
    x = x if least is None else x.then("maximum", least)
    return x if most is None else x.then("minimum", most)


def _either(a: Any, b: Any) -> Any:
    return a.where(1, b.where(1, 0))


def _both(a: Any, b: Any) -> Any:
    return a.where(b.where(1, 0), 0)


def _beyond(g: Any, x: Any, size: Any) -> Any:
    return x.then("maximum", -x).then("le", size).where(0, g)


def _direct(name: str, first: Any, *others: Any) -> Any:
    return first.then(name, *others)


# By their names in ATen. All their numbers have become values.
KNOWN: dict[str, Callable[..., Any]] = {
    **{name: partial(_direct, name) for name in (*UNARY, "lt", "le", "eq", "where")},
    **dict.fromkeys(("full", "as_float"), lambda x: x),
    **dict.fromkeys(("logical_and", "bitwise_and"), _both),
    **dict.fromkeys(("logical_or", "bitwise_or"), _either),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: x.equals(0)),
    **dict.fromkeys(("maximum", "clamp_min"), partial(_direct, "maximum")),
    **dict.fromkeys(("minimum", "clamp_max"), partial(_direct, "minimum")),
    **dict.fromkeys(("sign", "sgn"), lambda x: (-x < 0) - (x < 0)),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a.then("div", b),
    "pow": _power,
    "reciprocal": lambda x: x.under(1),
    "rsqrt": lambda x: x.then("sqrt").under(1),
    "sigmoid": lambda x: ((-x).then("exp") + 1).under(1),
    "cosh": lambda x: (x.then("exp") + (-x).then("exp")) * 0.5,
    "sinh": lambda x: (x.then("expm1") - (-x).then("expm1")) * 0.5,
    "abs": lambda x: x.then("maximum", -x),
    "ceil": lambda x: -(-x).then("floor"),
    "relu": lambda x: x.then("maximum", 0),
    "clamp": _clamp,
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b.then("le", a),
    "ne": lambda a, b: a.equals(b).complement(),
    "isnan": lambda x: x.equals(x).complement(),
    **dict.fromkeys(("softshrink_backward", "hardshrink_backward"), _beyond),
    "masked_fill": lambda x, mask, filling: mask.where(filling, x),
}


def lowered(calls: Code) -> tuple[Code, tuple[float, ...]]:
    """The formula for calls that are all ``KNOWN``, and its constants."""
    formula = _Formula(calls.parts)
    values = [_Value(formula, part) for part in range(calls.parts)]
    for name, args, keywords in calls.steps:
        operands = [
            x if x is None else values[x[0]] if type(x) is tuple else formula.value(x) for x in args
        ]
        options = {key: x for key, x in keywords if x is not None}
        if options.keys() - {"alpha"}:
            raise UntraceableError(f"our kernels have no {name} with {', '.join(options)}")
        values.append(KNOWN[name](*operands, **options))
    results = (*(values[i].number for i in calls.results),)
    return Code(calls.parts, (*formula.steps,), results), (*formula.constants,)
