"""The grouped products on ``csrc/products.cu``, for 16-bit values on Hopper."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy
import torch

from puremoe.kernels.activations import Activation
from puremoe.kernels.gpu import permute, strips
from puremoe.kernels.gpu.products import Dispatched, Groups, Pair, Rows, Term
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Map, Program

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
TILE, _THREADS, _SHARED_BYTES = 256, 384, 225 << 10
_MOST_PRODUCTS = 16  # In one program.
_THIN_ROWS = 4  # For each expert, on average. With more, the large tiles are as quick.


def fits(p: Program, rows: Sequence[Buffer | None], weights: Sequence[Buffer] = ()) -> bool:
    """Whether this is a Hopper, and it can move these operands in packs of eight values."""
    return (
        p.card.capability == (9, 0)
        and all(x.dtype in _PTX_TYPES and x.aligned and x.shape[-1] % 8 == 0 for x in rows if x)
        and all(map(_is_copyable, weights))
    )


def can_number(matrices: int, shape: Sequence[int]) -> bool:
    """Whether the rows of so many weight gradients can be numbered in 32 bits."""
    return matrices * (max(shape) + TILE) < 1 << 31


class _Problem(NamedTuple):
    """The struct of ``csrc/schedule.cuh``. Only large tiles need the members with defaults."""

    offsets: Buffer
    batches: int
    experts: int
    rows: int
    depth: int
    width: int
    sharers: int
    stacks: int
    order: Buffer | None = None
    claimed: Buffer | None = None
    product: int = 0
    second_depth: int = 0
    second_sharers: int = 1
    second_stacks: int = 1


class Epilogue(NamedTuple):
    """A struct of ``csrc/epilogues.cuh``."""

    type: str
    members: tuple[Any, ...]
    defines: tuple[str, ...] = ()
    scales: tuple[Buffer, ...] = ()  # Those of ``csrc/scales.cuh``, for a product in fp8.

    @classmethod
    def of(cls, name: str, f: Activation, *members: Any) -> "Epilogue":
        """One that ends with the ``Activation`` of ``csrc/activation.cuh``."""
        with numpy.errstate(over="ignore"):
            bits = numpy.array(f.constants or [0], numpy.float32).view(numpy.uint32).tolist()
        sizes = f"UNIT_PARTS={f.parts}", f"ALTERNATES={f.alternates:d}", f"CONSTANTS={len(bits)}"
        return cls(name, (*members, *bits), (*sizes, f"FORMULA={_statements(f)}"))


def _statements(f: Activation) -> str:
    parts, steps, results = f.formula.up_to(1)
    values = ["first", "last"][:parts]
    for name, *operands in steps:
        if name in ("number", "constant"):
            values.append(("{}f" if name == "number" else "constants[{}].value").format(*operands))
        else:
            values.append(f"step::{name}({','.join(f'v{i}' for i in operands)})")
    named = ",".join(f"v{i}={value}" for i, value in enumerate(values))
    return f"const float {named};return {{{','.join(f'v{i}' for i in results)}}};"


class _Lookups(NamedTuple):
    """What ``csrc/prepare.cuh`` makes."""

    claimed: Buffer
    order: Buffer
    token_of_row: Buffer | None
    scales: Buffer | None


class HopperGroups(Groups):
    """``plan`` is for products that gather, and ``weights`` for ``pull_back``.

    With ``spans [..., E, 2]``, ``outer`` and ``squares`` sum from each one's first row to its end.
    """

    pulls_back_in_place = True

    def __init__(
        self,
        program: Program,
        offsets: Buffer,
        rows: int,
        dtype: torch.dtype,
        precision: str,
        plan: Sequence[Buffer] = (),
        weights: Buffer | None = None,
        spans: Buffer | None = None,
    ) -> None:
        super().__init__(program, offsets, rows, dtype, precision)
        self.plan, self.weights, self.spans, self.launched = plan, weights, spans, 0
        self.is_thin = self.rows <= _THIN_ROWS * self.experts

    @cached_property
    def lookups(self) -> _Lookups:
        p, plan, all_rows = self.program, self.plan, self.batches * self.rows
        made = _Lookups(
            p.empty((_MOST_PRODUCTS,), torch.int32),
            p.empty((self.experts,), torch.int32),
            p.empty((all_rows,), torch.int32) if plan else None,
            p.empty((all_rows,), torch.float32) if self.weights else None,
        )
        sources, tokens_and_choices = (plan[1], plan[0].shape[-2:]) if plan else (None, (0, 0))
        p.cuda(
            permute.kernel("prepare", self.dtype, 8),
            *(cdiv(max(32 * self.experts, all_rows if plan else 0), 256), 256),
            *(self.offsets, sources, self.weights, *made, _MOST_PRODUCTS),
            *(self.experts, self.batches, self.rows, *tokens_and_choices),
        )
        return made

    @cached_property
    def narrow(self) -> Groups:
        """Ours would spend a whole tile on them."""
        sizes = self.offsets, self.rows, self.dtype, self.precision
        return Groups(self.program, *sizes)

    def copies_rows(self, width: int, outer: bool) -> bool:
        return width > 4096  # Gathering costs a few percent of a product, and a copy a fixed time.

    def matmul(self, terms: Sequence[Term], bias: Buffer | None = None) -> Buffer:
        out = self.empty(terms[0].weight.height)
        epilogue = Epilogue("StoreBiased", (bias, out)) if bias else Epilogue("Store", (out,))
        self._along_rows(terms, out.shape[-1], epilogue)
        return out

    def activate(
        self, terms: Sequence[Term], bias: Buffer | None, pre: Buffer | None, f: Activation
    ) -> Buffer:
        height = terms[0].weight.height
        hidden = self.empty(height // f.parts)
        epilogue = Epilogue.of("Activate", f, bias, pre, hidden)
        self._along_rows(terms, height if f.alternates else hidden.shape[-1], epilogue)
        return hidden

    def pull_back(
        self, terms: Sequence[Term], weights: Buffer, pre: Buffer, d_pre: Buffer, f: Activation
    ) -> tuple[Buffer, Buffer]:
        width = terms[0].weight.height
        hidden = self.empty(width)
        shares = self.program.empty((cdiv(width, TILE), *self.batch, self.rows), weights.dtype)
        members = self.lookups.scales, pre, d_pre, hidden, shares, self.batches * self.rows
        self._in_tiles(terms, width, Epilogue.of("PullBack", f, *members))
        return hidden, shares

    def outer(self, pairs: Sequence[Pair], keep: int) -> Buffer:
        groups = self.spans.shape[:-1] if self.spans else (*self.batch[:keep], self.experts)
        matrices, shape = math.prod(groups), [side.shape[-1] for side in pairs[0]]
        if not can_number(matrices, shape):
            assert not self.spans
            return super().outer(pairs, keep)
        out = self.program.empty((*groups, *shape), self.dtype)
        flipped = any(isinstance(b, Dispatched) for _, b in pairs)  # Only the left is gathered.
        sides: list[Any] = [pair[::-1] if flipped else pair for pair in pairs]
        (left, right), stacks = sides[0], matrices // self.experts
        problem = self._problem(left, right.shape[-1], self.batches // stacks, stacks)
        problem = problem._replace(second_depth=problem.depth)
        if self.spans:
            # Each span counts as a batch of one group. With rows=0, all index the same rows.
            problem = problem._replace(offsets=self.spans, experts=1, rows=0)
            problem = problem._replace(batches=matrices, stacks=matrices, sharers=1)
        tiles = matrices * cdiv(shape[0], TILE) * cdiv(shape[1], TILE)
        operands, epilogue = [(a, _rows(b)) for a, b in sides], Epilogue("Store", (out,))
        self._product(operands, problem, tiles, epilogue, outer=True, flipped=flipped)
        return out

    def _along_rows(self, terms: Sequence[Term], width: int, epilogue: Epilogue) -> None:
        if self.is_thin and len(terms) == 1 and not _is_flipped(terms[0].weight.stacked):
            self._in_strips(terms[0], width, epilogue)
        else:
            self._in_tiles(terms, width, epilogue)

    def _in_tiles(self, terms: Sequence[Term], width: int, epilogue: Epilogue) -> None:
        (x, first), (last_rows, last) = terms[0], terms[-1]
        problem = self._problem(x, width, first.sharers, first.stacked.shape[0])._replace(
            second_depth=last_rows.shape[-1],
            second_sharers=last.sharers,
            second_stacks=last.stacked.shape[0],
        )
        (flipped,) = {_is_flipped(term.weight.stacked) for term in terms}
        stored = [(rows, _as_stored(weight.stacked)) for rows, weight in terms]
        operands = [(rows, Map(w, w.shape, w.strides)) for rows, w in stored]
        tiles = self.most_tiles * cdiv(first.height, TILE)
        self._product(operands, problem, tiles, epilogue, outer=False, flipped=flipped)

    def _in_strips(self, term: Term, width: int, epilogue: Epilogue) -> None:
        x, (stacked, sharers) = term
        split = strips.split(x.shape[-1])
        slots = min(self.rows, self.rows // strips.ROWS + self.experts)
        across = cdiv(cdiv(stacked.shape[-2], 16) * split, strips.WARPS)
        rows: tuple[Any, ...] = x, None, 0, 0
        if isinstance(x, Dispatched):
            rows = x.tokens, x.sources, x.tokens.shape[-2], x.choices
        strides = [stride // 8 for stride in stacked.strides[:-1]]
        self.program.cuda(
            self._kernel("thin_product", [x], epilogue, outer=False, flipped=False),
            *(self.batches * slots * across, 32 * strips.WARPS),
            (*self._problem(x, width, sharers, stacked.shape[0]),),
            (*rows, stacked, *strides, slots, across, split),
            epilogue.members,
        )

    def _product(
        self,
        terms: Sequence[tuple[Rows | Map, Map]],
        problem: _Problem,
        tiles: int,
        epilogue: Epilogue,
        **form: bool,
    ) -> None:
        """``tiles`` is the most that there can be."""
        claimed, order, token_of_row, _ = self.lookups
        assert self.launched < _MOST_PRODUCTS
        operands: list[Any] = []
        for left, right in terms:
            if isinstance(left, Dispatched):  # Gathering needs no map.
                operands += right, right, (left.tokens, token_of_row)
            elif isinstance(left, Map):
                operands += left, right, (None, None)
            else:
                operands += _rows(left), right, (left, None)
        self.program.cuda(
            self._kernel("product", [left for left, _ in terms], epilogue, **form),
            *(2 * min(tiles, self.program.card.multiprocessors // 2), _THREADS),
            *operands,
            epilogue.scales or (None, None),
            (*problem._replace(order=order, claimed=claimed, product=self.launched),),
            epilogue.members,
            shared_bytes=_SHARED_BYTES,
        )
        self.launched += 1

    def _problem(self, left: Rows, *sizes: Any) -> _Problem:
        return _Problem(self.offsets, self.batches, self.experts, self.rows, left.shape[-1], *sizes)

    def _kernel(
        self, name: str, lefts: Sequence[Rows | Map], epilogue: Epilogue, outer: bool, flipped: bool
    ) -> Kernel:
        defines = {
            "VALUE": C_TYPES[self.dtype],
            "PTX_TYPE": f'"{_PTX_TYPES[self.dtype]}"',
            "OUTER": int(outer),
            "GATHER": int(any(isinstance(left, Dispatched) for left in lefts)),
            "FLIPPED": int(flipped),
            "TERMS": len(lefts),
            "EPILOGUE": epilogue.type,
        }
        listed = (f"{key}={value}" for key, value in defines.items())
        return Kernel("products.cu", name, (*listed, *epilogue.defines))


def _is_flipped(weight: Buffer) -> bool:
    return weight.strides[-1] != 1


def _as_stored(weight: Buffer) -> Buffer:
    return weight.transposed() if _is_flipped(weight) else weight


def _is_copyable(weight: Buffer) -> bool:
    *outer, inner = _as_stored(weight).strides
    sizes = *outer, *weight.shape[-2:]
    return weight.aligned and inner == 1 and all(size > 0 and size % 8 == 0 for size in sizes)


def _rows(x: Buffer) -> Map:
    """Contiguous rows, which read as zero from any chosen row on.

    TMA gives zeros only past the end of an axis. So the rows' axis is 2^30 long and is
    read at its very end, a second axis moves that end to the chosen row, and a third takes the 2^30
    off again by wrapping the address around 2^64.
    """
    width, most = x.shape[-1], (1 << 31) - (1 << 16)
    return Map(x, (most, most, 1 << 30, width), ((1 << 34) - width, width, width, 1))
