"""A ``torch.optim`` state, which has a count for each parameter, as the pure step takes it.

The pure step has one count for a whole tree. So parameters whose counts are known to be equal, a
*cohort*, take one call. Knowing it without reading the counts keeps the host from waiting.
"""

from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.interop.shards import local, zeros_for
from puremoe.pure import internals
from puremoe.pure.optim import Optimizer, OptimizerState
from puremoe.pure.optim.state import SLOTS

State = dict[str, Tensor]  # One parameter's "step", and those of SLOTS that it needs.


def fitted(pure: Optimizer, p: Tensor, old: Mapping[str, Any]) -> State:
    """A new state of the kind that ``pure`` needs for ``p``, with the values that ``old`` has."""
    first = pure.init(local(p.detach()))
    state = {"step": first.count.fill_(int(old.get("step", 0)))}
    for slot in SLOTS:
        if isinstance(zeros := getattr(first, slot), Tensor):
            state[slot] = zeros_for(p, zeros)
            if slot in old:
                state[slot].copy_(old[slot])
    return state


class _Record(NamedTuple):
    """How the last step left a parameter. Anything else means that the user has changed it."""

    step: Tensor
    version: int
    kind: Hashable
    slots: tuple[str, ...]
    cohort: Hashable

    def is_current(self, state: State) -> bool:
        return self.step is state.get("step") and [self.version] == internals.versions([self.step])


class Cohorts:
    def __init__(self) -> None:
        self._records: dict[Tensor, _Record] = {}

    def step(
        self,
        pure: Optimizer,
        needs: Hashable,
        grads: Mapping[Tensor, Tensor],
        states: MutableMapping[Tensor, Any],
        grad_norm: Tensor | None,
    ) -> None:
        """Step the keys of ``grads``. ``needs`` stands for the settings that shape a state."""
        cohorts: dict[Hashable, list[Tensor]] = {}
        for p in grads:
            record = self._record(pure, (needs, p.dtype, p.device), p, states[p])
            cohorts.setdefault(record.cohort, []).append(p)
        for members in cohorts.values():
            records = [self._records[p] for p in members]
            count, *others = counts = [record.step for record in records]
            mu, nu, residual = (_column(slot, members, records, states) for slot in SLOTS)
            state = OptimizerState(
                count, mu, nu, residual, count.new_empty((), dtype=torch.float32)
            )
            params, own = [*map(local, members)], [grads[p] for p in members]
            pure.step(params, own, state, donate=True, grad_norm=grad_norm)
            if others:
                internals.copy_each(others, [count] * len(others))
            cohort = object()
            for p, old, version in zip(members, records, internals.versions(counts), strict=True):
                self._records[p] = _Record(old.step, version, old.kind, old.slots, cohort)

    def _record(self, pure: Optimizer, kind: Hashable, p: Tensor, state: State) -> _Record:
        record = self._records.get(p)
        if record and record.kind == kind and record.is_current(state):
            return record
        steps, fresh = int(state.get("step", 0)), fitted(pure, p, state)
        state.pop("residual", None)  # But momentum waits, as in torch, while its factor is zero.
        state.update(fresh)
        (version,) = internals.versions([fresh["step"]])
        self._records[p] = _Record(fresh["step"], version, kind, (*fresh,), steps)
        return self._records[p]


def _column(
    slot: str, params: Iterable[Tensor], records: list[_Record], states: Mapping[Tensor, State]
) -> Any:
    has = [slot in record.slots for record in records]
    values = [local(states[p][slot]) if on else () for p, on in zip(params, has, strict=True)]
    return values if any(has) else ()
