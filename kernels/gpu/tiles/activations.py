"""An activation's formula as a Triton function, and the loading and storing of its parts."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra import libdevice

from puremoe.kernels.activations import Code
from puremoe.kernels.gpu.tiles.blocks import load, store

_STEPS = {
    "number": "tl.full(v0.shape, {0}, v0.dtype)",
    "constant": "tl.full(v0.shape, constants[{0}], v0.dtype)",
    "neg": "-v{0}",
    "pow": "libdevice.pow(v{0}, v{1})",
    "maximum": "tl.where((v{0} > v{1}) | (v{0} != v{0}), v{0}, v{1})",
    "minimum": "tl.where((v{0} < v{1}) | (v{0} != v{0}), v{0}, v{1})",
    "where": "tl.where(v{0} != 0, v{1}, v{2})",
    **{x: f"tl.{x}(v{{0}})" for x in ("exp", "log", "sqrt", "erf", "sin", "cos", "floor")},
    **{x: f"libdevice.{x}(v{{0}})" for x in ("expm1", "log1p", "tanh")},
    **{x: f"v{{0}} {y} v{{1}}" for x, y in zip(("add", "sub", "mul", "div"), "+-*/", strict=True)},
    **{
        x: f"(v{{0}} {y} v{{1}}).to(v0.dtype)" for x, y in (("lt", "<"), ("le", "<="), ("eq", "=="))
    },
}


@lru_cache(256)
def as_function(formula: Code) -> Any:
    """``(parts, constants) -> results``, all tuples. Triton compiles nothing but source text."""
    values = [f"parts[{i}]" for i in range(formula.parts)]
    values += [_STEPS[name].format(*operands) for name, *operands in formula.steps]
    body = "".join(f"    v{i} = {value}\n" for i, value in enumerate(values))
    body += f"    return ({''.join(f'v{i}, ' for i in formula.results)})\n"
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}(parts, constants):\n{body}", f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def neighbours(block: tensor) -> tl.tuple:
    """The even and the odd columns."""
    return block.reshape(block.shape[0], block.shape[1] // 2, 2).split()


@triton.jit
def load_parts(
    pre: tensor, at: tl.tuple, N: constexpr, PARTS: constexpr, ALTERNATES: constexpr
) -> tl.tuple:
    """Those of ``N`` units, widened. ``at`` has the rows, the live ones, the first unit and all."""
    rows, live, n, width = at
    dtype: constexpr = tl.float64 if pre.dtype.element_ty == tl.float64 else tl.float32
    if ALTERNATES:
        columns = 2 * n + tl.arange(0, 2 * N)
        parts = neighbours(load(pre, 2 * width, rows, live, columns, 2 * width).to(dtype))
    else:
        parts, columns = (), n + tl.arange(0, N)
        for i in tl.static_range(PARTS):
            parts += (load(pre + i * width, PARTS * width, rows, live, columns, width).to(dtype),)
    return parts


@triton.jit
def store_parts(pre: tensor, at: tl.tuple, parts: tl.tuple, ALTERNATES: constexpr) -> None:
    rows, live, n, width = at
    N: constexpr = parts[0].shape[1]
    if ALTERNATES:
        columns = 2 * n + tl.arange(0, 2 * N)
        store(pre, 2 * width, rows, live, columns, 2 * width, tl.interleave(parts[0], parts[1]))
    else:
        columns = n + tl.arange(0, N)
        for i in tl.static_range(len(parts)):
            store(pre + i * width, len(parts) * width, rows, live, columns, width, parts[i])
