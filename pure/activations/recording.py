"""Noting the elementwise operations that a function performs, on tensors that hold no values.

A function is recorded at every call, since only that shows a constant that has changed. torch's
``make_fx`` listens at the same place, but takes milliseconds.
"""

import inspect
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor

from puremoe.kernels.activations import Code
from puremoe.pure import internals

# Elementwise operations that some versions of torch do not tag as such.
_UNTAGGED = {"celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"}
_UNTAGGED |= {"leaky_relu", "masked_fill", "mish", "softplus", "softshrink", "threshold"}
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf"}
_TESTS |= {f"{kind}_{x}" for kind in ("logical", "bitwise") for x in ("and", "or", "not")}
# These give one value in the shape of their first argument: this one, or else their second.
_FILLS = {"empty_like": 0, "zeros_like": 0, "ones_like": 1, "full_like": None, "fill": None}
_PLAIN = type(None), bool, int, float, str


class UntraceableError(Exception):
    """Its message completes the sentence "the activation runs unfused, because ..."."""


class Probe(Tensor):
    """It has a cell for each part that it spans, or one in all. A cell holds a value's number.

    Views share cells, so that an operation in place reaches all that it would.
    """

    cells: Sequence[list[int]]
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "puremoe: this tensor has no values. It was kept by an activation, which is first "
            "called on a stand-in. To look inside the experts, use expert_fn."
        )

    def data_ptr(self) -> NoReturn:
        raise UntraceableError("it has a kernel of its own")


class _Blind(Probe):
    """For a user's function, which would act on these answers."""

    def _refuse(self) -> NoReturn:
        raise UntraceableError("it asks about autograd")

    requires_grad = grad_fn = is_leaf = property(_refuse)  # type: ignore[assignment]


class Recorder(internals.QuietDispatchMode):
    """While it is active, an operation on its probes becomes a step, and nothing is computed.

    Args:
        like: The dtype and device of the pre-activations.
        width: Of one part.
    """

    kind = Probe

    def __init__(self, like: Tensor, parts: int, width: int) -> None:
        super().__init__()
        self.dtype, self.device, self.parts, self.width = like.dtype, like.device, parts, width
        self.steps: dict[tuple[Any, ...], int] = {}  # A repeated step has the first one's number.

    def probe(self, cells: Sequence[list[int]], dtype: torch.dtype, ndim: int = 2) -> Probe:
        shape = (3, len(cells) * self.width) if ndim else ()
        x = internals.hollow_tensor(self.kind, shape, dtype=dtype, device=self.device)
        x.cells = cells
        return x

    def code(self, results: Sequence[Probe]) -> Code:
        return Code(self.parts, (*self.steps,), (*(x.cells[0][0] for x in results),))

    def step(self, name: str, *args: Any, **keywords: Any) -> Probe:
        probes = [x for x in args if isinstance(x, Probe)]
        spans = {len(x.cells) for x in probes if x.ndim}
        if len(spans) > 1 or not all(type(x) in _PLAIN for x in keywords.values()):
            raise UntraceableError(f"its {name} is not elementwise")
        cells = []
        for part in range(max(spans, default=1)):
            operands = [
                (x.cells[part % len(x.cells)][0],) if isinstance(x, Probe) else x for x in args
            ]
            step = name, (*operands,), (*keywords.items(),)
            cells.append([self.steps.setdefault(step, self.parts + len(self.steps))])
        return self.probe(cells, self._dtype(name, probes, args), 2 * len(spans))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on(op, op.overloadpacket.__name__, args, kwargs or {})

    def on(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        x: Any = args[0] if args else None
        if name in ("zeros", "_efficientzerotensor") and (*x,) in ((), (3, self.width)):
            return self.probe(self._scalar(0, self.dtype).cells, self.dtype, len(x))
        if name in ("scalar_tensor", "lift_fresh"):
            return self._scalar(x, kwargs.get("dtype") or getattr(x, "dtype", self.dtype))
        if not all(isinstance(y, Probe) for y in args if isinstance(y, Tensor)):
            raise UntraceableError("it uses a tensor other than its argument")
        if name in _FILLS:
            value = args[1] if _FILLS[name] is None else _FILLS[name]
            filled = self._scalar(value, kwargs.get("dtype") or x.dtype)
            return self.probe([[*filled.cells[0]] for _ in x.cells], filled.dtype, x.ndim)
        if name in ("view", "expand") and (*args[1],) != x.shape:
            raise UntraceableError(f"its {name} is not elementwise")
        if name in ("view", "expand", "alias", "detach"):
            return self.probe(x.cells, x.dtype, x.ndim)
        if name in ("clone", "_to_copy"):
            return self._copy(x, kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device)
        if name.endswith("_"):
            result = self.on(op, name[:-1], args, kwargs)
            for cell, new in zip(x.cells, result.cells, strict=True):
                cell[0] = new[0]
            return x
        if not all(isinstance(y, (Probe, *_PLAIN)) for y in args):
            raise UntraceableError(f"its {name} is not elementwise")
        return self.compute(op, name, args, kwargs)

    def compute(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.step(name, *args, **kwargs)

    def _scalar(self, value: Any, dtype: torch.dtype) -> Probe:
        if type(value) is Tensor and value.is_cpu and not value.ndim:  # From torch.tensor.
            with internals.on_plain_values():
                value = value.item()
        if type(value) not in (int, float) or not dtype.is_floating_point:
            raise UntraceableError("it makes a tensor that is not one real number")
        return self.probe(self.step("full", value).cells, dtype, 0)

    def _copy(self, x: Probe, dtype: torch.dtype, device: torch.device) -> Probe:
        """The kernels compute in at least float32, so a cast that loses nothing does nothing."""
        is_exact = dtype.is_floating_point and torch.promote_types(dtype, self.dtype) == dtype
        if device != x.device or not (is_exact or dtype == x.dtype):
            raise UntraceableError(f"it converts to {dtype} on {device}")
        source = self.step("as_float", x) if x.dtype == torch.bool != dtype else x
        return self.probe([[*cell] for cell in source.cells], dtype, x.ndim)

    def _dtype(self, name: str, probes: Sequence[Probe], args: Sequence[Any]) -> torch.dtype:
        if name in _TESTS:
            return torch.bool
        if real := {x.dtype for x in probes if x.ndim} - {torch.bool}:
            return real.pop() if len(real) == 1 else torch.promote_types(*[*real][:2])
        is_real = any(type(x) is float or getattr(x, "dtype", None) == self.dtype for x in args)
        if not (is_real or name in ("full", "as_float")):
            raise UntraceableError(f"its {name} gives no real numbers")
        return self.dtype


class Decomposing(Recorder):
    """It has torch rewrite whatever is not among ``known``."""

    known: Container[str] = ()

    def on(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:  # What a decomposition calls has not been through autograd, which does this.
            composed = op.decompose(*args, **kwargs) if name not in self.known else NotImplemented
        return super().on(op, name, args, kwargs) if composed is NotImplemented else composed

    def compute(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in self.known:
            return self.step(name, *args, **kwargs)
        if (rewritten := internals.decomposition(op)) is None:
            raise UntraceableError(f"our kernels have no {name}")
        with self:
            # Its wrappers only choose dtypes, and take a second to import what they need for that.
            return inspect.unwrap(rewritten)(*args, **kwargs)


class _OfUser(Recorder):
    """It also learns where the parts lie, and refuses whatever a list of steps would leave out."""

    kind = _Blind

    def __init__(self, like: Tensor, parts: int, width: int) -> None:
        super().__init__(like, parts, width)
        self.grad_mode = torch.is_grad_enabled()
        self.alternates: set[bool] = set()
        self.made: list[weakref.ref[Probe]] = []
        self.has_detached = False
        self.refusal: str | None = None  # Kept, since the function may catch our error.

    def probe(self, cells: Sequence[list[int]], dtype: torch.dtype, ndim: int = 2) -> Probe:
        self.made.append(weakref.ref(x := super().probe(cells, dtype, ndim)))
        return x

    def on(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if torch.is_grad_enabled() != self.grad_mode or not internals.forward_mode_enabled():
                raise UntraceableError("it has an autograd.Function, or switches autograd")
            if name.endswith("_") and self.has_detached:
                raise UntraceableError("it both detaches and writes in place")
            if name == "detach" and isinstance(args[0], Probe):
                self.has_detached = True
                return self.step(name, *args)
            if name in ("slice", "split", "split_with_sizes") and isinstance(args[0], Probe):
                return self._slice(*args) if name == "slice" else self._split(*args)
            return super().on(op, name, args, kwargs)
        except UntraceableError as error:
            self.refusal = str(error)
            raise

    def compute(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.pointwise not in op.tags and name not in _UNTAGGED:
            raise UntraceableError(f"its {name} is not elementwise")
        return self.step(name, *args, **kwargs)

    def _slice(
        self, x: Probe, axis: int = 0, start: Any = None, end: Any = None, by: int = 1
    ) -> Any:
        taken, width = range(x.shape[axis])[start:end:by], self.width
        if len(taken) == x.shape[axis]:
            return self.probe(x.cells, x.dtype)
        halves = range(width), range(width, 2 * width)
        choices = [*halves, range(0, 2 * width, 2), range(1, 2 * width, 2)]
        if axis % 2 == 0 or len(x.cells) != 2 or taken not in choices:
            raise UntraceableError("it takes columns other than a half or every second one")
        alternates, part = divmod(choices.index(taken), 2)
        self.alternates.add(bool(alternates))
        return self.probe([x.cells[part]], x.dtype)

    def _split(self, x: Probe, sizes: Any, axis: int = 0) -> list[Probe]:
        length = x.shape[axis]
        starts = range(0, length, sizes) if type(sizes) is int else accumulate([0, *sizes[:-1]])
        return [self._slice(x, axis, *span) for span in pairwise([*starts, length])]


def record(f: Callable[[Tensor], Any], like: Tensor, parts: int, width: int) -> tuple[bool, Code]:
    """Whether the parts alternate, and the calls that give the hidden unit.

    ``f`` takes pre-activations of the dtype and device of ``like``, and gives ``width`` columns.
    """
    if parts > 2:
        raise UntraceableError("it has more than two parts")
    grad_mode = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),  # Within it, composite operations would arrive whole.
        internals.outside_function_modes(),
        internals.outside_transforms(),
        internals.grad_modes(reverse=grad_mode, forward=True),
    ):
        recorder = _OfUser(like, parts, width)
        try:
            with recorder:
                hidden = f(recorder.probe([[part] for part in range(parts)], like.dtype))
        except Exception as error:  # If it is the function's own fault, the real call will show it.
            raise UntraceableError(recorder.refusal or str(error)) from None
    if recorder.refusal:
        raise UntraceableError(recorder.refusal)
    is_unit = isinstance(hidden, Probe) and hidden.shape == (3, width)
    if not (is_unit and hidden.dtype.is_floating_point) or len(recorder.alternates) > 1:
        raise UntraceableError("it does not give one real number for each hidden unit")
    code = recorder.code([hidden])
    del hidden
    if any(x() is not None for x in recorder.made):
        raise UntraceableError("it keeps a tensor for later")
    return any(recorder.alternates), code
