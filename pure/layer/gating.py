"""The gated activations of published models, as data, so that their configs can be saved."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from puremoe.pure.activations.fusing import activate
from puremoe.pure.checks import Checker


@dataclass(frozen=True)
class GLU:
    """``act(gate) * up``. A ``limit`` clamps ``up``, and caps the gate before or after ``act``."""

    act: str | Callable[[Tensor], Tensor]
    limit: float | None
    clamps_first: bool

    def __post_init__(self) -> None:
        if self.limit is not None:
            Checker("GLU").amount("swiglu_limit", self.limit)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is None:
            return activate(gate, self.act) * up
        up = up.clamp(-self.limit, self.limit)
        if self.clamps_first:
            return activate(gate.clamp(max=self.limit), self.act) * up
        return activate(gate, self.act).clamp(max=self.limit) * up


@dataclass(frozen=True)
class ClampedSwiGLU:
    """GPT-OSS's activation."""

    alpha: float
    limit: float

    def __post_init__(self) -> None:
        for name in "alpha", "limit":
            Checker("ClampedSwiGLU").amount(f"swiglu_{name}", getattr(self, name))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        opening = gate.clamp(max=self.limit)
        return opening * (self.alpha * opening).sigmoid() * (1 + up.clamp(-self.limit, self.limit))
