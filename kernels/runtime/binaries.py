"""Compile a Triton step, and lay out its arguments as the compiled kernel takes them.

Triton's own launcher would redo this on every call, and needs a C compiler.
"""

import re
from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from puremoe.kernels.runtime.program import Buffer, Card, Launch

_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
}
_MULTIPLE_OF_16 = [["tt.divisibility", 16]]

Path = tuple[int, ...]


def fit(step: Launch, card: Card) -> tuple[Any, list[Buffer | int]]:
    """``bind``, with fewer pipeline stages if they would not fit in shared memory."""
    binary, params = bind(step, card.capability)
    stages = step.options.get("num_stages", 1)
    if binary.metadata.shared <= card.shared_bytes or stages == 1:
        return binary, params
    return fit(step._replace(options={**step.options, "num_stages": stages - 1}), card)


def bind(step: Launch, capability: tuple[int, int]) -> tuple[Any, list[Buffer | int]]:
    """The compiled kernel, and a value for each of its parameters."""
    names, constants, multiples, runtime = step.kernel.arg_names, {}, [], []

    def describe(path: Path, arg: Any) -> Any:
        if type(arg) is tuple:
            return tuple(describe((*path, i), member) for i, member in enumerate(arg))
        varies = names[path[0]] in step.kernel.do_not_specialize
        if arg is None or (isinstance(arg, int) and arg == 1 and not varies):
            constants[path] = arg
            return "constexpr"
        runtime.append(arg)
        if isinstance(arg, float):
            return "fp64"
        if arg.aligned if isinstance(arg, Buffer) else (arg % 16 == 0 and not varies):
            multiples.append(path)
        return f"*{_TYPES[arg.dtype]}" if isinstance(arg, Buffer) else f"i{8 * _bytes(arg)}"

    types = [describe((i,), arg) for i, arg in enumerate(step.args)]
    options = dict(step.options)
    for i, name in list(enumerate(names))[len(types) :]:
        constants[i,] = options.pop(name)
    types += ["constexpr"] * (len(names) - len(types))
    recipe = (*types,), (*constants.items(),), (*multiples,), (*options.items(),)
    binary, sizes = _compile(step.kernel, *recipe, capability)

    # Last come two scratch pointers that we never need.
    if [*map(_bytes, runtime), 8, 8] != sizes:
        raise RuntimeError(
            f"Triton {triton.__version__} lays out the parameters of {binary.name} in a way that "
            "this puremoe does not know; upgrade it, or set PUREMOE_BACKEND=reference"
        )
    return binary, [*runtime, 0, 0]


@cache
def _compile(
    kernel: Any,
    types: tuple[Any, ...],
    constants: tuple[tuple[Path, Any], ...],
    multiples: tuple[Path, ...],
    options: tuple[tuple[str, Any], ...],
    capability: tuple[int, int],
) -> tuple[Any, list[int] | None]:
    """The binary, and its parameters' sizes; ``None`` if it needs more than a plain launch."""
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = ASTSource(
        kernel, signature, dict(constants), dict.fromkeys(multiples, _MULTIPLE_OF_16)
    )
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    binary = triton.compile(
        source, target=target, options={"enable_fp_fusion": True, **dict(options)}
    )
    if binary.metadata.global_scratch_size or binary.metadata.profile_scratch_size:
        return binary, None
    header = binary.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    found = re.findall(r"\.param.*? \.[ubsf](\d+) .*?_param_\d+", header)
    return binary, [int(bits) // 8 for bits in found]


def _bytes(arg: Buffer | float) -> int:
    return 8 if isinstance(arg, Buffer | float) or arg >= 1 << 31 else 4
