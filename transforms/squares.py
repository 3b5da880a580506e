"""A backward pass that gives the sums of its gradients' squares, and forms as few as it can.

Autograd's record shows which weights are used once. Where that use is a product or a lookup, the
sum comes from that one node's operands (``kernels/gram.py``). Any other gradient is formed, and
dropped as soon as it is complete.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from puremoe.kernels import gram
from puremoe.pure import internals, tracking
from puremoe.pure.ops.linear import outer_squares, wide_matmul
from puremoe.pure.optim.primitives import sum_squares
from puremoe.pure.primitive import Tally, needs_of, set_needs
from puremoe.pure.sharding.mesh import frames

Node = Any
Shortcut = Callable[[Tensor], Tensor]  # From a node's cotangent to the sum of squares.


def _named(names: str) -> set[str]:
    return {f"{name}Backward0" for name in names.split()}


# Their results have their operands' entries, but for rounding.
_VIEWS = _named("T Transpose Permute View UnsafeView Alias Unsqueeze Squeeze Expand Clone ToCopy")


class Squared(NamedTuple):
    """The tensors at ``positions``. Each pass adds to ``sizes`` how many values it held."""

    positions: Sequence[int]
    sizes: list[int]


def of_gradient(grad: Tensor) -> Tensor:
    return sum_squares([grad.abs() if grad.is_complex() else grad], 0)


def with_squares(
    run: Callable[[Sequence[Any]], Sequence[Tensor | None]],
    outputs: Sequence[Tensor],
    leaves: Mapping[int, Tensor],
    squared: Squared,
    *,
    has_hooks: bool,
) -> list[Tensor | None]:
    """``run(leaves)``, which gives their gradients, with sums in place of the ``squared`` ones."""
    record, formed = _Record(outputs), [0]
    tallies = {i: Tally(squared.sizes) for i in squared.positions}
    # A hook may change a gradient on its way, and a mesh has to see each one in order to mark it.
    once = {} if has_hooks or frames() else record.sole_uses({i: leaves[i] for i in tallies})
    shortcuts = {i: f for i, use in once.items() if (f := _shortcut(*use))}
    # Torch's own nodes skip a gradient only if its leaf is not asked for.
    asked = {i: x for i, x in leaves.items() if i not in shortcuts}
    skipping = [once[i].node for i in shortcuts]
    running = record.after([*map(id, asked.values()), *skipping])
    stops = [i for i in shortcuts if once[i].node not in running]

    def reduce(i: int, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        tallies[i].total = of_gradient(grad)
        formed.append(grad.numel())
        return grad.new_zeros(()).expand(grad.shape)

    def take_shortcut(i: int, cotangents: Sequence[Tensor | None]) -> None:
        if cotangents[0] is not None:
            tallies[i].total = shortcuts[i](cotangents[0])

    with ExitStack() as undo:  # Hooks would close a cycle, which nothing collects.
        for i in tallies.keys() & asked.keys():
            undo.enter_context(leaves[i].register_hook(partial(reduce, i)))
            if i in once and isinstance(once[i].node, BackwardCFunction):
                _offer(tallies[i], *once[i], undo)
        for i in shortcuts.keys() - stops:
            undo.enter_context(once[i].node.register_prehook(partial(take_shortcut, i)))
        found = run([*asked.values(), *[GradientEdge(once[i].node, 0) for i in stops]])
    grads = dict(zip([*asked, *stops], found, strict=True))
    for i in stops:
        take_shortcut(i, [grads[i]])
    squared.sizes.append(record.size() + max(formed))
    if frames():
        pairs: Any = [(x.total, [grads[i]]) for i, x in tallies.items() if grads[i] is not None]
        tracking.inherit([total for total, _ in pairs], [g for _, g in pairs])
    return [tallies[i].total if i in tallies else grads[i] for i in leaves]


class _Use(NamedTuple):
    node: Node  # None if the value is an output.
    operand: int


class _Record:
    """Autograd's record, from each node to its uses. A leaf goes by its id."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.uses: dict[Any, list[_Use]] = defaultdict(list)
        pending = [(y.grad_fn or id(y), _Use(None, 0)) for y in outputs if y.requires_grad]
        while pending:
            node, use = pending.pop()
            node = node if (leaf := internals.leaf_of(node)) is None else id(leaf)
            if node not in self.uses:
                edges = enumerate(getattr(node, "next_functions", ()))
                pending += [(edge[0], _Use(node, i)) for i, edge in edges if edge[0] is not None]
            self.uses[node].append(use)

    def sole_uses(self, leaves: Mapping[int, Tensor]) -> dict[int, _Use]:
        """Of the leaves that only one node uses, however they are viewed on the way."""
        found = {}
        for i, x in leaves.items():
            uses = [] if x.is_complex() else self.uses.get(id(x), [])
            while len(uses) == 1 and _only_reshapes(uses[0].node, x):
                uses = self.uses[uses[0].node]
            if len(uses) == 1:
                found[i] = uses[0]
        return found

    def after(self, sources: Iterable[Any]) -> set[Node]:
        """The nodes that a gradient passes on its way to any of the ``sources``."""
        pending, found = [*sources], set[Node]()
        while pending:
            later = {use.node for use in self.uses.get(pending.pop(), ())} - found
            found |= later
            pending += later
        return found

    def size(self) -> int:
        """Roughly the number of values that the forward pass made."""
        nodes = [x for x in self.uses if not isinstance(x, int) and _name(x) not in _VIEWS]
        return sum([math.prod(y.shape) for node in nodes for y in internals.results_of(node)])


def _name(node: Node) -> str | None:
    return None if isinstance(node, BackwardCFunction) else type(node).__name__


def _only_reshapes(node: Node, x: Tensor) -> bool:
    """A broadcast sums its gradient, and a cast to complex numbers drops a part of it."""
    if _name(node) not in _VIEWS:
        return False
    (result,) = internals.results_of(node)
    return math.prod(result.shape) == x.numel() and not result.dtype.is_complex


def _offer(tally: Tally, node: Node, operand: int, undo: ExitStack) -> None:
    """Put ``tally`` among the needs of a node written in Python. Only ours will look."""
    needs = [*needs_of(node)]
    before = [edge for edge in node.next_functions[:operand] if edge[0] is not None]
    needs[[i for i, need in enumerate(needs) if need][len(before)]] = tally
    set_needs(node, needs)
    undo.callback(set_needs, node, None)


def _shortcut(node: Node, operand: int) -> Shortcut | None:
    """For one of torch's own nodes, if it has one that pays."""
    if not (rule := _RULES.get((_name(node), operand))):
        return None
    return rule(partial(internals.saved, node), math.prod(internals.results_of(node)[0].shape))


def _product(name: str, is_left: bool, saved: Callable[[str], Any], size: int) -> Shortcut | None:
    """The weight's partner is saved under ``name``, and the product has ``size`` entries."""

    def as_rows(x: Tensor) -> Tensor:
        return x[None] if x.ndim == 1 else x.mT if is_left else x

    x = as_rows(saved(name))
    if x.layout != torch.strided or not size or not x.numel():
        return None
    if not gram.pays(x.shape[-2], size // x.shape[:-1].numel(), x.shape[-1]):
        return None
    return lambda g: outer_squares(as_rows(g), as_rows(saved(name)))


def _scaled_product(saved: Callable[[str], Any], size: int) -> Shortcut | None:
    return _product("mat1", False, saved, size) if saved("alpha") == 1 else None


def _lookup(ids: Tensor, rows: int, size: int, padding: int | None = None) -> Shortcut | None:
    """Two lookups add to the same row of the table just if their ids are equal."""
    count = ids.numel()
    if not size or count * count + size >= rows * (size // count):
        return None

    def shortcut(g: Tensor) -> Tensor:
        flat = ids.reshape(count).to(g.device) % rows
        g = g.reshape(count, -1)
        g = g if padding is None else g.where(flat[:, None] != padding, 0)
        return gram.inner(flat[:, None] == flat, gram.of_rows(g, wide_matmul))

    return shortcut


def _embedding(saved: Callable[[str], Any], size: int) -> Shortcut | None:
    if saved("sparse") or saved("scale_grad_by_freq"):
        return None
    rows, padding = saved("weight_sym_argsize_0"), saved("padding_idx")
    return _lookup(saved("indices"), rows, size, padding if 0 <= padding < rows else None)


def _index(saved: Callable[[str], Any], size: int) -> Shortcut | None:
    ids, *others = saved("indices")
    if others or ids.dtype not in (torch.int32, torch.int64):
        return None
    return _lookup(ids, saved("self_sym_sizes")[0], size)


_RULES: dict[tuple[str | None, int], Callable[..., Shortcut | None]] = {
    **{(name, 0): partial(_product, "mat2", True) for name in _named("Mm Bmm")},
    **{(name, 1): partial(_product, "self", False) for name in _named("Mm Bmm")},
    ("MvBackward0", 0): partial(_product, "vec", True),
    ("AddmmBackward0", 2): _scaled_product,
    ("EmbeddingBackward0", 0): _embedding,
    ("IndexBackward0", 0): _index,
}
