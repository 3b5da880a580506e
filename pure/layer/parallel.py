"""Which mesh axes a layer is spread along, and the specs of its parameters."""

from dataclasses import KW_ONLY, dataclass

from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig, expert_shapes
from puremoe.pure.reprs import as_call
from puremoe.pure.sharding.mesh import Axis, axis_names
from puremoe.pure.sharding.specs import P
from puremoe.pure.tree import Tree

_check = Checker("Parallel")


@dataclass(frozen=True)
class Parallel:
    """How a layer uses a mesh. Pass it as ``axis``, where a bare name stands for ``experts``.

    Every rank has tokens of its own. ``experts``, ``hidden`` and ``data`` say where parameters are
    stored. The rest may change from call to call, and only ``budget`` changes the result.

    Args:
        experts: The axis that divides the experts among its ranks.
        hidden: The axis that divides each expert's hidden units.
        data: The axis along which the experts are replicated.
        gather: Those axes of ``hidden``, and the last ones of ``experts``, along which weights are
            gathered and tokens stay. Along the others, tokens travel to the weights.
        chunks: Cut the exchange in so many, so that one travels while another is computed.
        hierarchical: Cross the axes one at a time, the last first, as ``all_to_all`` does.
        static: With no capacity, send every peer as many rows as there are tokens, so that the host
            never waits for the device. Within ``cuda_graph`` that happens anyway.
        budget: Send each peer at most this share of a rank's tokens, in a static exchange. A token
            that finds no row there loses its choices on that peer. First choices are served first.

    >>> Parallel("ep", hidden="tp", data="dp").axes
    ('dp', 'ep', 'tp')
    """

    experts: Axis = ()
    _: KW_ONLY
    hidden: Axis = ()
    data: Axis = ()
    gather: Axis = ()
    chunks: int = 1
    hierarchical: bool = False
    static: bool = False
    budget: float | None = None

    __repr__ = as_call

    def __post_init__(self) -> None:
        _check.count("chunks", self.chunks)
        if self.budget is not None:
            _check.amount("budget", self.budget)
            if not 0 < self.budget <= 1:
                raise _check.fail(f"budget is {self.budget}, but must be above 0 and at most 1")
        if not self.axes:
            raise _check.fail("there is no axis; give experts, hidden or data")
        experts, hidden, gather = names(self.experts), names(self.hidden), names(self.gather)
        for axis in gather:
            if axis not in experts + hidden:
                raise _check.fail(f'gather has "{axis}", which is in neither experts nor hidden')
        sent = tuple([axis for axis in experts if axis not in gather])
        if sent != experts[: len(sent)]:
            raise _check.fail(f"gather is {gather}, but may take only the last axes of {experts}")
        if self.hierarchical and len(experts + hidden) < 2:
            raise _check.fail('hierarchical needs two axes to cross, as in experts=("host", "gpu")')

    @property
    def axes(self) -> tuple[str, ...]:
        """All the axes. ``P(axes)`` is the spec of the tokens."""
        return names(names(self.data) + names(self.experts) + names(self.hidden))


def names(axis: Axis) -> tuple[str, ...]:
    return axis_names("Parallel", axis)


def as_parallel(caller: str, axis: Axis | Parallel) -> Parallel:
    return axis if isinstance(axis, Parallel) else Parallel(axis_names(caller, axis))


def moe_specs(config: MoEConfig, axis: Axis | Parallel) -> Tree:
    """How ``moe(..., axis=axis)`` expects the parameters from ``init_moe`` to be laid out.

    >>> from puremoe import TopK
    >>> moe_specs(MoEConfig(8, 16, 4, TopK(2)), "ep")
    {'router': P(), 'experts': {'up': P("ep"), 'down': P("ep")}}
    """
    if not isinstance(config, MoEConfig):
        raise TypeError(f"moe_specs: config is a {type(config).__name__}, not a MoEConfig")
    parallel = as_parallel("moe_specs", axis)
    check_splittable("moe_specs", config, parallel)
    experts: Tree = P(parallel.experts)
    if config.expert_fn is None:
        up = P(parallel.experts, parallel.hidden, parts={1: config.parts})
        down = P(parallel.experts, None, parallel.hidden)
        every = {"up": up, "down": down, "up_bias": up, "down_bias": experts}
        experts = {name: every[name] for name in expert_shapes(config)}
    return {"router": P(), "experts": experts, **({"shared": P()} if config.shared_hidden else {})}


def check_splittable(caller: str, config: MoEConfig, parallel: Parallel) -> None:
    if config.expert_fn is not None and parallel.hidden:
        raise ValueError(
            f"{caller}: only expert_fn knows its hidden units, so axis {parallel.hidden!r} cannot "
            "divide them. Leave hidden out."
        )
