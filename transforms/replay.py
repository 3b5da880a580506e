"""One recorded graph, which reads and writes fixed addresses, made to act as a pure function.

A donated argument's own memory becomes the graph's, and the other arguments are copied in. If the
caller holds memory that a replay would overwrite and has not donated it, that memory is set aside
and put back afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.overlap import find_overlap
from puremoe.kernels.runtime import graphs
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import refuse_dtensor
from puremoe.pure.tree import Structure, Tree
from puremoe.transforms.arguments import check_no_hidden_tensor, leaf_name, take_tensors
from puremoe.transforms.rehearsal import rehearse
from puremoe.transforms.snapshot import Snapshot

# Copying a smaller result takes no longer than launching the copy.
LEND_BYTES = 16 << 20


class Replay:
    """``f``, recorded for arguments like these. Until it is called, none of them has changed."""

    def __init__(
        self,
        f: Callable[..., Tree],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        donate: Sequence[int],
    ) -> None:
        tensors, self.arguments = take_tensors((args, kwargs))
        owners = [i for i, arg in enumerate(args) for _ in take_tensors(arg)[0]]
        self.f, self.donate, self.device = f, sorted(donate), tensors[0].device
        self.donated = [i for i, owner in enumerate(owners) if owner in donate]
        self.copied = sorted(set(range(len(tensors))) - set(self.donated))
        for x in tensors:
            refuse_dtensor("cuda_graph", "an argument", x)
        self._check_disjoint(tensors)
        self.given = tracking.read(tensors)
        self.inputs = [x.detach() for x in tensors]
        for i in self.copied:
            self.inputs[i] = self.inputs[i].clone()

        try:
            # The graph reads the constants by address, so they must stay alive.
            usage, self.constants = rehearse(self._rehearse, self.inputs)
            self.replay, outputs = graphs.capture(self.device, self._run, self.inputs)
        except graphs.HostSynchronisation as error:
            raise RuntimeError(
                "cuda_graph: the function synchronises with the host, which a graph cannot replay. "
                "The traceback above shows where. Look for .item(), .tolist(), print, a tensor in "
                "an if, a boolean index, or a copy between the CPU and the GPU."
            ) from error.__cause__
        self.outputs = [_Output(y) for y in outputs]
        on_host = [x for x in self.constants if x.device != self.device]
        self.snapshot = Snapshot([f, *self.arguments.leaves, *on_host], usage, self.device)

    def __call__(self, tensors: Sequence[Tensor]) -> Tree:
        strangers = [i for i in self.donated if not graphs.is_same_view(tensors[i], self.inputs[i])]
        if strangers:
            self._check_disjoint(tensors)
        with torch.no_grad():
            held = [y.buffer for y in self.outputs if not y.loan_ended()]
            aside = [(x, x.clone()) for x in (*held, *(self.inputs[i] for i in strangers))]
            # Through copies, as one donated tensor may lie where another is about to go.
            for i, x in [(i, tensors[i]) for i in self.copied] + _copies(tensors, strangers):
                self.inputs[i].copy_(x)
            self.replay()
            # Results may overlap, so putting one back could undo another's loan.
            results = iter([y.take(may_lend=not held) for y in self.outputs])
            updated = _copies(self.inputs, strangers)
            for x, before in aside:
                x.data.copy_(before)  # Through .data, or autograd would take it for a change.
            for i, x in updated:
                tensors[i].copy_(x)
        torch.autograd.graph.increment_version([tensors[i] for i in self.donated])
        outputs = [next(results) if i is None else tensors[i] for i in self.homes]
        if any(self.made):
            tracking.write(outputs, self.made)
        return self.result.fill(outputs)

    def _call(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Any], Tree]:
        """The positional arguments that ``inputs`` make, and the function's result."""
        tracking.write(inputs, self.given)
        args, kwargs = self.arguments.fill(inputs)
        with graphs.recording():
            return args, self.f(*args, **kwargs)

    def _rehearse(self, inputs: list[Tensor]) -> None:
        """Run the function, and refuse what a replay would get wrong in silence."""
        before = internals.versions(inputs)
        _, result = self._call(inputs)
        after = internals.versions(inputs)
        for i in self.copied:
            if before[i] != after[i]:
                raise ValueError(f"cuda_graph: the function writes to {self._name(i)}; donate it")
        check_no_hidden_tensor("cuda_graph", result, self.arguments.leaves)
        for name, y in zip(tree.paths(result, "result"), tree.leaves(result), strict=True):
            if isinstance(y, Tensor) and y.device != self.device:
                raise ValueError(f"cuda_graph: {name} is on {y.device}, and not on {self.device}")
            if isinstance(y, Tensor) and y.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"cuda_graph: {name} has requires_grad, but a replay records no history. "
                    "Detach it, or call under torch.no_grad()."
                )

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call the function, update the donated inputs, and return the other results."""
        args, result = self._call(inputs)
        outputs, self.result = take_tensors(result)
        self.made = tracking.read(outputs)
        # For each output, the input that it is written to, if any.
        self.homes = _find_homes([args[i] for i in self.donate], result, self.donated)
        overwritten = {graphs.allocation(inputs[i]) for i in self.donated}
        moves, others = [], []
        with torch.no_grad():
            for y, i in zip(outputs, self.homes, strict=True):
                if i is not None and graphs.is_same_view(y, inputs[i]):
                    continue
                y = y.clone() if graphs.allocation(y) in overwritten else y.detach()
                if i is None:
                    others.append(y)
                else:
                    moves.append((inputs[i], y))
            for home, y in moves:
                home.copy_(y)
        return others

    def _check_disjoint(self, tensors: Sequence[Tensor]) -> None:
        if pair := find_overlap([tensors[i] for i in self.donated], []):
            first, second = (self._name(self.donated[i]) for i in pair)
            raise ValueError(
                f"cuda_graph: {first} and {second} share memory, so they cannot both be donated"
            )

    def _name(self, tensor: int) -> str:
        places = [i for i, x in enumerate(self.arguments.leaves) if x is None]
        return leaf_name(places[tensor], *self.arguments.fill(places))


class _Output:
    """A result that the graph writes.

    A large one is lent, not copied, to a caller who let go of the last before calling again.
    """

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer
        self.is_large = buffer.is_contiguous() and buffer.nbytes >= LEND_BYTES
        self.loan_ended: Callable[[], bool] = lambda: True
        self.last_dropped: Callable[[], bool] = lambda: False

    def take(self, *, may_lend: bool) -> Tensor:
        if not self.is_large:
            return self.buffer.clone()
        if may_lend and self.last_dropped():
            result = graphs.lend(self.buffer)
            self.loan_ended = graphs.watch(result)
        else:
            result = self.buffer.clone()
        self.last_dropped = graphs.watch(result)
        return result


def _copies(tensors: Sequence[Tensor], places: Sequence[int]) -> list[tuple[int, Tensor]]:
    return [(i, tensors[i].clone()) for i in places]


def _find_homes(donated: list[Tree], result: Tree, places: Sequence[int]) -> list[int | None]:
    """For each tensor of ``result``, the place of the donated tensor that it succeeds.

    Whole subtrees are matched before their parts, so that a loss is not taken for a scalar weight.
    """
    (old, old_structure), (new, new_structure) = tree.flatten(donated), tree.flatten(result)
    old_kinds, new_kinds = ([_kind(x) for x in leaves] for leaves in (old, new))
    place_of = dict(zip([i for i, kind in enumerate(old_kinds) if kind], places, strict=True))
    # What the function has itself updated in place, or left alone, stays where it is.
    unchanged = {id(old[i]): i for i in place_of}
    source = {j: unchanged.pop(id(y)) for j, y in enumerate(new) if id(y) in unchanged}
    settled = set(source.values())

    candidates: dict[Any, list[range]] = {}
    for structure, span in _subtrees(new_structure, 0):
        candidates.setdefault((structure, *new_kinds[span.start : span.stop]), []).append(span)
    for structure, span in list(_subtrees(old_structure, 0))[1:]:
        for match in candidates.get((structure, *old_kinds[span.start : span.stop]), ()):
            pairs = list(zip(match, span, strict=True))
            if all(source.get(j) == i or (j not in source and i not in settled) for j, i in pairs):
                source.update(pairs)
                settled.update(span)
                break
    return [place_of[source[j]] if j in source else None for j, k in enumerate(new_kinds) if k]


def _kind(x: Any) -> tuple[torch.Size, torch.dtype] | None:
    return (x.shape, x.dtype) if isinstance(x, Tensor) else None


def _subtrees(structure: Structure, start: int) -> Iterator[tuple[Structure, range]]:
    """Each subtree and the positions of its leaves, parents first."""
    yield structure, range(start, start + structure.num_leaves)
    for child in structure.children():
        yield from _subtrees(child, start)
        start += child.num_leaves
