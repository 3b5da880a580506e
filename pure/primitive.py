"""The primitive factory: turns a kernel and its rules into an operation for every transform.

``torch.library.custom_op`` and ``torch.autograd.Function`` each give silently wrong derivatives
under some nesting of ``jvp`` and ``torch.compile``. So a primitive is registered as a built-in
operation is: with the dispatcher, and with an autograd kernel that serves one level at a time.
Rules call primitives and torch, never kernels, which is what makes higher orders work.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import islice
from operator import add
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.pure import internals

Operation = Callable[..., Any]
Rule = Callable[..., Any]

_NOT_TENSORS = {int, bool, float, str, tuple, type(None)}  # isinstance is slow to say no.
_LIBRARY = torch.library.Library("puremoe", "FRAGMENT")

# torch.compile's disk cache knows an operation by its name alone, and would go on using the
# derivative rules of an older puremoe. So the name carries a digest of all that a rule can call.
_FOLDERS = Path(__file__).parent, Path(backend.__file__).parent
_SOURCES = [path for folder in _FOLDERS for path in sorted(folder.rglob("*.py"))]
_OVERLOAD = "v" + hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]


class Tally:
    """Stands for True in a vjp rule's ``needs``, where only the sum of squares is wanted.

    A rule that has a cheaper way to that sum sets ``total``, and gives no gradient. Others need
    not know. ``sizes`` collects the numbers of values that the backward passes hold.
    """

    def __init__(self, sizes: list[int]) -> None:
        self.total: Tensor | None = None
        self.sizes = sizes


def needs_of(node: Any) -> Sequence[Any]:
    """An ``autograd.Function``'s ``needs_input_grad``, with any tallies of the running pass."""
    return getattr(node, "_puremoe_needs", None) or node.needs_input_grad


def set_needs(node: Any, needs: Sequence[Any] | None) -> None:
    node._puremoe_needs = needs


def primitive(
    schema: str,
    *,
    kernel: Rule,
    fake: Rule,
    batch: Rule,
    forward: Rule | None = None,
    vjp: Rule | None = None,
    jvp: Rule | None = None,
    unfused: Rule | None = None,
    lends: Sequence[int] = (),
) -> Operation:
    """Define an operation. With no derivative rule, its results are constants.

    Args:
        schema: Its name and signature, in ``torch.library``'s syntax and with no defaults.
        kernel: ``(*args) -> out`` on plain tensors. Results are new and contiguous.
        fake: ``(*args) -> out`` with the right shapes and dtypes, and no data.
        batch: The vmap rule, ``(size, in_dims, *args) -> (out, out_dims)``.
        forward: ``(run, needs, *args) -> (out, residuals)``, used when a gradient may be asked
            for. ``run`` is the operation, and ``needs`` says for which arguments. By default
            the residuals are the arguments.
        vjp: ``(needs, cotangent, *residuals) ->`` gradients for the leading arguments. With
            several results, ``cotangent`` is a tuple that holds ``None`` for the unused ones.
        jvp: ``(tangents, *args) ->`` the result's tangent. An absent tangent is ``None``.
        unfused: The same function written with other primitives and torch. It runs in the
            kernel's place wherever a derivative is wanted for which there is no rule.
        lends: The places of the results that ``jvp`` gets too, after the arguments.

    An operation with lists of tensors may have ``vjp`` and ``unfused``. Its ``needs`` and its
    gradients have lists in the same places.
    """
    name, signature = schema.split("(", 1)
    qualified = f"{name}.{_OVERLOAD}"
    _LIBRARY.define(f"{qualified}({signature}")
    op = getattr(getattr(torch.ops.puremoe, name), _OVERLOAD)
    single, lists = _places(signature, "Tensor", "Tensor?"), _places(signature, "Tensor[]")
    has_derivative = bool(vjp or jvp or unfused)

    def tensors_in(args: Sequence[Any]) -> list[Tensor]:
        tensors = [args[i] for i in single if args[i] is not None]
        for i in lists:
            tensors += args[i]
        return tensors

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not internals.is_ordinary(tensors := tensors_in(args)):
            return op(*args)
        # Each trip through the dispatcher costs as much as a small kernel, and would only do this.
        records = has_derivative and torch.is_grad_enabled() and not internals.is_below_autograd()
        if not (records and any(x.requires_grad for x in tensors)):
            return constant(*args)
        return apply(None, *args) if vjp else differentiate(*args)

    def differentiate(*args: Any) -> Any:
        reverse = torch.is_grad_enabled()
        tensors = tensors_in(args)
        recording = reverse and any(x.requires_grad for x in tensors)
        if unfused and recording and not vjp:
            return unfused(*args)
        if not recording and internals.is_ordinary(tensors):
            return constant(*args)
        # Looking for tangents is slow, and a recording node with a jvp rule needs no telling.
        looks = not (recording and jvp) and internals.in_forward_mode()
        dual = looks and any(map(internals.has_tangent, tensors))
        if unfused and dual and not jvp:
            return unfused(*args)
        if recording or dual:
            with internals.allow_single_level():
                return apply(_Modes(reverse, internals.forward_mode_enabled()), *args)
        with internals.below_autograd():
            return op(*args)

    def constant(*args: Any) -> Any:
        with internals.below_autograd():
            return kernel(*args)

    if vjp and lists:
        apply = _node_with_lists(name, call, constant, vjp, lists)
    else:
        rules = forward or _keep_arguments, vjp, jvp, lends
        apply = _autograd_node(name, call, constant, *rules).apply
    if has_derivative:
        _LIBRARY.impl(qualified, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(qualified, differentiate, "Autograd")
    else:  # One trip through Python instead of two.
        _LIBRARY.impl(qualified, constant, "CompositeExplicitAutograd")
        _LIBRARY.impl(qualified, torch.library.fallthrough_kernel, "Autograd")
    if unfused:  # The older vmap, behind ``is_grads_batched``, loops over single-tensor operations.
        _LIBRARY.impl(qualified, unfused, "Batched")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    _LIBRARY.impl(qualified, internals.vmap_kernel(op, batch, single, lists), "FuncTorchBatched")
    return call


class Unsaved(NamedTuple):
    """What a transpose sees of an operand whose values it does not need."""

    shape: torch.Size
    dtype: torch.dtype


def multilinear(
    schema: str,
    *,
    kernel: Rule,
    fake: Rule,
    batch: Rule,
    transposes: Sequence[Rule],
    squares: Mapping[int, Rule] = MappingProxyType({}),
) -> Operation:
    """Define an operation that is linear in each of its first ``len(transposes)`` arguments.

    ``transposes[i](cotangent, *args)`` is the gradient of argument ``i``, whose values it must not
    use. Forward mode needs no rule: it is the operation itself, applied to each tangent in turn.
    ``squares[i]`` takes the same arguments, and gives a ``Tally``'s total or ``None``.
    """
    arity = len(transposes)

    def forward(run: Rule, needs: Sequence[bool], *args: Any) -> tuple[Any, Sequence[Any]]:
        wanted, saved = sum(needs[:arity]), list(args)
        for i, x in enumerate(args[:arity]):
            if x is not None and wanted == needs[i]:  # No other operand's gradient needs it.
                saved[i] = Unsaved(x.shape, x.dtype)
        return run(*args), saved

    def gradient(i: int, need: Any, cotangent: Tensor, args: Sequence[Any]) -> Tensor | None:
        if need is not True and i in squares:
            need.total = squares[i](cotangent, *args)
            if need.total is not None:
                return None
        return transposes[i](cotangent, *args)

    def vjp(needs: Sequence[Any], cotangent: Tensor, *args: Any) -> Sequence[Tensor | None]:
        return [gradient(i, needs[i], cotangent, args) if needs[i] else None for i in range(arity)]

    def jvp(tangents: Sequence[Tensor | None], *args: Any) -> Tensor:
        present = [(i, t) for i, t in enumerate(tangents[:arity]) if t is not None]
        return reduce(add, (op(*args[:i], t, *args[i + 1 :]) for i, t in present))

    op = primitive(schema, kernel=kernel, fake=fake, batch=batch, forward=forward, vjp=vjp, jvp=jvp)
    return op


def batch_at(x: Any, dim: int | None, size: int, at: int = 0) -> Any:
    """For vmap rules: put the batch axis at ``at``, broadcasting a tensor that has none."""
    if not isinstance(x, Tensor):
        return x
    if dim is not None:
        return x if dim == at else x.movedim(dim, at)
    return x.unsqueeze(at).expand(*x.shape[:at], size, *x.shape[at:])


def fold_batch(
    size: int, in_dims: Sequence[Any], args: Sequence[Any], weights: Mapping[int, int]
) -> tuple[list[Any], int]:
    """Give ``args`` a new batch axis, and say where it went: after those along which weights vary.

    ``weights`` has the position of each argument that a batch may share, and its own axes' number.
    """
    shared = all(in_dims[i] is None for i in weights)
    own = [args[i].ndim - axes for i, axes in weights.items() if args[i] is not None]
    at = own[0] if shared and own else 0
    folded = [
        x if shared and i in weights else batch_at(x, dim, size, at)
        for i, (x, dim) in enumerate(zip(args, in_dims, strict=True))
    ]
    return folded, at


def batch_in_front(op: Callable[[], Operation]) -> Rule:
    """The vmap rule of an operation whose tensors all take the same leading axes.

    ``op`` returns the operation, which does not exist yet when its rule is made.
    """

    def batch(size: int, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        return op()(*(batch_at(x, dim, size) for x, dim in zip(args, in_dims, strict=True))), 0

    return batch


class _Modes(NamedTuple):
    reverse: bool
    forward: bool


def _places(signature: str, *kinds: str) -> list[int]:
    types = [declared.split()[0] for declared in signature.partition(") ->")[0].split(",")]
    return [i for i, kind in enumerate(types) if kind in kinds]


def _split(values: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """Tensors go through autograd's own storage, which checks versions and frees them early."""
    tensors, others = [], list(values)
    for i, x in enumerate(values):
        if type(x) not in _NOT_TENSORS and isinstance(x, Tensor):
            tensors.append(x)
            others[i] = Tensor
    return tensors, others


def _merge(tensors: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if x is Tensor else x for x in others]


def _keep_arguments(run: Rule, needs: Sequence[bool], *args: Any) -> tuple[Any, Sequence[Any]]:
    return run(*args), args


def _node_with_lists(name: str, op: Rule, kernel: Rule, vjp: Rule, lists: Sequence[int]) -> Rule:
    """Autograd does not look into lists, so it is given their lengths and their members."""

    def flat(args: Sequence[Any]) -> list[Any]:
        return [y for i, x in enumerate(args) for y in (x if i in lists else [x])]

    def nested(lengths: Sequence[int | None], values: Sequence[Any]) -> list[Any]:
        rest = iter(values)
        return [next(rest) if n is None else [*islice(rest, n)] for n in lengths]

    def forward(run: Rule, _: Any, lengths: Any, *values: Any) -> tuple[Any, Sequence[Any]]:
        return run(*nested(lengths, values)), (lengths, *values)

    def backward(needs: Sequence[bool], cotangent: Any, lengths: Any, *values: Any) -> list[Any]:
        return [None, *flat(vjp(nested(lengths, needs[1:]), cotangent, *nested(lengths, values)))]

    def apply(modes: _Modes | None, *args: Any) -> Any:
        lengths = [len(x) if i in lists else None for i, x in enumerate(args)]
        return node.apply(modes, (*lengths,), *flat(args))

    node = _autograd_node(name, op, kernel, forward, backward, None, ())
    return apply


def _autograd_node(
    name: str, op: Rule, kernel: Rule, forward: Rule, vjp: Any, jvp: Any, lends: Sequence[int]
) -> Any:
    """Its first argument is the modes to run ``op`` in, or ``None`` if nothing else is watching."""

    def run_forward(ctx: Any, modes: _Modes | None, *args: Any) -> Any:
        needs = ctx.needs_input_grad[1:]
        if modes is None:
            out, residuals = forward(kernel, needs, *args)
        else:  # apply() has switched differentiation off, but outer transforms must see the call.
            with (
                internals.grad_modes(reverse=modes.reverse, forward=modes.forward),
                internals.below_autograd(),
            ):
                out, residuals = forward(op, needs, *args)
        ctx.set_materialize_grads(False)
        tensors, ctx.static_residuals = _split(residuals)
        ctx.save_for_backward(*tensors)
        if jvp and modes:
            tensors, ctx.static_args = _split([*args, *(out[i].detach() for i in lends)])
            ctx.save_for_forward(*tensors)
            ctx.reverse = modes.reverse
        ctx.single = isinstance(out, Tensor)
        return out if ctx.single else tuple(out)

    def run_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = needs_of(ctx)[1:]
        grads: Sequence[Tensor | None] = ()
        if any(g is not None for g in cotangents):
            residuals = _merge(ctx.saved_tensors, ctx.static_residuals)
            grads = vjp(needs, cotangents[0] if ctx.single else cotangents, *residuals)
        return None, *grads, *[None] * (len(needs) - len(grads))

    def run_jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Forward mode stays on, or an outer jvp would silently take this rule for a constant.
        with internals.grad_modes(reverse=ctx.reverse, forward=True):
            primals = [internals.primal(x) for x in ctx.saved_tensors]
            return jvp(tangents, *_merge(primals, ctx.static_args))

    methods: dict[str, Rule] = {"forward": run_forward, "backward": run_backward, "jvp": run_jvp}
    return type(
        name.title().replace("_", ""),
        (internals.SingleLevelFunction,),
        {key: staticmethod(method) for key, method in methods.items()},
    )
