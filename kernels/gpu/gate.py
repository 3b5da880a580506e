"""The steps of a program that multiply by a small gate; the twins of ``kernels.dense``."""

import torch

from puremoe.kernels.gpu import permute, strips
from puremoe.kernels.runtime.launch import cdiv
from puremoe.kernels.runtime.program import Buffer, Program


def fits(x: Buffer, gate: Buffer) -> bool:
    """Whether ``gate.cuh`` takes these, and the product is too small to repay a cuBLAS call."""
    return (
        x.dtype == gate.dtype
        and all(len(each.shape) == 2 and each.is_contiguous for each in (x, gate))
        and permute.pack_of(x) == permute.pack_of(gate) == 8
        and 0 < x.size * max(gate.shape[0], 16) <= 1 << 26
    )


def emit_logits(p: Program, x: Buffer, gate: Buffer) -> Buffer:
    (tokens, dim), experts = x.shape, gate.shape[0]
    logits, split = p.empty((tokens, experts), torch.float32), strips.split(dim)
    warps = cdiv(tokens, strips.ROWS) * cdiv(experts, 16) * split
    grid = cdiv(warps, strips.WARPS), 32 * strips.WARPS
    _launch(p, "gate_logits", grid, x, experts, x, gate, logits, split)
    return logits


def emit_input_gradient(
    p: Program, g: Buffer, gate: Buffer, addend: Buffer | None, dx: Buffer
) -> None:
    grid = cdiv(dx.size // 8, 256), 256
    _launch(p, "gate_input_gradient", grid, dx, gate.shape[0], g, gate, addend, dx)


def emit_gradient(p: Program, g: Buffer, x: Buffer) -> Buffer:
    (tokens, dim), experts = x.shape, g.shape[1]
    d_gate = p.empty((experts, dim), x.dtype)
    grid = cdiv(experts, 4) * cdiv(dim, 16), 32 * min(16, cdiv(tokens, 128))
    _launch(p, "gate_gradient", grid, x, experts, g, x, d_gate)
    return d_gate


def _launch(
    p: Program, name: str, grid: tuple[int, int], x: Buffer, experts: int, *args: object
) -> None:
    """Each kernel starts with the sizes of the gate for tokens like ``x``."""
    tokens, dim = x.shape
    p.cuda(permute.kernel(name, x.dtype, 8), *grid, (tokens, experts, dim // 8), *args)
