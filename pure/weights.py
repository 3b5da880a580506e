"""Pytrees that stand for an expert weight ``[E, out, in]``: packed in fewer bits, or adapted."""

from typing import Any, NamedTuple

from torch import Tensor

from puremoe.pure import tree
from puremoe.pure.tree import Tree


# Their fields have different names, so that a checkpoint of one never loads as another. Each row
# has scales for runs of one length, so that any even cut of both leaves is a cut of the weight.
class Fp8(NamedTuple):
    """From ``quantize``: a byte for each value, and ``scales [E, out, runs]``."""

    e4m3: Tensor
    scales: Tensor


class Mxfp4(NamedTuple):
    """From ``quantize``: a byte for two values, and the scales' exponents plus 127."""

    e2m1: Tensor
    scales: Tensor


class Int4(NamedTuple):
    """From ``quantize``: a byte for two integers, each plus 8, and ``scales [E, out, runs]``."""

    nibbles: Tensor
    scales: Tensor


Packed = Fp8 | Mxfp4 | Int4
PACKED: dict[str, Any] = {"fp8": Fp8, "mxfp4": Mxfp4, "int4": Int4}


class Adapted(NamedTuple):
    """From ``lora``: it stands for ``base + b @ a``, of which only ``a`` and ``b`` are trained."""

    base: Tensor | Packed
    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]


Weight = Tensor | Packed | Adapted
STAND_INS = Fp8, Mxfp4, Int4, Adapted


def is_stand_in(x: Any) -> bool:
    return type(x) in STAND_INS


def format_of(packed: Any) -> str:
    return type(packed).__name__.lower()


def fixed_leaves(values: Tree) -> list[bool]:
    """For each leaf, whether it is packed or lies in a base, and so is never trained."""
    flags = []
    for x in tree.leaves(values, is_leaf=is_stand_in):
        if type(x) is Adapted:
            flags += [True] * len(tree.leaves(x.base)) + [False] * len(tree.leaves(x[1:]))
        else:
            flags += [True] * len(tree.leaves(x)) if is_stand_in(x) else [False]
    return flags
