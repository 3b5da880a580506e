"""The fused experts; the twin of ``reference.experts``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels import spent
from puremoe.kernels.gpu import merging, operands
from puremoe.kernels.gpu.passes import Operands, Options, Wanted
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.matmul import no_squares
from puremoe.kernels.runtime.program import Buffer, Program
from puremoe.kernels.runtime.runner import contiguous, program


def forward(a: Experts) -> Sequence[Tensor]:
    if a.sources.numel() == 0:
        pre = a.x.new_empty((*a.sources.shape, a.up.shape[-2] if a.save else 0))
        return a.x.new_zeros((*a.x.shape[:-1], a.down.shape[-2])), pre
    tensors, options = ready(a, transposed=False)
    return (*_forward(*tensors, options=options, save=a.save),)


def backward(b: Backward) -> list[Tensor]:
    a = b.of
    if a.sources.numel() == 0:
        return no_gradients(a, b.keep, b.needs)
    tensors, options = ready(a, transposed=True)
    wanted = Wanted._make((*b.needs, b.keep, spent.claim(b.pre), *[False] * 4))
    return _backward(*contiguous(b.d_y, b.pre), *tensors, options=options, wanted=wanted)


def no_gradients(a: Experts, keep: int, needs: Sequence[int]) -> list[Tensor]:
    kept, own = a.x.shape[:keep], a.up.ndim - 3
    return [
        no_squares(a.offsets)
        if needs[i] == SQUARES
        else x.new_zeros(x.shape if i < 2 else (*kept, *x.shape[own:]))
        for i, x in enumerate(a[:6])
        if needs[i] and x is not None
    ]


@program
def _forward(p: Program, *given: Any, options: Options, save: bool) -> list[Buffer]:
    return merging.forward(p, Operands(*given), options, save)


@program
def _backward(
    p: Program, dy: Buffer, pre: Buffer, *given: Any, options: Options, wanted: Wanted
) -> list[Buffer]:
    return merging.backward(p, Operands(*given), options, dy, pre, wanted)


def ready(a: Experts, transposed: bool) -> tuple[Sequence[Any], Options]:
    batch = a.x.shape[:-2]
    up, up_sharers = operands.stack(a.up, batch, transposed=transposed)
    down, down_sharers = operands.stack(a.down, batch, transposed=transposed)
    up_bias, down_bias = for_each_group(a.up_bias, batch), for_each_group(a.down_bias, batch)
    x, weights, *plan = contiguous(a.x, a.weights, a.targets, a.sources, a.offsets)
    options = Options(a.activation, up_sharers, down_sharers, operands.precision(x))
    return (x, weights, up, up_bias, down, down_bias, *plan), options


def for_each_group(bias: Tensor | None, batch: Sequence[int]) -> Tensor | None:
    if bias is not None and bias.ndim < len(batch) + 2:
        shared = [1] * (len(batch) + 2 - bias.ndim)
        bias = bias.reshape(*bias.shape[:-2], *shared, *bias.shape[-2:]).expand(*batch, -1, -1)
    return None if bias is None else bias.contiguous()
