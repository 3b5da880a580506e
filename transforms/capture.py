"""``cuda_graph``: when a call is replayed, and which graph serves it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from operator import call
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.runtime import ambient, graphs
from puremoe.pure import internals, tracking, tree
from puremoe.pure.sharding import mesh
from puremoe.pure.sharding.process import may_have_shards
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import as_positions, check_callable, leaf_name, resolve
from puremoe.transforms.replay import Replay

_MANY_GRAPHS = 16
_FLAGS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    *internals.FLAGS,
)


class _Replays(dict[Hashable, Replay]):
    made = 0  # Counting those that were replaced.


def cuda_graph(f: Callable[..., Tree], *, donate: int | Sequence[int] = ()) -> Callable[..., Tree]:
    """Record the GPU work of ``f`` once for each set of shapes, and from then on only replay it.

    A result is never overwritten by a later call, unless it is donated to that call. On the CPU,
    under a transform or where autograd records, ``f`` is simply called: always use the results.

    Args:
        f: A pure function of pytrees, such as a whole training step, that never waits for the GPU.
            Leaves that are not tensors are recorded with it, so a new value makes a new graph.
            Tensors that it closes over are read where they lie at each replay. If a variable, a
            global, an attribute or a CPU tensor that it reads has changed, it is recorded anew.
        donate: The positions of the arguments to update in place. Each takes the values of the
            first part of the result that has its structure and shapes, and is returned there.

    >>> step = cuda_graph(lambda w, x: (w - 0.5 * x, w @ x), donate=(0,))
    >>> step(torch.ones(2), torch.ones(2))
    (tensor([0.5000, 0.5000]), tensor(2.))
    """
    check_callable("cuda_graph", f)
    positions = as_positions("cuda_graph", "donate", donate)
    replays = _Replays()

    def graphed(*args: Any, **kwargs: Any) -> Tree:
        donated = resolve("cuda_graph", "donate", positions, len(args))
        if torch.compiler.is_compiling() or internals.transforms_active() or graphs.is_recording():
            return f(*args, **kwargs)
        leaves, structure = _flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        devices = {x.device for x in tensors}
        if not any(map(graphs.can_capture, devices)) or internals.in_forward_mode():
            return f(*args, **kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            _warn("an argument has requires_grad; detach it, or call under torch.no_grad()")
            return f(*args, **kwargs)

        key = structure, *map(_signature, leaves), *_context(devices), _layout(tensors)
        try:
            replay = replays.get(key)
        except TypeError:
            raise _unhashable(leaves, args, kwargs) from None
        if replay is None or (changed := replay.snapshot.change()):
            _check_devices(leaves, args, kwargs)
            if replays.made == _MANY_GRAPHS:
                what = f"what changes, such as {changed}," if replay else "numbers that change"
                _warn(f"it has made {_MANY_GRAPHS} graphs; pass {what} as tensor arguments")
            replays.pop(key, None)
            del replay  # The old graph's memory is free for the new one.
            replays.made += 1
            replay = replays[key] = Replay(f, args, kwargs, donated)
        return tracking.untracked(replay, tensors)

    return graphed


def _flatten(values: Tree) -> tuple[list[Any], Hashable]:
    """The leaves, and the structure with each dict's order, which a function can see."""
    orders = []

    def note_order(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    leaves, structure = tree.flatten(values, is_leaf=note_order)
    return leaves, (structure, *orders)


def _signature(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _context(devices: set[torch.device]) -> tuple[Hashable, ...]:
    """What else decides which work a function does."""
    return (
        *map(call, _FLAGS),
        backend.requested(),
        ambient.autocast_state(devices),
        *[frame.mesh for frame in mesh.frames()],
    )


def _layout(tensors: list[Tensor]) -> Hashable:
    """How the tensors vary decides which collectives a function makes."""
    if mesh.frames():
        return tracking.read(tensors)
    return tracking.cut_marks(tensors) if may_have_shards() else ()


def _check_devices(leaves: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    devices = {i: x.device for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    gpu = next(filter(graphs.can_capture, devices.values()))
    for i, device in devices.items():
        if device != gpu:
            raise ValueError(
                f"cuda_graph: {leaf_name(i, args, kwargs)} is on {device}, where a graph on {gpu} "
                "would never see it change; move it with .to(device)"
            )


def _unhashable(leaves: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> TypeError:
    for i, x in enumerate(leaves):
        try:
            hash(x)
        except TypeError:
            return TypeError(
                f"cuda_graph: {leaf_name(i, args, kwargs)} is a {type(x).__name__}, which cannot "
                "be hashed; pass a tensor or a frozen value"
            )
    return TypeError("cuda_graph: a node among the arguments has fields that cannot be hashed")


def _warn(reason: str) -> None:
    message = f"puremoe: cuda_graph is not saving time, because {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
