"""Running a function before it is recorded, to learn what a replay would miss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from puremoe.kernels.runtime import graphs
from puremoe.pure import internals, tree
from puremoe.transforms.usage import Usage

# By address: each storage that a rehearsal has written, and a copy from before.
Originals = dict[int, tuple[UntypedStorage, UntypedStorage]]

_SCALARS = bool, int, float, complex, str, torch.dtype


def rehearse(
    run: Callable[[list[Tensor]], None], inputs: list[Tensor]
) -> tuple[Usage, list[Tensor]]:
    """Call ``run`` on copies of the ``inputs`` until it is known to do the same work each time.

    Returns:
        The Python that it uses, and the tensors that it reads beside its inputs. Those that it
        writes have their values back.
    """

    def copies() -> list[Tensor]:
        with torch.inference_mode(False):  # Or the copies would not count the writes to them.
            return [x.clone() for x in inputs]

    def observed() -> _Work:
        work = _Work(given := copies(), originals)
        # Compiled code would hide the Python that it came from.
        with torch.compiler.set_stance("force_eager"), work, work.usage.observing():
            run(given)
        work.check_writes()
        return work

    with _rehearsing() as originals:
        first, work = observed(), observed()
        if work.steps != first.steps:  # The first run may have set something up.
            first, work = work, observed()
        if work.steps != first.steps:
            raise ValueError(
                "cuda_graph: the function does other work each time, and a graph would repeat one "
                "call. Look for a variable that it changes, or random numbers from the host, and "
                "pass a donated tensor or a key instead."
            )
        if work.usage.outside:
            raise ValueError(
                f"cuda_graph: the function {work.usage.outside}, which a replay would not do. Do "
                "that outside, and pass the value as an argument."
            )
        graphs.warm_up(inputs[0].device, lambda: run(copies()))
    return work.usage, [x for x, _ in work.outside.values()]


@contextmanager
def _rehearsing() -> Iterator[Originals]:
    originals = Originals()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # The observers see one thread.
            yield originals
    finally:
        for storage, before in originals.values():
            storage.copy_(before)


class _Work(internals.DispatchMode):
    """Lists a run's operations, with all that a graph would fix about their operands."""

    supports_higher_order_operators = True

    def __init__(self, inputs: list[Tensor], originals: Originals) -> None:
        super().__init__()
        self.device, self.originals, self.usage = inputs[0].device, originals, Usage()
        self.steps: list[Any] = []
        self.own = {graphs.allocation(x) for x in inputs}
        self.outside: dict[int, tuple[Tensor, list[int]]] = {}  # By id, with the first version.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_users_code = op.namespace not in ("aten", "puremoe")
        with self.usage.within_operator() if has_users_code else self.usage.paused():
            return self._call(op, args, kwargs or {})

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # How ``torch.tensor`` shows its result.
            self.own |= _allocations(args)
        self.steps.append((op, *map(self._describe, tree.leaves((args, kwargs)))))
        # Batch norm writes its statistics without declaring it.
        written = args[3:5] if "batch_norm" in str(op) else internals.written(op, args, kwargs)
        for x in filter(self._is_outside, tree.leaves(written)):
            if graphs.allocation(x) not in self.originals:
                storage = x.untyped_storage()
                self.originals[graphs.allocation(x)] = storage, storage.clone()
        out = op(*args, **kwargs)
        self.own |= _allocations(out) - _allocations((args, kwargs))
        if "empty" in str(op) and self._is_on_host(out):
            out.zero_()  # Or what happened to lie there would set two runs apart.
        return out

    def _describe(self, x: Any) -> Any:
        if not graphs.has_address(x):
            return repr(x) if isinstance(x, _SCALARS) else None
        if self._is_outside(x):
            self.outside.setdefault(id(x), (x, internals.versions([x])))
        if self._is_on_host(x):
            return x.shape, graphs.host_bytes(x)
        return x.shape, self._is_outside(x) and x.data_ptr()

    def _is_outside(self, x: Any) -> bool:
        return graphs.has_address(x) and graphs.allocation(x) not in self.own

    def _is_on_host(self, x: Any) -> bool:
        return graphs.has_address(x) and x.device != self.device

    def check_writes(self) -> None:
        """Raise if a write went past torch, so that it cannot be undone."""
        for x, version in self.outside.values():
            if internals.versions([x]) != version and graphs.allocation(x) not in self.originals:
                raise ValueError(
                    "cuda_graph: the function overwrites a tensor that it closes over, as a "
                    "donated optimizer step does. Pass that tensor as an argument, and donate it."
                )


def _allocations(values: Any) -> set[int]:
    return {graphs.allocation(x) for x in tree.leaves(values) if graphs.has_address(x)}
