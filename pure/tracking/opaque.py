"""The forward pass of a user's ``autograd.Function``, which plain autograd runs unannounced.

Its inputs' edges are fixed by the time that we see its first operation, so nothing can be lifted.
All that it makes is taken to depend on all that it touches, since its kernels may be out of sight.
"""

import threading
from collections.abc import Sequence
from weakref import ref

from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.tracking import marks
from puremoe.pure.tracking.marks import UNLIFTED, running


class _Forward(threading.local):
    def __init__(self) -> None:
        self.made: list[ref[Tensor]] = []
        self.any_operand, self.every_trained = 0, -1


_forward = _Forward()


def is_running() -> bool:
    """Whether such a pass is. If one has just ended, this marks what it made."""
    if not internals.forward_mode_enabled() and internals.in_function_forward():
        return True
    if _forward.any_operand:
        unlifted = _forward.any_operand & ~_forward.every_trained & running.scope.bits
        for y in [y for held in _forward.made if (y := held()) is not None]:
            marks.store_written(y, _forward.any_operand | y.requires_grad * unlifted * UNLIFTED)
        _forward.made, _forward.any_operand, _forward.every_trained = [], 0, -1
    return False


def saw(operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for x in operands:
        _forward.any_operand |= (mark := running.scope.mark_of(x))
        _forward.every_trained &= mark if x.requires_grad else -1
    held = {id(internals.memory_of(x)) for x in operands}
    _forward.made += [ref(y) for y in results if id(internals.memory_of(y)) not in held]
