"""The grouped products on ``csrc/products.cu``, for 16-bit values on Hopper."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import GATED
from puremoe.kernels.gpu import permute, strips
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Weight
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Map, Program

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_TILE, _THREADS, _SHARED_BYTES = 256, 384, 225 << 10
_MOST_PRODUCTS = 5  # In one program.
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
    return matrices * (max(shape) + _TILE) < 1 << 31


class _Problem(NamedTuple):
    """The struct of ``csrc/schedule.cuh``. Only large tiles need its last three members."""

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


class _Epilogue(NamedTuple):
    """A struct of ``csrc/epilogues.cuh``."""

    type: str
    members: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, activation: str, *members: Any) -> "_Epilogue":
        return cls(
            f"{name}<{GATED.get(activation, activation)},{int(activation in GATED)}>", members
        )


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

    def copies_rows(self, width: int, outer: bool) -> bool:
        return width > 4096  # Gathering costs a few percent of a product, and a copy a fixed time.

    def matmul(self, rows: Buffer, weight: Weight, bias: Buffer | None = None) -> Buffer:
        out = self.empty(weight.stacked.shape[-2])
        epilogue = _Epilogue("StoreBiased", (bias, out)) if bias else _Epilogue("Store", (out,))
        self._along_rows(rows, weight, out.shape[-1], epilogue)
        return out

    def activate(
        self, x: Rows, up: Weight, bias: Buffer | None, pre: Buffer | None, activation: str
    ) -> Buffer:
        hidden = self.empty(up.stacked.shape[-2] // (2 if activation in GATED else 1))
        epilogue = _Epilogue.of("Activate", activation, bias, pre, hidden)
        self._along_rows(x, up, hidden.shape[-1], epilogue)
        return hidden

    def pull_back(
        self, dy: Rows, down: Weight, weights: Buffer, pre: Buffer, d_pre: Buffer, activation: str
    ) -> tuple[Buffer, Buffer]:
        width = down.stacked.shape[-1]
        hidden = self.empty(width)
        shares = self.program.empty((cdiv(width, _TILE), *self.batch, self.rows), weights.dtype)
        members = self.lookups.scales, pre, d_pre, hidden, shares, self.batches * self.rows
        self._in_tiles(dy, down.transposed(), width, _Epilogue.of("PullBack", activation, *members))
        return hidden, shares

    def outer(self, a: Rows, b: Rows, keep: int) -> Buffer:
        groups = self.spans.shape[:-1] if self.spans else (*self.batch[:keep], self.experts)
        matrices, shape = math.prod(groups), (a.shape[-1], b.shape[-1])
        if not can_number(matrices, shape):
            assert not self.spans
            return super().outer(a, b, keep)
        out = self.program.empty((*groups, *shape), self.dtype)
        flipped = isinstance(b, Dispatched)  # Only the left operand can be gathered.
        left, right = (b, a) if flipped else (a, b)
        assert isinstance(right, Buffer)
        stacks = matrices // self.experts
        problem = self._problem(left, right.shape[-1], self.batches // stacks, stacks)
        if self.spans:
            # Each span counts as a batch of one group. With rows=0, all index the same rows.
            problem = problem._replace(offsets=self.spans, experts=1, rows=0)
            problem = problem._replace(batches=matrices, stacks=matrices, sharers=1)
        tiles = matrices * cdiv(shape[0], _TILE) * cdiv(shape[1], _TILE)
        epilogue = _Epilogue("Store", (out,))
        self._product(left, _rows(right), problem, tiles, epilogue, outer=True, flipped=flipped)
        return out

    def _along_rows(self, x: Rows, weight: Weight, width: int, epilogue: _Epilogue) -> None:
        is_thin = self.is_thin and weight.stacked == _as_stored(weight.stacked)
        (self._in_strips if is_thin else self._in_tiles)(x, weight, width, epilogue)

    def _in_tiles(self, x: Rows, weight: Weight, width: int, epilogue: _Epilogue) -> None:
        stacked, stored = weight.stacked, _as_stored(weight.stacked)
        problem = self._problem(x, width, weight.sharers, stacked.shape[0])
        tiles = self.most_tiles * cdiv(stacked.shape[-2], _TILE)
        right = Map(stored, stored.shape, stored.strides)
        self._product(x, right, problem, tiles, epilogue, outer=False, flipped=stored != stacked)

    def _in_strips(self, x: Rows, weight: Weight, width: int, epilogue: _Epilogue) -> None:
        stacked, split = weight.stacked, strips.split(x.shape[-1])
        slots = min(self.rows, self.rows // strips.ROWS + self.experts)
        across = cdiv(cdiv(stacked.shape[-2], 16) * split, strips.WARPS)
        rows: tuple[Any, ...] = x, None, 0, 0
        if isinstance(x, Dispatched):
            rows = x.tokens, x.sources, x.tokens.shape[-2], x.choices
        strides = [stride // 8 for stride in stacked.strides[:-1]]
        self.program.cuda(
            self._kernel("thin_product", x, epilogue, outer=False, flipped=False),
            *(self.batches * slots * across, 32 * strips.WARPS),
            (*self._problem(x, width, weight.sharers, stacked.shape[0]),),
            (*rows, stacked, *strides, slots, across, split),
            epilogue.members,
        )

    def _product(
        self,
        left: Rows,
        right: Map,
        problem: _Problem,
        tiles: int,
        epilogue: _Epilogue,
        **form: bool,
    ) -> None:
        """``tiles`` is the most that there can be."""
        claimed, order, token_of_row, _ = self.lookups
        assert self.launched < _MOST_PRODUCTS
        self.program.cuda(
            self._kernel("product", left, epilogue, **form),
            *(2 * min(tiles, self.program.card.multiprocessors // 2), _THREADS),
            *(_rows(left) if isinstance(left, Buffer) else right, right),  # Gathering needs no map.
            (*problem._replace(order=order, claimed=claimed, product=self.launched),),
            (left.tokens if isinstance(left, Dispatched) else None, token_of_row),
            epilogue.members,
            shared_bytes=_SHARED_BYTES,
        )
        self.launched += 1

    def _problem(self, left: Rows, *sizes: Any) -> _Problem:
        return _Problem(self.offsets, self.batches, self.experts, self.rows, left.shape[-1], *sizes)

    def _kernel(
        self, name: str, left: Rows, epilogue: _Epilogue, outer: bool, flipped: bool
    ) -> Kernel:
        defines = {
            "VALUE": C_TYPES[self.dtype],
            "PTX_TYPE": f'"{_PTX_TYPES[self.dtype]}"',
            "OUTER": int(outer),
            "GATHER": int(isinstance(left, Dispatched)),
            "FLIPPED": int(flipped),
            "EPILOGUE": epilogue.type,
        }
        return Kernel("products.cu", name, (*(f"{k}={v}" for k, v in defines.items()),))


def _as_stored(weight: Buffer) -> Buffer:
    return weight if weight.strides[-1] == 1 else weight.transposed()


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
