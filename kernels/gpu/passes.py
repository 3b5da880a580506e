"""The launches of the experts' forward and backward pass.

Tokens are gathered inside the products and the activation is an epilogue, so only the input and
the pre-activation outlive the forward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from puremoe.kernels.activations import parse
from puremoe.kernels.gpu import hopper, permute
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Term, Weight
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.runtime.program import Buffer, Program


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


def forward(p: Program, a: Operands, options: Options, save: bool) -> list[Buffer]:
    groups = _groups(p, a, [a.up_bias, a.down_bias], options)
    up, down = Weight.of(a.up, options.up_sharers), Weight.of(a.down, options.down_sharers)
    pre, f = groups.empty(a.up.shape[-2] if save else 0), parse(options.activation)
    rows = dispatch(groups, a.x, a, a.up.shape[-2], outer=False)
    hidden = groups.activate([Term(rows, up)], a.up_bias, pre if save else None, f)
    out = groups.matmul([Term(hidden, down)], a.down_bias)
    return [permute.emit_combine(p, out, a.weights, a.targets, a.sources), pre]


def backward(
    p: Program,
    a: Operands,
    options: Options,
    dy: Buffer,
    pre: Buffer,
    wanted: Wanted,
    spans: Buffer | None = None,
) -> list[Buffer]:
    groups = _groups(p, a, [dy, pre], options, weights=a.weights, spans=spans)
    up, down = Weight.of(a.up, options.up_sharers), Weight.of(a.down, options.down_sharers)
    d_out = dispatch(groups, dy, a, a.down.shape[-1], outer=False)
    d_pre = pre if wanted.is_spent and groups.pulls_back_in_place else groups.empty(pre.shape[-1])
    terms = [Term(d_out, down.transposed())]
    hidden, shares = groups.pull_back(terms, a.weights, pre, d_pre, parse(options.activation))
    dx = d_weights = d_up = d_up_bias = d_down = d_down_bias = None
    # First, so that its operands are freed before the others are allocated.
    if wanted.down == SQUARES:
        d_down = groups.squares(d_out, hidden)
    elif wanted.down:
        if isinstance(d_out, Dispatched):
            d_out = dispatch(groups, dy, a, a.down.shape[-1], outer=True)
        d_down = groups.outer([(d_out, hidden)], wanted.keep)
    if wanted.down_bias:
        d_down_bias = permute.emit_expert_sums(p, dy, a.weights, a.plan, wanted.keep)
    if wanted.x or wanted.weights:
        d_weights = p.empty(a.weights.shape, a.weights.dtype) if wanted.weights else None
        d_rows = groups.matmul([Term(d_pre, up.transposed())]) if wanted.x else groups.empty(0)
        sums = d_weights and (shares, d_weights)
        summed = permute.emit_combine(p, d_rows, None, a.targets, a.sources, sums)
        dx = summed if wanted.x else None
    if d_weights and a.down_bias:
        permute.emit_add_bias_dots(p, dy, a.down_bias, a.plan, d_weights)
    if wanted.up == SQUARES:
        d_up = groups.squares(d_pre, Dispatched(a.x, a.sources, a.targets.shape[-1]))
    elif wanted.up:
        rows = dispatch(groups, a.x, a, a.up.shape[-2], outer=True)
        d_up = groups.outer([(d_pre, rows)], wanted.keep)
    if wanted.up_bias:
        d_up_bias = permute.emit_expert_sums(p, d_pre, None, a.plan, wanted.keep)
    return [grad for grad in (dx, d_weights, d_up, d_up_bias, d_down, d_down_bias) if grad]


def _groups(
    p: Program,
    a: Operands,
    others: Sequence[Buffer | None],
    options: Options,
    weights: Buffer | None = None,
    spans: Buffer | None = None,
) -> Groups:
    sizes = a.offsets, a.sources.shape[-1], a.x.dtype, options.precision
    if hopper.fits(p, [a.x, *others], (a.up, a.down)):
        return hopper.HopperGroups(p, *sizes, a.plan, weights, spans)
    return Groups(p, *sizes)


def dispatch(groups: Groups, x: Buffer, a: Operands, width: int, outer: bool) -> Rows:
    if groups.copies_rows(width, outer):
        return permute.emit_gather(groups.program, x, None, a.targets, a.sources)
    return Dispatched(x, a.sources, a.targets.shape[-1])
