"""From a step's arguments to the calls of its rules."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from puremoe.kernels import adam
from puremoe.kernels.precision import double
from puremoe.kernels.reference.adam import Given, Options, Scalars, as_tensors
from puremoe.pure import tracking
from puremoe.pure.optim import primitives
from puremoe.pure.optim.groups import Group, Leaves
from puremoe.pure.optim.norm import total, whole_squares
from puremoe.pure.optim.recipe import Scheme
from puremoe.pure.optim.rules import Moments, Rows, Rule, Scalar, Whereabouts
from puremoe.pure.optim.settings import Setting, Settings, has_axis, stack
from puremoe.pure.optim.state import OptimizerState
from puremoe.pure.sharding.collectives import shard, vary
from puremoe.pure.sharding.specs import P, known_spec, leaf_names, leaf_specs
from puremoe.pure.tracking import Axes
from puremoe.pure.tree import Tree


class Call(NamedTuple):
    """A step's arguments, but for the gradients."""

    scheme: Scheme
    params: Tree
    state: OptimizerState
    loss_scale: Scalar | None
    grad_norm: Tensor | None
    specs: Tree
    may_skip: bool
    leaf_specs: list[P]  # Filled in when a rule first asks.
    cuts: list[Axes]  # The mesh axes that cut each leaf; empty outside a mesh.

    @property
    def has_kernels(self) -> bool:
        return all(x is None or isinstance(x.rule, Moments) for x in self.scheme.recipes)


class Job(NamedTuple):
    """One call of a rule."""

    rule: Rule
    group: Group
    scalars: Given
    options: Options


def prepare(call: Call, leaves: Leaves, groups: list[Group]) -> tuple[Tensor | None, list[Job]]:
    """The gradients' squared norm if it is needed, and the calls of the rules."""
    caller, count, squares = f"{call.scheme.name}.step", call.state.count, None
    if call.grad_norm is not None:
        squares = double(call.grad_norm.to(count.device)).square()
    elif call.may_skip or call.scheme.clips:
        # This goes first: the device reads the gradients while the host prepares the rest.
        squares = _squares(call, groups)

    unscale = 1.0 if call.loss_scale is None else 1 / double(call.loss_scale)
    settings = [
        None if x is None else Settings(caller, x, call.params, count, unscale)
        for x in call.scheme.recipes
    ]
    jobs, device = [], count.device
    for whole in groups:
        part = leaves.parts[whole.positions[0]]
        recipe, its = call.scheme.recipes[part], settings[part]
        assert recipe is not None and its is not None
        if call.cuts and not recipe.rule.takes_shards and call.cuts[whole.positions[0]]:
            raise ValueError(
                f"{caller}: the rule is not elementwise, so it cannot run on shards. Use "
                "shard_optimizer, which gives it whole values."
            )
        is_fused = isinstance(recipe.rule, Moments)
        flags = recipe.decoupled, recipe.bias_correction, call.may_skip
        for shared in its.of(whole.positions):
            for x, setting, batch in _by_expert(call, leaves, whole.only(shared.members), shared):
                hyper = stack(setting.hyper, device, batch, for_kernel=is_fused)
                rates = stack(setting.rates, device, batch, for_kernel=is_fused)
                scalars: Given = hyper, rates, count, squares
                if batch and is_fused:  # To a kernel, the experts are the members of a batch.
                    each = None if squares is None else squares.expand(batch)
                    scalars = hyper, rates, count.expand(batch), each
                jobs.append(Job(recipe.rule, x, scalars, Options(setting.choices, *flags)))
    return squares, jobs


def run(call: Call, leaves: Leaves, job: Job, is_donated: bool = False) -> Rows:
    positions, scalars = job.group.positions, as_tensors(job.scalars)
    if call.cuts and (axes := call.cuts[positions[0]]):
        # The scalars are replicated, and their gradients are sums over the shards that they meet.
        hyper, rates = (vary([x], axes)[0] for x in scalars[:2])
        squares = None if scalars.squares is None else vary([scalars.squares], axes)[0]
        scalars = Scalars(hyper, rates, scalars.steps, squares)
    where = Whereabouts(call.params, positions, partial(_spec, call, leaves), is_donated)
    return job.rule.apply(job.group.columns, scalars, job.options, where)


def _by_expert(
    call: Call, leaves: Leaves, x: Group, setting: Setting
) -> list[tuple[Group, Setting, tuple[int, ...]]]:
    """If an option has a value for each expert: each leaf, with those of the experts it holds."""
    if not (has_axis(setting.rates[0]) or has_axis(setting.hyper[-1])):
        return [(x, setting, ())]

    def own(name: str, values: Scalar, i: int) -> Scalar:
        if not isinstance(values, Tensor) or not values.ndim:
            return values
        p, dims = leaves.columns[1][i], _spec(call, leaves, i).dims
        done = tracking.cuts([values])[0] if dims else ()
        if axes := tuple([axis for cut in dims[:1] for axis in cut if axis not in done]):
            values = shard(values, axes, dim=0)
        if values.shape != p.shape[:1]:
            raise ValueError(
                f"{call.scheme.name}.step: {name} has {len(values)} values for "
                f"{leaf_names(call.params, 'params')[i]} of shape {list(p.shape)}, but must be a "
                "scalar, or have one for each entry of its first axis"
            )
        return values

    found: list[tuple[Group, Setting, tuple[int, ...]]] = []
    for place, i in enumerate(x.positions):
        hyper = [*setting.hyper[:-1], own("weight_decay", setting.hyper[-1], i)]
        rates = [own("lr", rate, i) for rate in setting.rates]
        alone = Setting([place], hyper, rates, setting.choices[place : place + 1])
        batch = (leaves.columns[1][i].shape[0],)
        found.append((x.only([place])._replace(table=None), alone, batch))
    return found


def _spec(call: Call, leaves: Leaves, i: int) -> P:
    """Marks tell only along which axes a leaf is cut, and not in which dimensions."""
    caller = f"{call.scheme.name}.step"
    if not call.cuts or not call.cuts[i]:
        return P()
    if call.specs is not None:
        if not call.leaf_specs:
            call.leaf_specs.extend(leaf_specs(caller, call.specs, call.params, "params"))
        return call.leaf_specs[i]
    spec = known_spec(leaves.columns[1][i])
    if spec is None or not {*call.cuts[i]} <= {*spec.axes}:
        raise ValueError(
            f"{caller}: {leaf_names(call.params, 'params')[i]} is a shard, but no argument of "
            "shard_map, so it is not known which of its dimensions are cut. Pass specs."
        )
    return spec


def _squares(call: Call, groups: list[Group]) -> Tensor:
    device = call.state.count.device
    if not call.cuts:
        return total([_sum_squares(x) for x in groups], device)
    grads = [g for x in groups for g in x.columns[0]]
    return whole_squares(grads, [call.cuts[i] for x in groups for i in x.positions], device)


def _sum_squares(x: Group) -> Tensor:
    return primitives.sum_squares(x.columns[0], 0) if x.table is None else adam.sum_squares(x.table)
