"""A module that holds a packed weight in a model, as its files store it."""

from collections.abc import Callable, Iterable
from typing import Self

from torch import Tensor, nn

from puremoe.interop.transformers.schemes import Scheme
from puremoe.pure.checks import Checker
from puremoe.pure.weights import Packed

check = Checker('experts_implementation="puremoe"')


class PackedWeight(nn.Module):
    """It takes a parameter's place, and has a frozen one for each of the scheme's endings.

    The weight comes from a call, so that the hooks of an offloaded model fetch it in time.
    """

    _is_hf_initialized = True  # Or transformers would draw values for it, as for a tensor.

    def __init__(self, scheme: Scheme, stored: Iterable[Tensor]) -> None:
        super().__init__()
        self.scheme = scheme
        for ending, x in zip(scheme.endings, stored, strict=True):
            self.register_parameter(ending[1:], nn.Parameter(x, requires_grad=False))

    def forward(self, name: str = "a packed weight") -> Packed:
        stored = [getattr(self, ending[1:]).detach() for ending in self.scheme.endings[:2]]
        return self.scheme.read(check, name, stored)

    def extra_repr(self) -> str:
        return self.scheme.format

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """It follows the model to another device but not to another dtype, which would round it."""

        def moved(x: Tensor) -> Tensor:
            result = fn(x.new_empty(0))
            return fn(x) if result.dtype == x.dtype else x.to(result.device)

        return super()._apply(moved, recurse)
