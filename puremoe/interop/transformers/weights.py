"""A store's weights, each of which a quantised model may keep in several tensors."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from puremoe.interop.transformers.stores import Store
from puremoe.kernels.reference import packing
from puremoe.pure.checks import Checker
from puremoe.pure.layer.stand_ins import dequantize
from puremoe.pure.weights import Packed, format_of

Stored = Tensor | Packed


class Weights:
    """A weight is packed if it has all of its scheme's tensors, whatever the config leaves out.

    Attributes:
        names: Those that the weights would have if none were packed.
    """

    def __init__(self, check: Checker, store: Store) -> None:
        self._check, self._store, self._scheme = check, store, store.scheme
        endings = self._scheme.endings if self._scheme else ()
        stems = [name.removesuffix(endings[1]) for name in store.names] if endings else []
        whole = ({stem: [stem + x for x in endings] for stem in stems}).items()
        self._parts = {stem: own for stem, own in whole if all(x in store.names for x in own)}
        taken = {name for own in self._parts.values() for name in own}
        for stem in self._parts.keys() & {*store.names} - taken:
            raise check.fail(f"{store.label} has {stem} both packed and plain")
        self.names = [*(name for name in store.names if name not in taken), *self._parts]

    def read(self, names: Collection[str]) -> dict[str, Stored]:
        tensors = self._store.read([x for name in names for x in self._parts.get(name, [name])])

        def one(name: str) -> Stored:
            if self._scheme is None or name not in self._parts:
                return tensors[name]
            return self._scheme.read(self._check, name, [tensors[x] for x in self._parts[name]])

        return {name: one(name) for name in names}

    def write(self, weights: Mapping[str, Stored]) -> None:
        tensors: dict[str, Tensor] = {}
        for name, new in weights.items():
            if self._scheme is not None and name in self._parts:
                tensors |= self._encoded(name, new)
            else:
                assert isinstance(new, Tensor)
                tensors[name] = new
        self._store.write(tensors)

    def plain(self, x: Stored, dtype: torch.dtype) -> Tensor:
        """As the model holds it."""
        return x if isinstance(x, Tensor) else self.turned(dequantize(x, dtype))

    def outline(self, x: Stored) -> Tensor:
        if isinstance(x, Tensor):
            return x.to("meta")
        return self.turned(torch.empty(packing.unpacked_shape(x[0], format_of(x)), device="meta"))

    def turned(self, x: Tensor) -> Tensor:
        """Between the way round that the model holds a packed weight, and that of its codes."""
        return x.mT if self._scheme and self._scheme.transposed else x

    def _encoded(self, name: str, new: Stored) -> dict[str, Tensor]:
        assert self._scheme is not None
        own = self._parts[name]
        old = [*map(self._store.read(own).__getitem__, own)]
        if isinstance(new, Tensor):
            new = self.turned(new).cpu()
            # Rounding what was loaded would choose other scales, and so move it.
            if torch.equal(new, dequantize(self._scheme.read(self._check, name, old), new.dtype)):
                return {}
        tensors = self._scheme.write(self._check, name, new, old)
        return dict(zip(own[:2], tensors, strict=True))
