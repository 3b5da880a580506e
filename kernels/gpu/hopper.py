"""The grouped products on ``csrc/products.cu``, for 16-bit values on Hopper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from puremoe.kernels.activations import GATED
from puremoe.kernels.gpu.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.gpu.products import Dispatched, Groups, Rows, Weight
from puremoe.kernels.gpu.program import Buffer, Map, Program

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_TILE, _THREADS, _SHARED_BYTES = 256, 384, 225 << 10
_MOST_PRODUCTS = 5  # In one program.


def fits(p: Program, rows: Sequence[Buffer | None], weights: Sequence[Buffer] = ()) -> bool:
    """Whether this is a Hopper, and it can move these operands in packs of eight values."""
    return (
        p.card.capability == (9, 0)
        and all(x.dtype in _PTX_TYPES and x.aligned and x.shape[-1] % 8 == 0 for x in rows if x)
        and all(map(_is_copyable, weights))
    )


class _Ending(NamedTuple):
    """A struct of ``csrc/endings.cuh``."""

    type: str
    members: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, activation: str, *members: Any) -> "_Ending":
        return cls(
            f"{name}<{GATED.get(activation, activation)},{int(activation in GATED)}>", members
        )


class HopperGroups(Groups):
    """``plan`` is for products that gather, and ``weights`` for ``pull_back``."""

    pulls_back_in_place = True

    def __init__(
        self, *args: Any, plan: Sequence[Buffer] = (), weights: Buffer | None = None
    ) -> None:
        super().__init__(*args)
        p, all_rows = self.program, self.batches * self.rows
        self.claimed, self.launched = p.empty((_MOST_PRODUCTS,), torch.int32), 0
        self.order = p.empty((self.experts,), torch.int32)
        self.token_of_row = p.empty((all_rows,), torch.int32) if plan else None
        self.scales = p.empty((all_rows,), torch.float32) if weights else None
        sources, tokens_and_choices = (plan[1], plan[0].shape[-2:]) if plan else (None, (0, 0))
        p.cuda(
            Kernel("prepare.cu", "prepare"),
            *(cdiv(max(32 * self.experts, all_rows if plan else 0), 256), 256),
            *(self.offsets, sources, weights, self.claimed, self.order, self.token_of_row),
            *(self.scales, _MOST_PRODUCTS, self.experts, self.batches, self.rows),
            *tokens_and_choices,
        )

    def copies_rows(self, width: int, outer: bool) -> bool:
        return width > 4096  # Gathering costs a few percent of a product, and a copy a fixed time.

    def matmul(self, rows: Buffer, weight: Weight) -> Buffer:
        out = self.empty(weight.stacked.shape[-2])
        self._along_rows(rows, weight, out.shape[-1], _Ending("Store", (out,)))
        return out

    def activate(
        self, x: Rows, up: Weight, bias: Buffer | None, pre: Buffer | None, activation: str
    ) -> Buffer:
        hidden = self.empty(up.stacked.shape[-2] // (2 if activation in GATED else 1))
        ending = _Ending.of("Activate", activation, bias, pre, hidden)
        self._along_rows(x, up, hidden.shape[-1], ending)
        return hidden

    def pull_back(
        self, dy: Rows, down: Weight, weights: Buffer, pre: Buffer, d_pre: Buffer, activation: str
    ) -> tuple[Buffer, Buffer]:
        width = down.stacked.shape[-1]
        hidden = self.empty(width)
        shares = self.program.empty((cdiv(width, _TILE), *self.batch, self.rows), weights.dtype)
        members = self.scales, pre, d_pre, hidden, shares, self.batches * self.rows
        self._along_rows(dy, down.transposed(), width, _Ending.of("PullBack", activation, *members))
        return hidden, shares

    def outer(self, a: Rows, b: Rows, keep: int) -> Buffer:
        stacks, shape = math.prod(self.batch[:keep]), (a.shape[-1], b.shape[-1])
        # The first is a bias's gradient. The kernel numbers the result's rows in 32 bits.
        if shape[1] % 8 or stacks * self.experts * (max(shape) + _TILE) >= 1 << 31:
            return super().outer(a, b, keep)
        out = self.program.empty((*self.batch[:keep], self.experts, *shape), self.dtype)
        flipped = isinstance(b, Dispatched)  # Only the left operand can be gathered.
        left, right = (b, a) if flipped else (a, b)
        assert isinstance(right, Buffer)
        tiles = stacks * self.experts * cdiv(shape[0], _TILE) * cdiv(shape[1], _TILE)
        sizes = right.shape[-1], self.batches // stacks, stacks
        ending = _Ending("Store", (out,))
        self._product(left, _rows(right), sizes, tiles, ending, outer=True, flipped=flipped)
        return out

    def _along_rows(self, x: Rows, weight: Weight, width: int, ending: _Ending) -> None:
        stacked = weight.stacked
        stored = _as_stored(stacked)
        tiles = self.most_tiles * cdiv(stacked.shape[-2], _TILE)
        sizes = width, weight.sharers, stacked.shape[0]
        right = Map(stored, stored.shape, stored.strides)
        self._product(x, right, sizes, tiles, ending, outer=False, flipped=stored != stacked)

    def _product(
        self,
        left: Rows,
        right: Map,
        sizes: tuple[int, int, int],
        most_tiles: int,
        ending: _Ending,
        *,
        outer: bool,
        flipped: bool,
    ) -> None:
        """``sizes`` are the ``width, sharers, stacks`` of ``schedule.cuh``'s ``Problem``."""
        tokens = left.tokens if isinstance(left, Dispatched) else None
        defines = {
            "VALUE": C_TYPES[self.dtype],
            "PTX_TYPE": f'"{_PTX_TYPES[self.dtype]}"',
            "OUTER": int(outer),
            "GATHER": int(tokens is not None),
            "FLIPPED": int(flipped),
            "ENDING": ending.type,
        }
        assert self.launched < _MOST_PRODUCTS
        counts = self.launched, self.batches, self.experts, self.rows, left.shape[-1], *sizes
        self.launched += 1
        self.program.cuda(
            Kernel("products.cu", "product", (*(f"{k}={v}" for k, v in defines.items()),)),
            *(2 * min(most_tiles, self.program.card.multiprocessors // 2), _THREADS),
            *(_rows(left) if isinstance(left, Buffer) else right, right),  # Gathering needs no map.
            (self.offsets, self.order, self.claimed, *counts),
            (tokens, self.token_of_row),
            ending.members,
            shared_bytes=_SHARED_BYTES,
        )


def _as_stored(weight: Buffer) -> Buffer:
    return weight if weight.strides[-1] == 1 else weight.transposed()


def _is_copyable(weight: Buffer) -> bool:
    *outer, inner = _as_stored(weight).strides
    sizes = *outer, *weight.shape[-2:]
    return weight.aligned and inner == 1 and all(size > 0 and size % 8 == 0 for size in sizes)


def _rows(x: Buffer) -> Map:
    """Contiguous rows, which read as zero from any chosen row on.

    The copy engine gives zeros only past the end of an axis. So the rows' axis is 2^30 long and is
    read at its very end, a second axis moves that end to the chosen row, and a third takes the 2^30
    off again by wrapping the address around 2^64.
    """
    width, most = x.shape[-1], (1 << 31) - (1 << 16)
    return Map(x, (most, most, 1 << 30, width), ((1 << 34) - width, width, width, 1))
