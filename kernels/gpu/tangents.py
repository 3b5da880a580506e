"""The twins of ``reference.tangents``. Each sum of two products is one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.activations import parse
from puremoe.kernels.gpu import experts, hopper, operands, passes, permute
from puremoe.kernels.gpu.passes import Operands, Options
from puremoe.kernels.gpu.products import Groups, Term, Weight, for_triton
from puremoe.kernels.gpu.tiles.tangents import push_forward
from puremoe.kernels.reference.tangents import Curvature, Tangent, present
from puremoe.kernels.runtime.launch import cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program

_ROWS, _UNITS = 8, 128  # A block of ``push_forward``.


class _Direction(NamedTuple):
    x: Buffer | None
    weights: Buffer
    up: Buffer | None
    up_bias: Buffer | None
    down: Buffer | None
    down_bias: Buffer | None


def tangent(t: Tangent) -> Tensor:
    a = t.of
    if a.sources.numel() == 0:
        return a.x.new_zeros((*a.x.shape[:-1], a.down.shape[-2]))
    tensors, constants = _ready(t)
    t_y = _tangent(*tensors, **constants)
    for scale, bias in present((t.t_weights, a.down_bias), (a.weights, t.t_down_bias)):
        # A combine in which the rows are the biases, and each choice's target is its expert.
        ends = torch.searchsorted(*contiguous(a.offsets, a.targets.flatten(-2)), right=True)
        each: Any = experts.for_each_group(bias, a.x.shape[:-2])
        t_y += permute.combine(each, scale, (ends - 1).int().view_as(a.targets), each[..., 0])
    return t_y


def curvature(c: Curvature) -> list[Tensor]:
    if c.along.of.sources.numel() == 0:
        return experts.no_gradients(c.along.of, c.keep, c.needs)
    tensors, constants = _ready(c.along)
    given = *contiguous(c.d_y, c.t_d_y), *tensors
    grads = _curvature(*given, **constants, keep=c.keep, needs=(*c.needs,))
    if c.needs[5] and c.t_d_y is not None:  # The last comes as two terms.
        grads.append(grads.pop() + grads.pop())
    return grads


def _ready(t: Tangent) -> tuple[list[Tensor | None], dict[str, Any]]:
    (primals, options), batch = experts.ready(t.of, transposed=False), t.of.x.shape[:-2]

    def stacked(weight: Tensor | None, primal: Any) -> tuple[Tensor | None, int]:
        if weight is None:
            return None, 0
        weight, sharers = operands.stack(weight, batch)
        return operands.stored_like(weight, primal), sharers

    (up, up_sharers), (down, down_sharers) = (
        stacked(t.t_up, primals[2]),
        stacked(t.t_down, primals[4]),
    )
    up_bias, down_bias = (experts.for_each_group(x, batch) for x in (t.t_up_bias, t.t_down_bias))
    pre, *per_token = contiguous(t.pre, t.t_x, t.t_weights)
    tensors = [pre, *per_token, up, up_bias, down, down_bias, *primals]
    return tensors, {"options": options, "sharers": (up_sharers, down_sharers)}


class _Pass:
    """What both programs have in common."""

    def __init__(
        self,
        p: Program,
        given: Sequence[Any],
        cotangents: Sequence[Buffer | None],
        options: Options,
        sharers: tuple[int, int],
    ) -> None:
        self.pre, self.f = given[0], parse(options.activation)
        self.t, self.a = t, a = _Direction(*given[1:7]), Operands(*given[7:])
        self.up = Weight.of(a.up, options.up_sharers)
        self.down = Weight.of(a.down, options.down_sharers)
        self.t_up = t.up and Weight.of(t.up, sharers[0])
        self.t_down = t.down and Weight.of(t.down, sharers[1])
        rows = [a.x, t.x, t.up_bias, self.pre, *cotangents]
        sizes = a.offsets, a.sources.shape[-1], a.x.dtype, options.precision
        fits = hopper.fits(p, rows, [w for w in (a.up, a.down, t.up, t.down) if w])
        self.groups = hopper.HopperGroups(p, *sizes, a.plan) if fits else Groups(p, *sizes)

    def product(self, *terms: tuple[Any, Any], bias: Buffer | None = None) -> Any:
        """Of the terms that are present, or ``None``."""
        found = [Term(*term) for term in present(*terms)]
        return self.groups.matmul(found, bias) if found else None

    def rows(self, x: Buffer | None, width: int, outer: bool = False) -> Any:
        return x and passes.dispatch(self.groups, x, self.a, width, outer)

    def push_forward(self, cotangents: Sequence[Buffer | None], *results: Buffer | None) -> None:
        """The arguments are those of the kernel."""
        a, t, groups, width = self.a, self.t, self.groups, self.up.height
        terms = (self.rows(t.x, width), self.up), (self.rows(t.up and a.x, width), self.t_up)
        all_rows = groups.batches * groups.rows
        constants, form = for_triton(self.f, 2 if cotangents[0] else 1)
        groups.program.triton(
            push_forward,
            cdiv(all_rows, _ROWS),
            *(a.sources, groups.rows, all_rows, a.targets.size // groups.batches, a.down.shape[-1]),
            *(a.weights, t.weights, self.pre, self.product(*terms, bias=t.up_bias)),
            *(*cotangents, *results, constants),
            **form,
            M=_ROWS,
            N=_UNITS,
        )


@program
def _tangent(p: Program, *given: Buffer, **constants: Any) -> Buffer:
    s = _Pass(p, given, (), **constants)
    units = s.a.down.shape[-1]
    scaled, t_scaled = s.t_down and s.groups.empty(units), s.groups.empty(units)
    s.push_forward((None, None), scaled, t_scaled, None, None, None)
    rows = s.product((t_scaled, s.down), (scaled, s.t_down))
    return permute.emit_combine(p, rows, None, s.a.targets, s.a.sources)


@program
def _curvature(
    p: Program,
    dy: Buffer,
    t_dy: Buffer | None,
    *given: Buffer,
    keep: int,
    needs: Sequence[int],
    **constants: Any,
) -> list[Buffer]:
    s = _Pass(p, given, (dy, t_dy), **constants)
    a, t, groups, units, width = s.a, s.t, s.groups, s.a.down.shape[-1], s.up.height
    down, t_down, up, t_up = (w and w.transposed() for w in (s.down, s.t_down, s.up, s.t_up))
    d_out = s.rows(dy, units)
    cotangents = s.product((d_out, down)), s.product((s.rows(t_dy, units), down), (d_out, t_down))
    scaled = groups.empty(units) if needs[4] and t_dy else None
    t_scaled = groups.empty(units) if needs[4] else None
    d_pre = groups.empty(width) if (needs[0] and t.up) or (needs[2] and t.x) else None
    t_d_pre, dots = groups.empty(width), p.empty((1, *a.sources.shape), a.weights.dtype)
    s.push_forward(cotangents, scaled, t_scaled, d_pre, t_d_pre, dots)

    grads: list[Any] = [None] * 5
    if needs[4]:  # First, so that its operands are freed before the others are allocated.
        pairs = present((dy, t_scaled), (t_dy, scaled))
        grads[4] = groups.outer([(s.rows(g, units, outer=True), h) for g, h in pairs], keep)
    if needs[0] or needs[1]:
        grads[1] = p.empty(a.weights.shape, a.weights.dtype) if needs[1] else None
        rows = s.product((t_d_pre, up), (d_pre, t_up)) if needs[0] else groups.empty(0)
        summed = permute.emit_combine(p, rows, None, *a.plan[:2], grads[1] and (dots, grads[1]))
        grads[0] = summed if needs[0] else None
    for g, bias in present((t_dy, a.down_bias), (dy, t.down_bias)) if needs[1] else ():
        permute.emit_add_bias_dots(p, g, bias, a.plan, grads[1])
    if needs[2]:
        pairs = present((t_d_pre, a.x), (d_pre, t.x))
        grads[2] = groups.outer([(g, s.rows(x, width, outer=True)) for g, x in pairs], keep)
    if needs[3]:
        grads[3] = permute.emit_expert_sums(p, t_d_pre, None, a.plan, keep)
    for g, scale in present((dy, t.weights), (t_dy, a.weights)) if needs[5] else ():
        grads.append(permute.emit_expert_sums(p, g, scale, a.plan, keep))
    return [grad for grad in grads if grad]
