"""Moving experts between ranks, so that each rank gets about as many tokens."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.pure import internals, tree
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig
from puremoe.pure.layer.renumbered import is_layer, mark
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.routers.gates import CosineGate, LinearGate
from puremoe.pure.routers.routing import traits_of
from puremoe.pure.sharding.mesh import frames, group_of
from puremoe.pure.sharding.ragged import ragged_all_to_all
from puremoe.pure.sharding.specs import P, leaf_specs
from puremoe.pure.tree import Tree

_check = Checker("move_experts")

# The parameters of each gate that have a row for each expert.
_GATE_ROWS: dict[type, tuple[str, ...]] = {LinearGate: ("weight", "bias"), CosineGate: ("keys",)}


def place_experts(load: Tensor, ranks: int, *, tolerance: float = 0.01) -> Tensor:
    """Find an order of the experts in which every rank's run of them has about the same load.

    It swaps experts away from the busiest rank for as long as that helps, so few of them move. It
    reads ``load`` on the host.

    Args:
        load: ``[E]``, such as ``routing_stats(routing, axis=...).demand`` summed over some steps.
        ranks: How many ranks the experts are divided among.
        tolerance: Stop once the busiest rank is within this fraction of the mean.

    Returns:
        ``[E]``, the expert to put in each place, for ``move_experts``.

    >>> place_experts(torch.tensor([9, 8, 1, 2]), ranks=2)
    tensor([3, 1, 2, 0])
    """
    check = Checker("place_experts")
    check.tensor("load", load, ("E",))
    check.count("ranks", ranks)
    check.amount("tolerance", tolerance)
    if not len(load) or len(load) % ranks:
        raise check.fail(f"load has {len(load)} experts, which {ranks} ranks do not divide")
    loads = np.array(load.tolist(), dtype=np.float64)
    if not (np.isfinite(loads) & (loads >= 0)).all():
        raise check.fail(f"load is {loads}, but must be finite and not negative")
    order = np.arange(len(loads)).reshape(ranks, -1)
    while True:
        totals = loads[order].sum(1)
        busiest = totals.argmax()
        # [expert of the busiest rank, other rank, expert there]
        shed = loads[order[busiest], None, None] - loads[order]
        relief = np.minimum(shed, (totals[busiest] - totals)[:, None] - shed)
        # The margin keeps rounding from passing for progress.
        if totals.max() <= (1 + tolerance) * totals.mean() or relief.max() <= 1e-9 * totals.max():
            return torch.tensor(order.flatten(), device=load.device)
        mine, other, theirs = np.unravel_index(relief.argmax(), relief.shape)
        order[busiest, mine], order[other, theirs] = order[other, theirs], order[busiest, mine]


def move_experts(x: Tree, order: Tree, config: MoEConfig, *, specs: Tree = None) -> Tree:
    """Put expert ``order[i]`` in place ``i``, and its row of the router with it.

    The layer's function stays the same, except in which expert wins an exact tie. From then on
    ``moe`` refuses these parameters a router that goes by numbers, such as ``Hash`` or ``Replay``.

    Args:
        x: A layer's parameters, any optimizer's state for them, or a tensor ``[E]`` such as a bias.
        order: From ``place_experts``. For a whole model, a prefix of its parameters that has an
            order in place of each layer, and ``None`` in place of all else.
        config: The layer.
        specs: Inside ``shard_map``, the specs of ``x``. Only the experts that change rank travel.
    """
    gate_rows = _gate_rows(config)
    if isinstance(x, OptimizerState):
        slots = specs if isinstance(specs, OptimizerState) else OptimizerState(*[specs] * 5)
        moved = {
            name: move_experts(slot, order, config, specs=getattr(slots, name))
            for name in ("mu", "nu", "residual")
            if tree.leaves(slot := getattr(x, name))
        }
        return x._replace(**moved)

    order = _for_each_part(order, x)
    leaves, structure = tree.flatten(x)
    orders, prefix = tree.flatten(order, is_leaf=lambda node: node is None)
    try:
        layers = tree.flatten_up_to(prefix, x)
    except ValueError as error:
        raise _check.fail(f"order is not a prefix of x: {error}") from None
    # A layer's leaves come in its own order, but the layers need not come in the prefix's.
    moves = [
        iter(_per_expert(layer, _checked(one, config), gate_rows))
        for one, layer in zip(orders, layers, strict=True)
    ]
    each = [orders[i] if next(moves[i]) else None for i in tree.owners(prefix, x)]
    rows = zip(
        leaves, each, leaf_specs(_check.caller, specs, x, "x"), tree.paths(x, "x"), strict=True
    )
    result = tree.unflatten(structure, [_move(*row) for row in rows])
    for one, layer in zip(orders, tree.flatten_up_to(prefix, result), strict=True):
        if one is not None and is_layer(layer):
            mark(layer)
    return result


def _for_each_part(order: Tree, x: Tree) -> Tree:
    """``order``, repeated for each part of any optimizer's state that is like the parameters."""
    is_part = is_layer if isinstance(order, Tensor) else partial(tree.is_prefix, order)
    if (
        isinstance(x, Tensor)
        or is_part(x)
        or not any(map(is_part, tree.leaves(x, is_leaf=is_part)))
    ):
        return order

    def stays(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.ndim:
            raise _check.fail(
                f"x has a tensor of shape {list(leaf.shape)} outside its layers, which may have "
                "rows for the experts. Pass a tree of orders that has None for what stays."
            )

    return tree.map_parts(lambda _: order, stays, x, is_part)


def _gate_rows(config: MoEConfig) -> tuple[str, ...]:
    """Raise unless it is known that the layer treats its experts alike, whatever their numbers."""
    router = config.router
    if config.null_experts:
        raise _check.fail("the gate's rows for null experts are not moved; use null_experts=0")
    if not traits_of(router).symmetric:
        raise _check.fail(
            f"the router {router!r} may choose by an expert's number, so moving experts could "
            "change the function. If it does not, give it traits = RouterTraits(symmetric=True)."
        )
    if type(config.gate) in _GATE_ROWS:
        return _GATE_ROWS[type(config.gate)]
    raise _check.fail(
        f"it is not known which parameters of the gate {config.gate!r} belong to which expert"
    )


def _checked(order: Any, config: MoEConfig) -> Any:
    if order is None:
        return None
    _check.integer("order", order, (config.num_experts,))
    if sorted(order.tolist()) != list(range(len(order))):
        raise _check.fail(f"order is {order.tolist()}, but must name each expert once")
    for frame in frames()[-1:]:
        frame.mesh.replicated(order, tuple(frame.mesh.shape), "move_experts: order", compare=True)
    return order


def _per_expert(layer: Tree, order: Tensor | None, gate_rows: tuple[str, ...]) -> list[bool]:
    """For each leaf of ``layer``, whether it has a row for each expert and is to be moved."""
    paths = tree.flatten(layer)[1].paths()
    if order is None or isinstance(layer, Tensor):
        return [order is not None] * len(paths)
    if not is_layer(layer):
        raise _check.fail(
            'an order must stand for a tensor, or for a dict with "router" and "experts". For a '
            "model, pass a tree of orders that has None for all but its layers."
        )
    return [
        path[0] == "experts" or (path[0] == "router" and path[1] in gate_rows) for path in paths
    ]


def _move(x: Tensor, order: Tensor | None, spec: P, name: str) -> Tensor:
    if order is None:
        return x
    _check.tensor(name, x)
    if x.ndim == 0 and name != "x":  # A rule's statistic of a whole leaf.
        return x
    axes = spec.dims[0] if spec.dims else ()
    n = group_of(_check.caller, axes).size if axes else 1
    if x.ndim == 0 or len(x) * n != len(order):
        raise _check.fail(
            f"{name} has shape {list(x.shape)} and spec {spec}, but there are {len(order)} "
            "experts. Inside shard_map, pass specs."
        )
    order = order.to(x.device, torch.int64)
    moved = x[order] if n == 1 else _across_ranks(x, order, axes)
    is_offloaded = not internals.transforms_active() and x.is_pinned()
    return moved.pin_memory() if is_offloaded else moved


def _across_ranks(x: Tensor, order: Tensor, axes: tuple[str, ...]) -> Tensor:
    group, count = group_of(_check.caller, axes), len(x)
    places = group.pick(order.argsort().view(-1, count))
    counts = (places[:, None] // count == torch.arange(group.size, device=x.device)).sum(0)
    arrived, _ = ragged_all_to_all(x[places.argsort()], counts, axes, capacity=count)
    # They arrive by sender, and each sender's in the order of their new places.
    senders = group.pick(order.view(-1, count)) // count
    return arrived[senders.argsort(stable=True).argsort()]
