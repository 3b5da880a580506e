"""One call of the layer on a running mesh: this rank's weights, and where its tokens go."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.pure import tracking, tree
from puremoe.pure.layer.config import MoEConfig, Shapes, expert_shapes
from puremoe.pure.layer.dropless import Dropless
from puremoe.pure.layer.exchange import Arrival, Exchange, Peers
from puremoe.pure.layer.padded import Padded
from puremoe.pure.layer.parallel import Parallel, as_parallel, check_splittable, names
from puremoe.pure.layer.static import Static, admitted
from puremoe.pure.routers.dispatch import Plan
from puremoe.pure.routers.routing import Router, Routing, checked, each_field, masked
from puremoe.pure.sharding.collectives import all_gather, vary
from puremoe.pure.sharding.mesh import Axis, Group, group_of
from puremoe.pure.sharding.specs import indivisible, regroup
from puremoe.pure.tree import Tree

# The layer on one device: (params["experts"], x, plan, weights, config) -> y.
Apply = Callable[..., Tensor]


class Ranks:
    """A ``Parallel``, with the sizes that the running mesh gives it."""

    def __init__(self, axis: Axis | Parallel, config: MoEConfig) -> None:
        self.parallel, self.config = as_parallel("moe", axis), config
        check_splittable("moe", config, self.parallel)
        self.budget = self.parallel.budget
        if self.budget and config.capacity is not None:
            raise ValueError("moe: there is both a capacity and a budget for each rank; keep one")
        everyone = group_of("moe", self.parallel.axes)
        self.sizes = dict(zip(everyone.axes, everyone.sizes, strict=True))
        self.experts, self.hidden = (
            self._wide(self.parallel.experts),
            self._wide(self.parallel.hidden),
        )
        for name, total, dim, axes in (
            ('params["experts"]', config.num_experts, 0, self.experts),
            ('params["experts"]["down"]', config.hidden, 2, self.hidden),
        ):
            if total % self._count(axes):
                raise indivisible("moe", name, total, dim, axes, self._count(axes))

    def shapes(self) -> Shapes:
        """The shapes of the experts' parameters, as this rank stores them."""
        config = self.config
        count = config.num_experts // self._count(self.experts)
        return expert_shapes(config, count, config.hidden // self._count(self.hidden))

    def everywhere(self, params: Tree) -> Tree:
        """Parameters that all ranks hold whole, past their ``pvary``."""
        return _vary(params, self._wide(self.parallel.axes))

    def mine(self, x: Tensor) -> Tensor:
        """Tokens or their weights, of which every rank has its own."""
        tracking.assume([x], [self.parallel.axes])
        return tracking.lift([x], self.parallel.axes, "x in moe")[0]

    def own(self, experts: Any) -> Any:
        """This rank's experts, past a ``pvary`` along the axes that each is replicated along."""
        found = zip(tree.flatten(experts)[1].paths(), tree.leaves(experts), strict=True)
        tensors = [(path, x) for path, x in found if isinstance(x, Tensor)]
        cuts = [self.experts + (() if at == ("down_bias",) else self.hidden) for at, _ in tensors]
        tracking.assume([x for _, x in tensors], cuts)
        if self.hidden and "down_bias" in experts:
            experts = {**experts, "down_bias": _vary(experts["down_bias"], self.hidden)}
        return _vary(experts, self._wide(self.parallel.data))

    def with_all_tokens(self, router: Router) -> Router:
        axes = self._wide(self.parallel.axes)
        return across_ranks(router, group_of("moe", axes)) if axes else router

    def within_budget(self, experts: Tensor, kept: Tensor) -> Tensor:
        """Which of the ``kept [T, K]`` the exchange has rows for."""
        if self.budget is None or not any(self._crossed()):
            return kept
        return admitted(self._peers(), experts, kept, self.budget)

    def apply(
        self, apply: Apply, params: Any, x: Tensor, experts: Tensor, plan: Plan, weights: Tensor
    ) -> Tensor:
        """What ``apply`` would give for this rank's tokens, if it had all the experts."""
        config, gather = self.config, names(self.parallel.gather)
        owners, sharers = self._crossed()
        weights = self.mine(weights)
        params = self._gathered(params, self.experts[len(owners) :], gather)
        is_ours = config.expert_fn is None and isinstance(config.activation, str)

        def call(f: Callable[..., Tensor], *operands: Any) -> Tensor:
            return tracking.as_one(f, *operands) if is_ours else f(*operands)

        if not owners + sharers:
            return call(lambda *given: apply(*given, config), params, x, plan, weights)
        if sharers and "down_bias" in params:  # The sharers' results are summed: one adds the bias.
            is_first = group_of("moe", sharers).index() == 0
            params = {**params, "down_bias": params["down_bias"].where(is_first, 0)}

        peers = self._peers()
        exchange = self._exchange(peers, x)

        def round_trip(params: Any, *tokens: Any) -> Tensor:
            def run(arrive: Callable[[], Arrival]) -> Tensor:
                return apply(params, *arrive(), config)

            return exchange.combine([partial(run, arrive) for arrive in exchange.dispatch(*tokens)])

        y = call(round_trip, params, x, experts, plan, weights)
        tracking.add([y], peers.group.axes, tracking.VARIES | tracking.SENT)
        return y

    def _crossed(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The axes of the experts, and of the hidden units, along which tokens travel."""
        gather = names(self.parallel.gather)
        owners = tuple([axis for axis in self.experts if axis not in gather])
        return owners, tuple([axis for axis in self.hidden if axis not in gather])

    def _peers(self) -> Peers:
        owners, sharers = self._crossed()
        group, count = group_of("moe", owners + sharers), self._count(owners)
        experts = self.config.num_experts // count
        return Peers(group, count, self._count(sharers), experts, self.parallel)

    def _exchange(self, peers: Peers, x: Tensor) -> Exchange:
        if self.config.capacity is not None:
            return Padded(peers, self.config)
        is_static = self.parallel.static or self.budget or not peers.group.may_read_counts(x)
        return Static(peers) if is_static else Dropless(peers)

    def _gathered(self, params: Any, experts: tuple[str, ...], gather: tuple[str, ...]) -> Any:
        if self.config.expert_fn is not None:
            self._check_own_experts(params)
        if hidden := tuple([axis for axis in self.hidden if axis in gather]):
            params = {**params, "down": all_gather(params["down"], hidden, dim=2)}
            for name in [name for name in ("up", "up_bias") if name in params]:
                joined = all_gather(params[name], hidden, dim=1)
                params[name] = regroup(joined, 1, self._count(hidden), self.config.parts)
        return all_gather(params, experts, dim=0) if experts else params

    def _check_own_experts(self, params: Tree) -> None:
        count = self.config.num_experts // self._count(self.experts)
        for i, x in enumerate(tree.leaves(params) if self.experts else ()):
            if not isinstance(x, Tensor) or x.shape[:1] != (count,):
                name = tree.paths(params, 'params["experts"]')[i]
                raise ValueError(
                    f"moe: {name} must have a row for each of a rank's {count} experts"
                )

    def _wide(self, axis: Axis) -> tuple[str, ...]:
        """Along an axis of one rank there is nothing to do."""
        return tuple([name for name in names(axis) if self.sizes[name] > 1])

    def _count(self, axes: tuple[str, ...]) -> int:
        return math.prod([self.sizes[axis] for axis in axes])


def _vary(params: Tree, axes: tuple[str, ...]) -> Tree:
    if not axes:
        return params
    leaves, structure = tree.flatten(params)
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    varied = dict(zip(tensors, vary(list(tensors.values()), axes), strict=True))
    return tree.unflatten(structure, [varied.get(i, x) for i, x in enumerate(leaves)])


def across_ranks(router: Router, group: Group) -> Router:
    """``router``, choosing for this rank's tokens as it would on one device that had them all."""

    def route(
        logits: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
    ) -> Routing:
        tokens, device = len(logits), logits.device
        lengths = group.lengths(tokens)
        real = torch.ones(tokens, dtype=torch.bool, device=device) if mask is None else mask
        real = group.same_length(real, tokens)

        def joined(x: Tensor) -> Tensor:
            rows = group.gather(F.pad(x, (0, 0, 0, max(lengths) - tokens))).unbind()
            return torch.cat([row[:n] for row, n in zip(rows, lengths, strict=True)])

        # The mask travels as a last column, since ranks need not agree on whether there is one.
        both = joined(torch.cat([masked(logits, real), real[:, None].to(logits.dtype)], -1))
        whole = router(both[:, :-1], mask=both[:, -1] > 0, bias=bias, key=key)
        whole = checked("moe", whole, both[:, :-1])
        if len(whole.logits) != len(both):
            raise ValueError(
                f"moe: the router was given all ranks' {len(both)} tokens, and routed "
                f"{len(whole.logits)}. If it holds this rank's own data, give it "
                "traits = RouterTraits(per_token=True)."
            )
        index = group.index()
        start = index * tokens if min(lengths) == max(lengths) else sum(lengths[: int(index)])
        mine = start + torch.arange(tokens, device=device)
        return each_field(lambda field: field.index_select(0, mine), whole)

    return route
