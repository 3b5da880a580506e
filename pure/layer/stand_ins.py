"""Making, checking and undoing the stand-ins for an expert weight."""

import math
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import FLOATS, cast, wide
from puremoe.kernels.reference import packing
from puremoe.pure import keys, tree
from puremoe.pure.assertion import provided
from puremoe.pure.checks import Checker
from puremoe.pure.ops.linear import matmul
from puremoe.pure.ops.packed import pack_p, unpack_p
from puremoe.pure.tree import Tree
from puremoe.pure.weights import PACKED, Adapted, Mxfp4, Packed, Weight, format_of, is_stand_in


def quantize(weight: Tensor, format: str) -> Packed:
    """Round a weight to fewer bits. It stays so in the layer's forward and backward pass.

    Args:
        weight: ``[..., out, in]``, with finite values.
        format: ``"fp8"``, with a float32 scale for each block of 128 by 128; ``"mxfp4"``, with a
            power of two for every 32 values of a row; or ``"int4"``, with a scale for every 32.

    Returns:
        A pytree that stands where ``params["experts"]["up"]`` or ``["down"]`` does. It is a
        constant to every derivative, and the optimizers leave it alone.

    >>> dequantize(quantize(torch.linspace(0, 6, 32)[None], "mxfp4"))[0, ::6].tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0, 6.0]
    """
    check = Checker("quantize")
    check.one_of("format", format, PACKED)
    _check_matrices(check, "weight", weight)
    block = packing.FORMATS[format].block
    if format != "fp8" and weight.shape[-1] % block[1]:
        raise check.fail(
            f"weight has width {weight.shape[-1]}, but {format} needs a multiple of 32"
        )
    weight = weight.detach()
    dtype = {"fp8": torch.float32, "mxfp4": torch.uint8, "int4": weight.dtype}[format]
    grid = packing.grid_of_scales(weight, format, block, dtype)
    grid = provided(grid, weight.isfinite().all(), "quantize: weight has an infinity or NaN")
    scales = scales_by_row(grid, block, weight.shape)
    return PACKED[format](pack_p(weight, scales, format), scales)


def dequantize(packed: Packed, dtype: torch.dtype | None = None) -> Tensor:
    """The weight that ``packed`` stands for.

    Args:
        dtype: By default that of its scales, or for MXFP4 bfloat16, which holds it exactly.
    """
    check = Checker("dequantize")
    if not is_stand_in(packed) or isinstance(packed, Adapted):
        raise TypeError(f"dequantize: packed is a {type(packed).__name__}; pass what quantize gave")
    check.optional_dtype("dtype", dtype)
    shape_of(check, "packed", packed)
    return unpack_p(packed[0], packed.scales.detach(), format_of(packed), dtype or _dtype(packed))


def lora(
    key: Tensor, weight: Tensor | Packed, rank: int, *, dtype: torch.dtype | None = None
) -> Adapted:
    """Give each expert's matrix a low-rank adapter: it stands for ``weight + b @ a``.

    ``a [E, rank, in]`` is normal with variance ``1 / in``, and ``b [E, out, rank]`` is zero. The
    base is not copied, gets no gradient, and has no state in an optimizer.

    Args:
        dtype: The adapter's. By default, that of ``weight`` or of its ``dequantize``.

    >>> adapted = lora(key(0), torch.ones(4, 8, 6), rank=2)
    >>> adapted.a.shape, torch.equal(merge_lora(adapted), adapted.base)
    (torch.Size([4, 2, 6]), True)
    """
    check = Checker("lora")
    keys.check_key("lora", key)
    check.count("rank", rank)
    if isinstance(weight, Adapted):
        raise check.fail("weight has an adapter already; call merge_lora first")
    check.optional_dtype("dtype", dtype)
    *stack, height, width = shape_of(check, "weight", weight)
    device, dtype = tree.leaves(weight)[0].device, dtype or _dtype(weight)
    a = keys.fan_in_normal(key.to(device), (*stack, rank, width), dtype)
    return Adapted(weight, a, a.new_zeros((*stack, height, rank)))


def merge_lora(params: Tree) -> Tree:
    """``params``, with a plain tensor in the place of each adapted weight.

    It has the dtype of a plain base, or over a packed one that of the adapter.
    """

    def merged(x: Any) -> Any:
        if not isinstance(x, Adapted):
            return x
        shape_of(Checker("merge_lora"), "an adapted weight", x)
        dtype = x.base.dtype if isinstance(x.base, Tensor) else x.b.dtype
        exact = wide(dtype, x.a.dtype, x.b.dtype)
        base = x.base.detach() if isinstance(x.base, Tensor) else dequantize(x.base, exact)
        return cast(base + matmul(cast(x.b, exact), cast(x.a, exact)), dtype)

    return tree.map(merged, params, is_leaf=is_stand_in)


def scales_by_row(grid: Tensor, block: tuple[int, int], shape: Any) -> Tensor:
    """From a scale for each block, of which the last may be cropped, to one for each equal run."""
    run = math.gcd(shape[-1], block[1])
    rows = grid.repeat_interleave(block[0], -2)[..., : shape[-2], :]
    return rows.repeat_interleave(block[1] // run, -1)[..., : shape[-1] // run].contiguous()


def shape_of(check: Checker, name: str, weight: Any) -> tuple[int, ...]:
    """That of the matrices that ``weight`` stands for, once its leaves are found to agree."""
    if not is_stand_in(weight):
        _check_matrices(check, name, weight)
        return tuple(weight.shape)
    if isinstance(weight, Adapted):
        *stack, height, width = shape = shape_of(check, f"{name}.base", weight.base)
        check.floating(f"{name}.a", weight.a, (*stack, "rank", width))
        check.floating(f"{name}.b", weight.b, (*stack, height, weight.a.shape[-2]))
        return shape
    codes, scales = weight
    check.tensor(f"{name}'s codes", codes)
    check.tensor(f"{name}.scales", scales, (*codes.shape[:-1], "runs"))
    shape = packing.unpacked_shape(codes, format_of(weight))
    kinds = [torch.uint8] if isinstance(weight, Mxfp4) else FLOATS
    if codes.dtype != torch.uint8 or scales.dtype not in kinds:
        raise check.fail(
            f"{name} has codes of {codes.dtype} and scales of {scales.dtype}. Has it been cast? "
            "A packed weight serves any dtype as it is."
        )
    if not scales.shape[-1] or shape[-1] % scales.shape[-1]:
        raise check.fail(f"{name} has {scales.shape[-1]} scales for each row of {shape[-1]}")
    return shape


def check_stand_in(check: Checker, name: str, weight: Weight, shape: Any, x: Tensor) -> None:
    if (found := shape_of(check, name, weight)) != shape:
        raise check.fail(f"{name} stands for the shape {list(found)}, but must be {list(shape)}")
    for leaf in tree.leaves(weight):
        check.same_device(name, leaf, "x", x)


def _check_matrices(check: Checker, name: str, weight: Any) -> None:
    check.floating(name, weight)
    if weight.ndim < 2 or 0 in weight.shape[-2:]:
        raise check.fail(f"{name} has shape {list(weight.shape)}, but must be [..., out, in]")


def _dtype(weight: Any) -> torch.dtype:
    if isinstance(weight, Tensor):
        return weight.dtype
    return torch.bfloat16 if isinstance(weight, Mxfp4) else weight.scales.dtype
