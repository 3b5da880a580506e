"""The Newton-Schulz iteration in its Gram form, for float16.

A step multiplies X by P = a + b R + c R^2, where R = X X^T, so the next R is P R P. A run of steps
can therefore stay among small symmetric matrices, and touch X only at its ends. But nothing within
a run corrects R's rounding errors, which grow with the square of its gain, so runs are short.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

Matrices = TypeVar("Matrices")
Step = tuple[float, float, float]

LARGEST = 4.0  # No singular value may pass this, and after each step some reach its inverse.
# Limits of a run, which keep its errors below those of the standard form in bfloat16. The first may
# gain more, since a matrix of norm 1 has few large singular values.
_MOST_STEPS, _FIRST_GAIN, _LATER_GAIN = 3, 42.0, 16.0
_ROUNDING = 0.01  # What a step may add to the largest singular value.


class Products(Protocol[Matrices]):
    def gram(self, x: Matrices) -> Matrices:
        """``x`` times its transpose, on the shorter side."""

    def commuting(
        self, a: Matrices, b: Matrices, beta: float, alpha: float = 1.0, diagonal: float = 0.0
    ) -> Matrices:
        """``beta * a + alpha * a @ b + diagonal * I``, where all are symmetric."""

    def apply(self, factor: Matrices, x: Matrices, is_last: bool) -> Matrices:
        """A symmetric ``factor`` times ``x``, on the shorter side."""


def in_runs(coefficients: Sequence[float]) -> list[list[Step]] | None:
    """The steps, or ``None`` if they can take singular values too far from 1 for float16."""
    runs: list[list[Step]] = [[]]
    largest = gain = 1.0
    for i in range(0, len(coefficients), 3):
        a, b, c = coefficients[i : i + 3]
        values = np.linspace(0, largest * (1 + _ROUNDING), 1024)
        factors = np.abs(a + b * values**2 + c * values**4)
        largest, own = (factors * values).max(), max(factors.max(), 1.0)
        if not 1 / LARGEST <= largest <= LARGEST:
            return None
        most = _FIRST_GAIN if len(runs) == 1 else _LATER_GAIN
        if runs[-1] and (gain * own > most or len(runs[-1]) == _MOST_STEPS):
            runs, gain = [*runs, []], 1.0
        runs[-1].append((a, b, c))
        gain *= own
    return runs


def in_gram_form(products: Products[Matrices], x: Matrices, runs: list[list[Step]]) -> Matrices:
    for run in runs:
        x = products.apply(_factor(products, products.gram(x), run), x, run is runs[-1])
    return x


def _factor(products: Products[Matrices], gram: Matrices, run: list[Step]) -> Matrices:
    """The product of the run's P, from the last to the first, since the reverse loses more bits.

    All but the last keep ``a`` apart, as it would swamp the rest.
    """
    (a, b, c), *later = run
    if not later:
        return products.commuting(gram, gram, b, c, a)
    rest = products.commuting(gram, gram, b, c)
    gram = products.commuting(products.commuting(gram, rest, a), rest, a)
    return products.commuting(_factor(products, gram, later), rest, a)
