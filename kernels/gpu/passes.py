"""The launches of the experts' forward and backward pass.

Tokens are gathered inside the products and the activation is an epilogue, so only the input and
the pre-activation outlive the forward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from puremoe.kernels.activations import parse
from puremoe.kernels.gpu import hopper, permute
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Term, Weight
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.runtime.program import Buffer, Program


class Adapter(NamedTuple):
    """Its weight stands for itself plus ``b @ a``."""

    a: Weight
    b: Weight

    def transposed(self) -> "Adapter":
        return Adapter(self.b.transposed(), self.a.transposed())


class Operands(NamedTuple):
    """Those of ``reference.experts``. The biases have all the batch axes."""

    x: Buffer
    weights: Buffer
    up: Buffer
    up_bias: Buffer | None
    down: Buffer
    down_bias: Buffer | None
    targets: Buffer
    sources: Buffer
    offsets: Buffer
    up_adapter: Adapter | None = None
    down_adapter: Adapter | None = None

    @property
    def plan(self) -> tuple[Buffer, Buffer, Buffer]:
        return self.targets, self.sources, self.offsets


class Options(NamedTuple):
    activation: str
    up_sharers: int
    down_sharers: int
    precision: str


class Wanted(NamedTuple):
    """Which gradients; the batch axes that a weight's keeps; and whether ``pre`` may be reused."""

    x: bool
    weights: bool
    up: int
    up_bias: bool
    down: int
    down_bias: bool
    keep: int
    is_spent: bool
    up_a: bool = False
    up_b: bool = False
    down_a: bool = False
    down_b: bool = False


def forward(
    p: Program, a: Operands, options: Options, save: bool, groups: Groups | None = None
) -> list[Buffer]:
    """The output; and if they are to be saved, ``pre`` and the rows times up's adapter's ``a``."""
    groups = groups or _groups(p, a, [a.up_bias, a.down_bias], options)
    up, down = Weight.of(a.up, options.up_sharers), Weight.of(a.down, options.down_sharers)
    pre, f = groups.empty(up.height if save else 0), parse(options.activation)
    terms = _terms(groups, dispatch(groups, a.x, a, up.height, outer=False), up, a.up_adapter)
    hidden = groups.activate(terms, a.up_bias, pre if save else None, f)
    out = groups.matmul(_terms(groups, hidden, down, a.down_adapter), a.down_bias)
    low: Any = terms[1].rows if save and a.up_adapter else groups.empty(0)
    return [permute.emit_combine(p, out, a.weights, a.targets, a.sources), pre, low]


def backward(
    p: Program,
    a: Operands,
    options: Options,
    dy: Buffer,
    pre: Buffer,
    wanted: Wanted,
    spans: Buffer | None = None,
    low: Buffer | None = None,
    groups: Groups | None = None,
) -> list[Buffer]:
    groups = groups or _groups(p, a, [dy, pre], options, weights=a.weights, spans=spans)
    up, down = Weight.of(a.up, options.up_sharers), Weight.of(a.down, options.down_sharers)
    up_adapter, down_adapter = (x and x.transposed() for x in (a.up_adapter, a.down_adapter))
    d_out = dispatch(groups, dy, a, a.down.shape[-1], outer=False)
    d_pre = pre if wanted.is_spent and groups.pulls_back_in_place else groups.empty(pre.shape[-1])
    terms = _terms(groups, d_out, down.transposed(), down_adapter)
    hidden, shares = groups.pull_back(terms, a.weights, pre, d_pre, parse(options.activation))
    grads: dict[str, Buffer] = {}

    def outer(name: str, left: Any, right: Any) -> None:
        if getattr(wanted, name) == SQUARES:
            grads[name] = groups.squares(left, right)
        elif getattr(wanted, name):
            kind = groups if name in ("up", "down") else groups.narrow
            grads[name] = kind.outer([(left, right)], wanted.keep)

    # Down's come first, so that their operands are freed before the others are allocated.
    outer("down_a", terms[-1].rows, hidden)
    if a.down_adapter and wanted.down_b:
        outer("down_b", d_out, groups.narrow.matmul([Term(hidden, a.down_adapter.a)]))
    if wanted.down == 1 and isinstance(d_out, Dispatched):
        d_out = dispatch(groups, dy, a, a.down.shape[-1], outer=True)
    outer("down", d_out, hidden)
    if wanted.down_bias:
        grads["down_bias"] = permute.emit_expert_sums(p, dy, a.weights, a.plan, wanted.keep)
    terms = _terms(groups, d_pre, up.transposed(), up_adapter if wanted.x or wanted.up_a else None)
    if wanted.x or wanted.weights:
        sums = None
        if wanted.weights:
            sums = shares, grads.setdefault("weights", p.empty(a.weights.shape, a.weights.dtype))
        d_rows = groups.matmul(terms) if wanted.x else groups.empty(0)
        grads["x"] = permute.emit_combine(p, d_rows, None, a.targets, a.sources, sums)
    if wanted.weights and a.down_bias:
        permute.emit_add_bias_dots(p, dy, a.down_bias, a.plan, grads["weights"])
    rows: Rows = Dispatched(a.x, a.sources, a.targets.shape[-1])
    outer("up_a", terms[-1].rows, rows)
    outer("up_b", d_pre, low)
    outer("up", d_pre, dispatch(groups, a.x, a, up.height, outer=True) if wanted.up == 1 else rows)
    if wanted.up_bias:
        grads["up_bias"] = permute.emit_expert_sums(p, d_pre, None, a.plan, wanted.keep)
    return [grads[name] for name in Wanted._fields if name in grads and getattr(wanted, name)]


def _terms(groups: Groups, rows: Rows, weight: Weight, adapter: Adapter | None) -> list[Term]:
    if not adapter:
        return [Term(rows, weight)]
    return [Term(rows, weight), Term(groups.narrow.matmul([Term(rows, adapter.a)]), adapter.b)]


def _groups(
    p: Program,
    a: Operands,
    others: Sequence[Buffer | None],
    options: Options,
    weights: Buffer | None = None,
    spans: Buffer | None = None,
) -> Groups:
    sizes = a.offsets, a.sources.shape[-1], a.x.dtype, options.precision
    factors = [x.stacked for adapter in (a.up_adapter, a.down_adapter) for x in adapter or ()]
    if hopper.fits(p, [a.x, *others], (a.up, a.down, *factors)):
        return hopper.HopperGroups(p, *sizes, a.plan, weights, spans)
    return Groups(p, *sizes)


def dispatch(groups: Groups, x: Buffer, a: Operands, width: int, outer: bool) -> Rows:
    if groups.copies_rows(width, outer):
        return permute.emit_gather(groups.program, x, None, a.targets, a.sources)
    return Dispatched(x, a.sources, a.targets.shape[-1])
