"""``pipeline``: ranks hold different stages, and hand micro-batches on to each other.

All ranks run one program, so autograd gives them the same collectives in the same order. At each
tick a rank runs its stages and passes the result on. A rank with nothing to do runs them on a
stand-in, behind a ``where`` on every input, so that not even a NaN from it reaches a gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.precision import is_differentiable
from puremoe.pure import internals, tracking, tree
from puremoe.pure.checks import Checker
from puremoe.pure.sharding.collectives import ppermute, psum, unshard
from puremoe.pure.sharding.mesh import Axis, Group, frames, group_of
from puremoe.pure.sharding.specs import known_spec, leaf_names, regroup
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import check_callable, take_tensors
from puremoe.transforms.recompute import remat

_check = Checker("pipeline")


class _Schedule(NamedTuple):
    """A micro-batch goes through the ranks ``laps`` times. They set out ``ranks`` at a time.

    A slot is a tick on the first rank's clock, which each later rank follows a tick behind. The
    methods take numbers or tensors.
    """

    ranks: int
    laps: int
    microbatches: int

    def slot(self, microbatch: Any, lap: Any) -> Any:
        return (microbatch // self.ranks * self.laps + lap) * self.ranks + microbatch % self.ranks

    def lap(self, slot: Any) -> Any:
        return slot // self.ranks % self.laps

    def microbatch(self, slot: Any) -> Any:
        return slot // (self.ranks * self.laps) * self.ranks + slot % self.ranks

    def has_work(self, slot: Any) -> Any:
        return (slot >= 0) & (self.microbatch(slot) < self.microbatches)

    def end(self, microbatch: int) -> int:
        """The tick at which the last rank finishes it."""
        return self.slot(microbatch, self.laps - 1) + self.ranks - 1


def pipeline(
    stage: Callable[..., Tree],
    axis: Axis,
    *,
    microbatches: int,
    interleaved: bool = False,
    has_aux: bool = False,
) -> Callable[..., Tree]:
    """Run ``x = stage(params[i], x, *args)`` for each stage in turn, across the ranks of ``axis``.

    Inside ``shard_map``, call the result with ``(params, x, *args)``. Each leaf of ``params`` has a
    first dimension of this rank's stages, as under ``P(axis)``. ``x``, ``args`` and the results are
    replicated along ``axis``. For the backward pass, a stage keeps only each micro-batch's input.

    Args:
        stage: A pure function, as for ``remat``. It keeps the structure, shapes and dtypes of
            ``x``, and uses no collective along ``axis``.
        microbatches: Every leaf of ``x`` is cut into so many equal slices, along dimension 0.
        interleaved: Of ``n`` ranks, rank ``r`` holds the stages ``r``, ``r + n`` and so on, as
            under ``P(axis, parts={0: stages_per_rank})``. Ranks are idle less, and send more.
        has_aux: ``stage`` returns ``(x, aux)``, and the pipeline ``(y, aux)``. Each leaf of that
            ``aux`` is ``[stages, microbatches, ...]``.

    >>> from puremoe import P, shard_map, simulated_mesh
    >>> run = pipeline(lambda digit, x: 10 * x + digit, "pp", microbatches=2)
    >>> mapped = shard_map(run, simulated_mesh(pp=2), in_specs=(P("pp"), P()), out_specs=P())
    >>> mapped(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 9]))
    tensor([ 1234, 91234])
    """
    check_callable("pipeline", stage)
    _check.count("microbatches", microbatches)

    def one_stage(is_due: Any, is_busy: Any, due: Tree, late: Tree, x: Tree, args: Tree) -> Any:
        # This is within remat, or every tick's copy of the parameters would be kept.
        params, args = _only_if(is_busy, (_either(is_due, due, late), args))
        result = stage(params, x, *args)
        if has_aux and (not isinstance(result, (tuple, list)) or len(result) != 2):
            raise TypeError("pipeline: with has_aux=True, the stage must return (x, aux)")
        y, aux = result if has_aux else (result, None)
        _check_result(x, y, aux)
        return y, aux

    def pipelined(params: Tree, x: Tree, *args: Any) -> Tree:
        group = group_of("pipeline", axis)
        n, stages = group.size, _stages(params, group, interleaved)
        laps = [[one] for one in stages] if interleaved else [stages]
        schedule = _Schedule(n, len(laps), microbatches)
        inputs, args = _slices(_entered(x, group, "x"), microbatches), _entered(args, group, "args")
        rank = group.index().to(tree.leaves(x)[0].device)
        ring = [(r, (r + 1) % n) for r in range(n if len(laps) > 1 else n - 1)]
        ends = [schedule.end(m) for m in range(microbatches)]

        stand_in = carry = tree.map(Tensor.detach, inputs[0])
        outputs, auxes = [], []
        for tick in range(ends[-1] + 1):
            lap = schedule.lap(tick)
            if lap == 0 and schedule.has_work(tick):
                carry = _either(rank == 0, inputs[schedule.microbatch(tick)], carry)
            all_busy = all(schedule.has_work(tick - r) for r in range(n))
            is_busy = None if all_busy else schedule.has_work(tick - rank)
            # Ranks further down may still be on the lap before.
            is_due = None if len(laps) == 1 or tick % n == n - 1 else rank <= tick % n
            carry = _either(is_busy, carry, stand_in)
            for due, late in zip(laps[lap], laps[lap - 1], strict=True):
                late = None if is_due is None else late
                carry, aux = remat(one_stage)(is_due, is_busy, due, late, carry, args)
                auxes.append(aux)
            if tick in ends:
                outputs.append(carry)
            if ring and tick < ends[-1]:
                carry = ppermute(carry, axis, ring)

        y = _from_one(rank == n - 1, tree.map(lambda *ys: torch.cat(ys), *outputs), axis)
        return (y, _collected(auxes, schedule, len(stages), rank, axis)) if has_aux else y

    return pipelined


def _stages(params: Tree, group: Group, interleaved: bool) -> list[Tree]:
    """The parameters of each of this rank's stages."""
    leaves, structure = tree.flatten(params)
    if not leaves:
        raise _check.fail("params holds no tensor, so it does not say how many stages there are")
    names = leaf_names(params, "params")
    for name, x in zip(names, leaves, strict=True):
        _check.tensor(name, x)
        if not x.ndim or not x.shape[0] or x.shape[0] != leaves[0].shape[0]:
            raise _check.fail(
                f"{name} has shape {list(x.shape)}, but every leaf must begin with the same "
                "dimension of this rank's stages"
            )
    count = leaves[0].shape[0]
    wholes = tracking.axes_with(leaves, tracking.WHOLE, tracking.VARIES)
    for name, x, whole in zip(names, leaves, wholes, strict=True):
        if any(axis in whole for axis in group.axes):
            raise _check.fail(
                f"{name} is the same on all ranks of mesh axis {group.name}. Cut its first "
                "dimension along that axis, or pass it after x if all stages share it."
            )
        if group.size > 1:
            _check_order(name, x, group, interleaved, count if interleaved else 1)
    columns = [x.unbind() for x in tracking.lift(leaves, group.axes, "params in pipeline")]
    return [tree.unflatten(structure, [column[i] for column in columns]) for i in range(count)]


def _check_order(name: str, x: Tensor, group: Group, interleaved: bool, parts: int) -> None:
    """What is computed from shards has no spec, and may lie as any argument of shard_map does."""
    problem = f"with interleaved={interleaved} the stages would run in another order"
    remedy = f"That takes a spec with parts={{0: {parts}}}"
    if (spec := known_spec(x)) is not None:
        if spec.parts.get(0, 1) != parts:
            raise _check.fail(f"{name} has spec {spec}, so {problem}. {remedy}.")
        return
    given = [n for frame in frames() for axis, n in frame.parts if axis in group.axes]
    if others := [n for n in given if n != parts]:
        raise _check.fail(
            f"{name} is computed, and shard_map cuts an argument along mesh axis {group.name} with "
            f"parts of {others[0]}. If it comes from that one, {problem}. {remedy}. If not, pass "
            "the shards as they are, and compute it in the stage."
        )


def _entered(values: Tree, group: Group, root: str) -> Tree:
    """Replicated values, ready for the ranks' own use. So their gradient is summed only once."""
    tensors, template = take_tensors(values)
    for cut in tracking.cuts(tensors):
        if any(axis in cut for axis in group.axes):
            raise _check.fail(f"{root} must be the same on all ranks of mesh axis {group.name}")
    return template.fill(tracking.lift(tensors, group.axes, f"{root} in pipeline"))


def _slices(x: Tree, count: int) -> list[Tree]:
    leaves, structure = tree.flatten(x)
    if not leaves:
        raise _check.fail("x holds no tensor")
    for name, leaf in zip(leaf_names(x, "x"), leaves, strict=True):
        _check.tensor(name, leaf)
        if not leaf.ndim or leaf.shape[0] % count:
            raise _check.fail(
                f"{name} has shape {list(leaf.shape)}, which does not divide into {count} "
                "micro-batches"
            )
    columns = [leaf.unflatten(0, (count, leaf.shape[0] // count)).unbind() for leaf in leaves]
    return [tree.unflatten(structure, [column[i] for column in columns]) for i in range(count)]


def _check_result(x: Tree, y: Tree, aux: Tree) -> None:
    before, after = (
        [
            (name, leaf.dtype, list(leaf.shape)) if isinstance(leaf, Tensor) else (name, leaf)
            for name, leaf in zip(leaf_names(values, "x"), tree.leaves(values), strict=True)
        ]
        for values in (x, y)
    )
    if before != after:
        raise _check.fail(
            f"the stage took {before} and returned {after}, but the next must be able to take "
            "its place. Return anything else with has_aux=True."
        )
    for name, leaf in zip(leaf_names(aux, "aux"), tree.leaves(aux), strict=True):
        _check.tensor(name, leaf)


def _either(condition: Tensor | None, a: Tree, b: Tree) -> Tree:
    """``a`` on the ranks where ``condition`` holds, which ``None`` does on all; else ``b``."""
    if condition is None:
        return a
    return tree.map(lambda a, b: torch.where(condition.to(a.device), a, b), a, b)


def _only_if(condition: Tensor | None, values: Tree) -> Tree:
    """``values``, which get a gradient only on the ranks where ``condition`` holds."""

    def one(x: Any) -> Any:
        if not is_differentiable(x):
            return x
        is_trained = torch.compiler.is_compiling() or internals.is_recorded(x)
        return _either(condition, x, x.detach()) if is_trained or internals.in_forward_mode() else x

    return values if condition is None else tree.map(one, values)


def _from_one(is_sender: Tensor, values: Tree, axis: Axis) -> Tree:
    """One rank's ``values``, replicated."""

    def term(x: Tensor) -> Tensor:
        x = x.to(torch.uint8) if x.dtype == torch.bool else x
        x = x.float() if x.is_floating_point() and x.element_size() == 1 else x
        return _either(is_sender, x, x.new_zeros(()))

    return tree.map(lambda x, total: total.to(x.dtype), values, psum(tree.map(term, values), axis))


def _collected(
    auxes: list[Tree], schedule: _Schedule, stages: int, rank: Tensor, axis: Axis
) -> Tree:
    """``[all stages, microbatches, ...]``, from what each run of a stage gave on this rank."""
    per_lap, device = stages // schedule.laps, rank.device
    stage = torch.arange(stages, device=device)[:, None]
    ticks = schedule.slot(torch.arange(schedule.microbatches, device=device), stage // per_lap)
    runs = (ticks + rank) * per_lap + stage % per_lap

    def own(*xs: Tensor) -> Tensor:
        chosen = torch.stack(xs).index_select(0, runs.flatten().to(xs[0].device))
        return chosen.unflatten(0, runs.shape)

    joined = unshard(tree.map(own, *auxes), axis, dim=0)
    return tree.map(lambda x: regroup(x, 0, schedule.ranks, schedule.laps), joined)
