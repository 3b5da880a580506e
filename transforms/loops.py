"""``scan``: a loop whose backward pass keeps only some carries, and recomputes the rest.

The steps are cut into runs, each under ``remat``, and so is each run in its turn. A backward pass
that is within the j-th run holds only the j carries before it, so earlier runs can be longer. With
``keep`` carries and ``depth`` levels, that reaches ``comb(keep + depth - 1, depth)`` steps.
"""

from collections.abc import Callable, Iterator
from itertools import count
from math import comb
from typing import Any

import torch
from torch import Tensor

from puremoe.pure import internals, tree
from puremoe.pure.checks import Checker
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import batch_size, check_callable
from puremoe.transforms.fence import is_trained
from puremoe.transforms.hoisting import Hoisted
from puremoe.transforms.recompute import may_recompute, recomputed, remat

_check = Checker("scan")

Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


def scan(
    f: Step,
    init: Tree,
    xs: Tree = None,
    *,
    length: int | None = None,
    keep: int | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Run ``carry, y = f(carry, x)`` for each ``x`` along the first axis of ``xs``.

    Args:
        f: A pure function, as for ``remat``. It may close over tensors that are being
            differentiated or mapped.
        init: The first carry, any pytree.
        xs: A pytree of tensors. If it is ``None``, so is each ``x``.
        length: The number of steps, ``n``. By default, the length of ``xs``.
        keep: How many carries a backward pass may hold, beside one step's activations. The
            default, about ``sqrt(2 n)``, runs each step three times in all. Fewer, down to
            ``log2(n)``, run it more often.
        reverse: Go from the last ``x`` to the first.

    Returns:
        The last carry, and the ``y`` stacked in the order of ``xs``.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    check_callable("scan", f)
    length = _length(xs, length)
    if keep is not None:
        _check.count("keep", keep, least=max(length.bit_length() - 1, 2))
    if reverse:
        carry, ys = scan(f, init, tree.map(_flipped, xs), length=length, keep=keep)
        return carry, tree.map(_flipped, ys)
    if length == 0:  # One step on blanks shows the shapes of ys.
        blank, copy = tree.map(lambda x: x.new_zeros(1, *x.shape[1:]), xs), tree.map(_copy, init)
        return init, tree.map(lambda y: y[:0], _loop(f, copy, blank, 1)[1])
    if torch.compiler.is_compiling():
        return _loop(remat(f), init, xs, length)
    return _with_checkpoints(f, init, xs, length, keep)


@internals.untraced
def _with_checkpoints(f: Step, init: Tree, xs: Tree, length: int, keep: int | None) -> Any:
    if not may_recompute():
        return _loop(f, init, xs, length)
    hoisted = Hoisted(f)
    if not _is_recorded((hoisted.tensors, init, xs)):
        return _loop(f, init, xs, length)

    is_first_pass = [True]  # In a list, which the copies of these functions share.

    def in_runs(carry: Tree, xs: Tree, closed: list[Tensor], steps: int, keep: int) -> Any:
        runs = [*_runs(steps, keep)]
        outputs: list[Tree] = []
        for piece, (size, own) in zip(_split(xs, [size for size, _ in runs]), runs, strict=True):
            args = carry, piece, closed, size, own
            # The checks cost as much as a small step. The first pass records every step, to catch
            # a tensor that slips in or out. Later ones compare each outermost run's end with the
            # first's, and each run's start with the next pass, to catch an f that has a state.
            compares = steps == length or not (is_first_pass[0] or outputs)
            checks = compares or is_first_pass[0], compares
            carry, ys = recomputed("scan", in_runs if size > 1 else one, args, {}, *checks)
            outputs.append(ys)
        return carry, _joined(torch.cat, outputs)

    def one(carry: Tree, xs: Tree, closed: list[Tensor], *_: int) -> Any:
        with hoisted.reading("scan", closed) as g:
            return _loop(g, carry, xs, 1)

    keep = keep or next(keep for keep in count(2) if comb(keep + 1, 2) >= length)
    result = in_runs(init, xs, hoisted.tensors, length, keep)
    is_first_pass[0] = False
    return result


def _runs(length: int, keep: int) -> Iterator[tuple[int, int]]:
    """Each run's length, and the carries that it may keep."""
    depth = next(depth for depth in count(1) if comb(keep + depth - 1, depth) >= length)
    while length > 0:
        yield (size := min(comb(keep + depth - 2, depth - 1), length)), keep
        length, keep = length - size, keep - 1


def _loop(f: Step, carry: Tree, xs: Tree, length: int) -> tuple[Tree, Tree]:
    leaves, structure = tree.flatten(xs)
    columns, outputs = [x.unbind() for x in leaves], []
    for i in range(length):
        result = f(carry, tree.unflatten(structure, [column[i] for column in columns]))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("scan: the function must return (carry, y), where y may be None")
        carry = result[0]
        outputs.append(tree.map(_copy, result[1]))  # A later step may overwrite what it donates.
    return carry, _joined(torch.stack, outputs)


def _split(xs: Tree, sizes: list[int]) -> Iterator[Tree]:
    leaves, structure = tree.flatten(xs)
    columns = [x.split(sizes) for x in leaves]
    return (tree.unflatten(structure, [x[i] for x in columns]) for i in range(len(sizes)))


def _joined(join: Callable[[list[Tensor]], Tensor], outputs: list[Tree]) -> Tree:
    first, structure = tree.flatten(outputs[0])
    columns: list[list[Tensor]] = [[] for _ in first]
    for y in outputs:
        leaves, found = tree.flatten(y)
        if found.paths() != structure.paths():
            raise _check.fail(f"one step's y is {structure}, and another's {found}")
        for i, x in enumerate(leaves):
            if not isinstance(x, Tensor):
                _check.tensor(tree.paths(y, "y")[i], x)
            columns[i].append(x)
    return tree.unflatten(structure, [join(column) for column in columns])


def _length(xs: Tree, length: int | None) -> int:
    if length is not None:
        _check.count("length", length, least=0)
    if not (leaves := tree.leaves(xs)):
        if length is None:
            raise _check.fail("xs holds no tensor, so pass length")
        return int(length)
    size = batch_size("scan", leaves, [0] * len(leaves), xs, "xs")
    if length is not None and length != size:
        raise _check.fail(f"length is {length}, but xs has {size} steps")
    return int(size)


def _is_recorded(values: Tree) -> bool:
    return any(isinstance(x, Tensor) and is_trained(x) for x in tree.leaves(values))


def _copy(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x


def _flipped(x: Tensor) -> Tensor:
    return x.flip(0)
