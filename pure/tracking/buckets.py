"""Summing the gradients of small lifted parameters together, at the end of a backward pass.

A model has many, and on real ranks a message for each would cost more than their bytes do.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.pure import internals
from puremoe.pure.tracking.lifting import summed
from puremoe.pure.tracking.marks import Line

# Up to here a message's latency outweighs the two copies that packing takes.
SMALL_BYTES = 1 << 18
# Bounds the memory of those copies, in multiples of the largest small leaf.
PER_MESSAGE = 64


class Lift(NamedTuple):
    """One of a leaf of autograd, so that nothing else waits for its gradient."""

    leaf: Tensor
    node: Any
    keys: tuple[str, ...]
    label: str


def candidate(x: Tensor, lifted: Tensor, lines: Sequence[Line], label: str) -> list[Lift]:
    """The lift of ``x``, if its sum can wait."""
    meshes = {line.key.partition(":")[0] for line in lines}
    is_small = x.numel() * x.itemsize <= SMALL_BYTES
    if not (x.requires_grad and x.is_leaf and is_small) or any(line.level for line in lines):
        return []
    level = internals.level_of(x)
    nodes = [y.grad_fn for y in internals.wrappings(lifted) if internals.level_of(y) == level]
    is_plain = len(meshes) == 1 and nodes and nodes[0]
    return [Lift(x, nodes[0], tuple([line.key for line in lines]), label)] if is_plain else []


class Bucket:
    """Holds back the ranks' shares of the gradients of ``inputs``, until ``finish``."""

    def __init__(
        self, lifts: Sequence[Lift], inputs: Sequence[Any], shared: tuple[str, ...]
    ) -> None:
        places = {id(x): i for i, x in enumerate(inputs)}
        self.shares: list[tuple[int, Lift, Tensor]] = []
        self.hooks = [
            lift.node.register_prehook(partial(self._hold, places[id(lift.leaf)], lift))
            for lift in (lifts if len(places) == len(inputs) else ())
            # A hook of the user's must see the whole gradient.
            if id(lift.leaf) in places and not internals.has_hook(lift.leaf, object)
            if not {*lift.keys} & {*shared}
        ]

    def _hold(self, place: int, lift: Lift, grads: Any) -> tuple[None]:
        if grads[0] is not None:
            self.shares.append((place, lift, grads[0]))
        return (None,)

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def finish(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """``grads``, with the sums that were held back."""
        results, kinds = list(grads), dict[Any, list[tuple[int, Lift, Tensor]]]()
        for share in self.shares:
            kinds.setdefault((share[1].keys, share[2].dtype, share[2].device), []).append(share)
        for (keys, *_), shares in kinds.items():
            for start in range(0, len(shares), PER_MESSAGE):
                places, lifts, terms = zip(*shares[start : start + PER_MESSAGE], strict=True)
                packed = summed(torch.cat([g.flatten() for g in terms]), keys, _label(lifts))
                parts = packed.split([g.numel() for g in terms])
                for i, g, part in zip(places, terms, parts, strict=True):
                    part, rest = part.view(g.shape), results[i]
                    results[i] = part.clone() if rest is None else rest + part
        return results


def _label(lifts: Sequence[Lift]) -> str:
    """Ranks must agree on every member."""
    if len(lifts) == 1:
        return lifts[0].label
    members = zlib.crc32(repr([(x.label, x.leaf.shape) for x in lifts]).encode())
    return f"{lifts[0].label} and {len(lifts) - 1} more (list {members:08x})"
