"""The twins of ``reference.muon``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from puremoe.kernels import newton_schulz
from puremoe.kernels.gpu import symmetric
from puremoe.kernels.multi_tensor import dense
from puremoe.kernels.reference import muon as reference
from puremoe.kernels.runtime.launch import C_TYPES, Kernel, cdiv
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import program

_THREADS, _PACK = 256, 8
_PACKS_A_THREAD, _MOST_CHUNKS = 8, 256  # Each chunk of a matrix reads the sums of all.
# A large matrix of norm 1 has entries too small for float16, so it is stored larger.
_SCALE = 2**15 / newton_schulz.LARGEST


def momentum(
    g: Tensor,
    mu: Tensor,
    factors: Tensor,
    skip: Tensor | None,
    nesterov: bool,
    mean: Tensor,
    ahead: Tensor,
) -> None:
    skip = None if skip is None else skip.contiguous()
    _momentum(dense(g), dense(mu), dense(factors), skip, mean, ahead, nesterov=nesterov)


def orthogonalise(
    x: Tensor, eps: Tensor, coefficients: Sequence[float], dtype: torch.dtype
) -> Tensor:
    result = None
    if dtype == torch.bfloat16 and x.numel():
        result = _orthogonalise(dense(x), dense(eps), coefficients=(*coefficients,))
    return reference.orthogonalise(x, eps, coefficients, dtype) if result is None else result


@program
def _momentum(
    p: Program,
    g: Buffer,
    mu: Buffer,
    factors: Buffer,
    skip: Buffer | None,
    mean: Buffer,
    ahead: Buffer,
    nesterov: bool,
) -> list[Buffer]:
    size = math.prod(g.shape[len(factors.shape) - 1 :])
    moved = g, mu, mean, ahead
    width = 16 // max(x.dtype.itemsize for x in moved)
    width = width if size % width == 0 and all(x.aligned for x in moved) else 1
    types = {"GRAD": g, "STATE": mu, "REAL": factors, "AHEAD": ahead}
    defines = *(f"{name}={C_TYPES[x.dtype]}" for name, x in types.items()), f"WIDTH={width}"
    chunks = cdiv(size // width, _THREADS)
    p.cuda(
        *(Kernel("momentum.cu", "momentum", defines), factors.size // 3 * chunks, _THREADS),
        *(g, mu, factors, skip, mean, ahead, size // width, chunks, nesterov),
    )
    return []


@program
def _orthogonalise(
    p: Program, x: Buffer, eps: Buffer, coefficients: tuple[float, ...]
) -> Buffer | None:
    runs = newton_schulz.in_runs(coefficients)
    if runs is None or not (x.aligned and symmetric.fits(p, x)):
        return None
    stack = _normalised(p, x.view(math.prod(x.shape[:-2]), *x.shape[-2:]), eps)
    products = symmetric.Triangles(p, stack.shape, _SCALE)
    return newton_schulz.in_gram_form(products, stack, runs).view(*x.shape)


def _normalised(p: Program, x: Buffer, eps: Buffer) -> Buffer:
    count, packs = x.shape[0], x.shape[1] * x.shape[2] // _PACK
    chunks = min(cdiv(packs, _THREADS * _PACKS_A_THREAD), _MOST_CHUNKS)
    squares, out = p.empty((count, chunks), torch.float64), p.empty(x.shape, torch.float16)
    rest = {"matrix_squares": (), "normalise": (eps, count // eps.size, _SCALE, out)}
    for name, args in rest.items():
        kernel = Kernel("normalise.cu", name, (f"REAL={C_TYPES[eps.dtype]}",))
        p.cuda(kernel, count * chunks, _THREADS, (x, packs, chunks), squares, *args)
    return out
