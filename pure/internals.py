"""All our uses of torch's private API, so that a new torch breaks one file, at import."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce, wraps
from itertools import repeat, takewhile
from operator import attrgetter, or_
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from puremoe.kernels.precision import is_differentiable

F = TypeVar("F", bound=Callable[..., Any])


def _require(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"puremoe needs torch.{path}, which torch {torch.__version__} does not have. "
            "Install a torch from 2.11 to 2.16, or a newer puremoe."
        ) from None


# An autograd.Function that acts on one transform's level, as a built-in operation's rule does.
SingleLevelFunction = _require("autograd.function._SingleLevelFunction")
allow_single_level = _require("_functorch.utils.enable_single_level_autograd_function")
below_autograd = _require("_C._AutoDispatchBelowAutograd")
transforms_active: Callable[[], bool] = _require("_C._are_functorch_transforms_active")
forward_mode_enabled: Callable[[], bool] = _require("_C._is_fwd_grad_enabled")
keeps_graph: Callable[[], bool] = _require("_C._autograd._get_current_graph_task_keep_graph")
dispatch_modes: Callable[[], int] = _require("_C._len_torch_dispatch_stack")
copy_each: Callable[[list[Tensor], list[Tensor]], Any] = _require("_foreach_copy_")
assert_on_device: Callable[[Tensor, str], None] = _require("_assert_async")
# Zeros that take no memory, as autograd's own rules make them.
hollow_zeros: Callable[..., Tensor] = _require("_efficientzerotensor")
as_plain_tensors = _require("_C.DisableTorchFunctionSubclass")
register_node = _require("utils._pytree.register_pytree_node")
DispatchMode: Any = _require("utils._python_dispatch.TorchDispatchMode")
TORCH_NODES: dict[type, Any] = _require("utils._pytree.SUPPORTED_NODES")
register_named_tuple: Callable[..., None] = _require("utils._pytree._register_namedtuple")

_set_forward_mode = _require("_C._set_fwd_grad_enabled")
_set_reverse_mode = _require("_C._set_grad_enabled")
_unpack_dual = _require("_unpack_dual")


@contextmanager
def grad_modes(*, reverse: bool, forward: bool) -> Iterator[None]:
    """Switch the two modes of differentiation on or off."""
    before = torch.is_grad_enabled(), forward_mode_enabled()
    _set_reverse_mode(reverse)
    _set_forward_mode(forward)
    try:
        yield
    finally:
        _set_reverse_mode(before[0])
        _set_forward_mode(before[1])


def in_function_forward() -> bool:
    """Unlike no_grad, the forward pass of an autograd.Function switches forward mode off too."""
    return not (forward_mode_enabled() or torch.is_inference_mode_enabled() or transforms_active())


def _mode(name: str) -> bool:
    if name != "in_function_forward":
        raise AttributeError(name)
    return in_function_forward()


# Dynamo has no guard on forward mode, but does read a module's attribute anew at every call.
modes: Any = ModuleType("modes")
modes.__getattr__ = _mode


_keys_of = _require("_C._dispatch_keys")
_bits_of = _require("_C.DispatchKeySet.raw_repr")
_included = _require("_C._dispatch_tls_local_include_set")
_has_torch_function = _require("_C._has_torch_function")
is_below_autograd: Callable[[], bool] = partial(
    _require("_C._dispatch_tls_is_dispatch_key_excluded"),
    _require("_C.DispatchKey.AutogradFunctionality"),
)
_ORDINARY = "CPU CUDA AutogradCPU AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL = ~reduce(
    or_, [_require("_C.DispatchKeySet")(_require(f"_C.DispatchKey.{x}")) for x in _ORDINARY.split()]
).raw_repr()


def is_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether only reverse-mode autograd lies between an operation on these and its kernel."""
    if _bits_of(_included()) & _UNUSUAL or in_forward_mode() or _has_torch_function(tensors):
        return False
    return not reduce(or_, map(_bits_of, map(_keys_of, tensors)), 0) & _UNUSUAL


def primal(x: Tensor) -> Tensor:
    """``x`` without its tangent at the current level; outer transforms keep theirs."""
    return _unpack_dual(x, 0)[0]


def has_tangent(x: Tensor) -> bool:
    """Whether forward mode is tracking ``x`` at the current level."""
    return is_differentiable(x) and _unpack_dual(x, 0)[1] is not None


def run_while_tracing(f: F) -> F:
    """``torch.compiler.assume_constant_result``, without the second it takes to import Dynamo."""
    f._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return f


@run_while_tracing
def trace_constant_dicts() -> None:
    """Stop Dynamo from running optree's own code on a dict with no tensor, and failing."""
    polyfills = sys.modules.get("torch._dynamo.polyfills.pytree")
    for name in "dict_flatten", "dict_unflatten":
        if polyfill := getattr(polyfills, name, None):
            polyfill.__torch_dynamo_can_constant_fold_through__ = False


_unwrap_batched = _require("_C._functorch._unwrap_batched")
_add_batch_dim = _require("_C._functorch._add_batch_dim")
_innermost = _require("_C._functorch.peek_interpreter_stack")
_VmapLevel = _require("_C._functorch.CVmapInterpreterPtr")
_Without = _require("_C._ExcludeDispatchKeyGuard")
_BATCHED = _require("_C.DispatchKeySet")(_require("_C.DispatchKey.FuncTorchBatched"))


def vmap_kernel(
    op: Callable[..., Any], rule: Callable[..., Any], single: Sequence[int], lists: Sequence[int]
) -> Callable[..., Any]:
    """The ``FuncTorchBatched`` kernel for a rule ``(size, in_dims, *args) -> (out, out_dims)``.

    ``single`` and ``lists`` are the places of the tensors, and of the lists of them.
    ``torch.library.register_vmap`` makes the same, but treats the arguments as pytrees, which takes
    a third of the host's time for per-example gradients.
    """

    def kernel(*args: Any) -> Any:
        innermost = _innermost()  # A _VmapLevel points into it, and does not keep it alive.
        level, values, is_mapped = innermost.level(), [*args], False
        in_dims: list[Any] = [None] * len(args)
        for i in single:
            if args[i] is not None:
                values[i], in_dims[i] = _unwrap_batched(args[i], level)
                is_mapped |= in_dims[i] is not None
        for i in lists:
            pairs = [*map(_unwrap_batched, args[i], repeat(level))]
            values[i], in_dims[i] = [x for x, _ in pairs], [dim for _, dim in pairs]
            is_mapped |= in_dims[i].count(None) < len(pairs)
        with _Without(_BATCHED):
            if not is_mapped:
                return op(*args)
            out, out_dims = rule(_VmapLevel(innermost).batchSize(), in_dims, *values)
        return _wrap(out, out_dims, level)

    return kernel


def _wrap(out: Any, dims: Any, level: int) -> Any:
    if isinstance(out, Tensor):
        return out if dims is None else _add_batch_dim(out, dims, level)
    each = dims if isinstance(dims, (tuple, list)) else [dims] * len(out)
    return type(out)([_wrap(y, dim, level) for y, dim in zip(out, each, strict=True)])


# torch.func keeps a stack with a level for each running transform, and wraps a tensor once for
# each level that knows of it. The functions below are for eager mode only.

wrap_for_grad: Callable[[Tensor, int], Tensor] = _require("_C._functorch._wrap_for_grad")
unwrap_for_grad: Callable[[Tensor, int], Tensor] = _require("_C._functorch._unwrap_for_grad")
# ``vmap(f, in_dims, size, randomness)`` that returns ``(out, out_dims)`` and broadcasts nothing.
vmap_with_dims = _require("_functorch.vmap.restore_vmap")

outside_transforms = _require("_C._DisableFuncTorch")  # Or they would wrap even a new tensor.

_enter_grad = _require("_C._functorch._grad_increment_nesting")
_exit_grad = _require("_C._functorch._grad_decrement_nesting")
_allow_tracking = _require("_C._functorch.set_inplace_requires_grad_allowed")
_tracking_allowed = _require("_C._functorch.get_inplace_requires_grad_allowed")
_is_wrapped = _require("_C._functorch.is_functorch_wrapped_tensor")
_is_batched = _require("_C._functorch.is_batchedtensor")
_unwrap = _require("_C._functorch.get_unwrapped")
_batch_axis = _require("_C._functorch.maybe_get_bdim")
level_of = _require("_C._functorch.maybe_get_level")
_interpreters = _require("_C._functorch.get_interpreter_stack")
_pop_level = _require("_C._functorch.pop_dynamic_layer_stack")
_push_level = _require("_C._functorch.push_dynamic_layer_stack")
_GRAD = _require("_C._functorch.TransformType.Grad")
_JVP = _require("_C._functorch.TransformType.Jvp")
_GradLevel = _require("_C._functorch.CGradInterpreterPtr")
_FUNCTIONALIZE = _require("_C._functorch.TransformType.Functionalize")
_require("autograd.forward_ad._current_level")
_ENDED = -2  # The level of a wrapper whose transform has returned.


@contextmanager
def grad_level() -> Iterator[int]:
    """Open a level of reverse mode, as ``torch.func.grad`` does."""
    level = _enter_grad()
    try:
        yield level
    finally:
        _exit_grad()


def track(tensors: Sequence[Tensor]) -> None:
    """``requires_grad_()``, which a transform otherwise forbids."""
    before = _tracking_allowed()
    _allow_tracking(True)
    try:
        for x in tensors:
            x.requires_grad_()
    finally:
        _allow_tracking(before)


def wrappings(x: Tensor) -> Iterator[Tensor]:
    """``x`` as each running transform sees it, innermost first, and last as autograd does."""
    while _is_wrapped(x):
        if level_of(x) != _ENDED:
            yield x
        x = _unwrap(x)
    yield x


def without_ended(x: Any) -> Any:
    """``x`` without the wrappers of finished transforms. Torch sheds only one at a time."""
    while isinstance(x, Tensor) and _is_wrapped(x) and level_of(x) == _ENDED:
        x = _unwrap(x)
    return x


def is_recorded(x: Tensor) -> bool:
    """Whether reverse mode tracks ``x`` at any level; ``requires_grad`` speaks for only one."""
    return any(seen.requires_grad for seen in wrappings(x)) if _is_wrapped(x) else x.requires_grad


def was_recorded(x: Tensor) -> bool:
    """``is_recorded``, counting the transforms that have returned."""
    return x.requires_grad or (_is_wrapped(x) and was_recorded(_unwrap(x)))


def was_tracked(x: Tensor) -> bool:
    """Whether ``x`` may have had a derivative in either mode."""
    return is_differentiable(x) and (_is_wrapped(x) or x.requires_grad)


def is_recorded_outside(x: Tensor) -> bool:
    """Whether a gradient will itself be differentiated. ``torch.func`` records every one."""
    return is_recorded(_unwrap(x)) if _is_wrapped(x) and not _is_batched(x) else is_recorded(x)


def may_be_recorded(x: Tensor) -> bool:
    """``is_recorded``; or it may have a tangent, and then only that may be."""
    if is_recorded(x):
        return True
    if not (in_forward_mode() and is_differentiable(x)):
        return False
    if not transforms_active():
        return has_tangent(x)
    # The tangents of a plain dual_level may lie at any level.
    forward = jvp_levels()
    return not forward or any(level_of(y) in forward for y in wrappings(x))


def stage(x: Tensor) -> tuple[int, ...]:
    """It changes when autograd starts to track ``x``, and when a transform starts or ends."""
    return len(_interpreters() or ()), *[y.requires_grad for y in wrappings(x)]


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def has_hook(x: Tensor, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in (x._backward_hooks or {}).values())


def has_values(x: Tensor) -> bool:
    """Whether ``x`` is dense, and neither a tracer's nor of another subclass."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_plain and not x.is_meta


@contextmanager
def on_plain_values() -> Iterator[None]:
    """Compute out of the sight of transforms and tracers."""
    with outside_transforms(), _require("utils._python_dispatch._disable_current_modes")():
        yield


def fills_storage(x: Tensor) -> bool:
    """Whether ``x`` covers all the memory that it lies in."""
    x = unwrapped(x)
    return x.nbytes == x.untyped_storage().nbytes() and 0 not in x.stride()


def mapped_levels(x: Tensor) -> list[int]:
    """Those of the ``vmap`` calls that run over ``x``."""
    found = []
    while _is_wrapped(x):
        if _is_batched(x):
            found.append(level_of(x))
        x = _unwrap(x)
    return found


def mapped_at(level: int, size: int, device: torch.device) -> Tensor:
    """A tensor that the ``vmap`` at ``level`` runs over, and no other transform knows of."""
    with outside_transforms():
        values = torch.zeros(size, dtype=torch.bool, device=device)
    return _add_batch_dim(values, 0, level)


def is_mapped(x: Tensor) -> bool:
    """Whether any ``vmap`` runs over ``x``."""
    return any(map(_is_batched, wrappings(x)))


def unwrapped(x: Tensor) -> Tensor:
    """The plain tensor that holds the values of ``x``."""
    while _is_wrapped(x):
        x = _unwrap(x)
    return x


def memory_of(x: Tensor) -> Any:
    """One object for all the tensors that share memory with ``x``, and for their wrappers."""
    while _is_wrapped(x):
        x = _unwrap(x)
    try:
        return x.untyped_storage()
    except RuntimeError:  # It is sparse.
        return x


def batch_axes_first(x: Tensor) -> Tensor:
    """The same with each ``vmap``'s axis in front, outermost first; for ``outside_transforms``."""
    front: list[int] = []
    while _is_wrapped(x):
        if _is_batched(x):
            at = _batch_axis(x)
            front = [at, *[axis + (axis >= at) for axis in front]]
        x = _unwrap(x)
    return x.movedim(front, [*range(len(front))]) if front else x


# Opens a dual level and closes it. No Python runs in between, and so no other thread either.
_try_a_dual_level = map(_require("_C._exit_dual_level"), iter(_require("_C._enter_dual_level"), -1))


def in_forward_mode() -> bool:
    """Whether ``jvp`` is running, or a ``dual_level`` is open."""
    is_counted = torch.autograd.forward_ad._current_level >= 0
    if is_counted or torch.compiler.is_dynamo_compiling():
        return is_counted
    try:  # A compiled graph opens its level without counting it. But levels do not nest.
        next(_try_a_dual_level)
    except RuntimeError:
        return True
    return False


def jvp_levels() -> list[int]:
    return [level.level() for level in _interpreters() or () if level.key() == _JVP]


def in_functionalize() -> bool:
    return any(level.key() == _FUNCTIONALIZE for level in _interpreters() or ())


def innermost_grads() -> list[int]:
    """The levels of reverse mode that have no other kind of transform within them."""
    stack = (_interpreters() or [])[::-1]
    return [level.level() for level in takewhile(lambda level: level.key() == _GRAD, stack)]


def without_levels(x: Tensor, innermost: Sequence[int]) -> Tensor:
    """``x`` as the transforms outside those see it."""
    while _is_wrapped(x) and (level_of(x) in innermost or level_of(x) == _ENDED):
        x = _unwrap(x)
    return x


def levels() -> list[Any]:
    """The running transforms, outermost first."""
    stack = [_pop_level() for _ in _interpreters() or ()][::-1]
    for level in stack:
        _push_level(level)
    return stack


@contextmanager
def resume(stack: Sequence[Any]) -> Iterator[None]:
    """Bring back the ``levels()`` that an ``autograd.Function`` suspends for its forward pass."""
    for level in stack:
        _push_level(level)
    try:
        yield
    finally:
        for _ in stack:
            _pop_level()


def saved_by(nodes: Sequence[Any]) -> dict[tuple[int, Any], Any]:
    """The operands that nodes of autograd hold, by position and name, with no hook run."""
    found: dict[tuple[int, Any], Any] = {}
    for i, node in enumerate(nodes):
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            for name in _saved_names(node.__class__):
                x = getattr(node, name)
                found[i, name] = x.data if type(x) is _SavedTensor else x
            continue
        for name, x in vars(node).items():
            if type(x) in (list, tuple):
                if float in map(type, x):  # Quicker than the loop, and seldom true.
                    found |= {(i, (name, j)): y for j, y in enumerate(x) if type(y) is float}
            elif name[0] != "_":
                found[i, name] = x
    return found


def saved_as(node: Any, name: Any) -> Any:
    """One of those by its name, or ``None``."""
    x: Any = getattr(node, name if type(name) is str else name[0], None)
    if type(name) is tuple:
        return dict(enumerate(x)).get(name[1]) if type(x) in (list, tuple) else None
    return x.data if type(x) is _SavedTensor else x


_SavedTensor = _require("_C._autograd.SavedTensor")


@cache
def _saved_names(kind: Any) -> list[str]:
    """Less those of results, and of what is never a number or a tensor."""
    names = [x for x in dir(kind) if x.startswith("_saved_") and "result" not in x]
    names = [x for x in names if not x.endswith(("_sym_sizes", "_scalar_type"))]
    return [f"_raw{x}" if hasattr(kind, f"_raw{x}") else x for x in names]


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient a node of autograd accumulates. Any ``ctx`` may have a variable."""
    return node.variable if type(node) is _AccumulateGrad else None


_AccumulateGrad = _require("_C._functions.AccumulateGrad")


def saved(node: Any, name: str) -> Any:
    """One of the operands that a built-in node of autograd holds."""
    return getattr(node, f"_saved_{name}")


def results_of(node: Any) -> list[Any]:
    """The ``shape`` and ``dtype`` of each result of the operation that a node stands for."""
    return [x for x in node._input_metadata if not x.is_nested_tensor]


def hooks_registered() -> int:
    """It rises with every hook, including those on tensors, which nothing else shows."""
    return torch.utils.hooks.RemovableHandle.next_id


def apply(function: Any, *args: Any) -> tuple[Tensor, ...]:
    """``function.apply(*args)``, which under ``grad`` would define a class at every call.

    In forward mode only the ``innermost_grads`` get a node, and all others see the forward pass.
    """
    if (level := _innermost()) is None or level.key() != _GRAD:
        return function.forward(*args) if in_forward_mode() else function.apply(*args)
    lift = _GradLevel(level).lift
    lifted = [lift(without_ended(x)) if isinstance(x, Tensor) else x for x in args]
    with allow_single_level():
        return _at_one_level(function).apply(*lifted)


@cache
def _at_one_level(function: Any) -> Any:
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        top = _innermost()
        level, was_on = top.level(), _GradLevel(top).prevGradMode()
        suspended = _pop_level()
        try:
            lowered = [unwrap_for_grad(x, level) if isinstance(x, Tensor) else x for x in args]
            with grad_modes(reverse=was_on, forward=True):
                outputs = apply(function, *lowered)
        finally:
            _push_level(suspended)
        function.setup_context(ctx, args, outputs)
        return tuple([wrap_for_grad(y, level) for y in outputs])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (SingleLevelFunction,), methods)


def with_signature(forward: F) -> F:
    """For an ``autograd.Function``, whose ``apply`` would work the signature out at every call."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counters that rise when a tensor is written in place. Inference mode keeps none."""
    return [0 if x.is_inference() else x._version for x in tensors]


@cache
def c_interface() -> tuple[str, int]:
    """A library that is linked to torch's C functions, and where a tensor's object points to its
    ``TensorImpl``; zero if that is not where expected.
    """
    x, offset = torch.empty(0, device="cpu"), object.__basicsize__
    is_there = ctypes.c_void_p.from_address(id(x) + offset).value == x._cdata
    return _require("_C.__file__"), offset if is_there else 0


def written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation declares it writes to."""
    declared = op._schema.arguments if hasattr(op, "_schema") else ()
    given = {**dict(zip((x.name for x in declared), args, strict=False)), **kwargs}
    return [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]


_fp32_precision = partial(_require("_C._get_fp32_precision_getter"), "cuda")
matmul_precision = partial(_fp32_precision, "matmul")

# The settings that choose torch's kernels. Their public names take a microsecond each to read.
FLAGS: list[Callable[[], Any]] = [
    *(partial(_fp32_precision, op) for op in ("matmul", "conv", "rnn")),
    *(
        _require(f"_C._get_{name}")
        for name in (
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
            "cudnn_enabled",
            "cudnn_deterministic",
            "deterministic_algorithms",
            "flash_sdp_enabled",
            "mem_efficient_sdp_enabled",
            "math_sdp_enabled",
            "cudnn_sdp_enabled",
        )
    ),
]


def is_machinery(x: object) -> bool:
    """Whether ``x`` is of one of torch's private classes, such as the compiler's, and no module."""
    return str(type(x).__module__).startswith("torch._") and not isinstance(x, torch.nn.Module)


_global_hooks = _require("nn.modules.module._has_any_global_hook")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook is registered on this very module or on all, for either pass."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks or _global_hooks())


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Those that run before and after this very module's forward pass, or every module's."""
    every = _require("nn.modules.module")
    tables = [module._forward_pre_hooks, module._forward_hooks]
    tables += every._global_forward_pre_hooks, every._global_forward_hooks
    return [hook for table in tables for hook in table.values()]


def untraced(f: F) -> F:
    """``torch.compiler.disable``, without importing Dynamo for a program that never compiles."""
    disabled = _require("_disable_dynamo")(f)

    @wraps(f)
    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else f)(*args)

    return call  # type: ignore[return-value]


@run_while_tracing
def inline_checkpoint_around_a_transform() -> None:
    """Turn the ``checkpoint`` that Dynamo has just traced into a call, if it holds a ``grad``.

    On newer torch its saved-tensor hooks run while compiling, and ``grad`` refuses them.
    """
    output = compilation()
    higher, refusal = torch.ops.higher_order, _require("_C._autograd._saved_tensors_hooks_disable")
    for call in output.graph.find_nodes(
        op="call_function", target=higher.tag_activation_checkpoint
    ):
        bodies = output.nn_modules[call.args[0].target].modules()
        if any(node.target is refusal for body in bodies for node in body.graph.nodes):
            with output.graph.inserting_before(call):
                plain = output.graph.call_function(higher.wrap, call.args)
            plain.meta = call.meta
            call.replace_all_uses_with(plain)
            output.graph.erase_node(call)


outside_function_modes = _require("_C.DisableTorchFunction")
function_modes: Callable[[], list[Any]] = _require("overrides._get_current_function_mode_stack")
_push_mode, _pop_mode = _require("overrides._push_mode"), _require("overrides._pop_mode")


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in function_modes():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


_frames = _require("_C._dynamo.eval_frame")
_NEVER = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def never_compiled_alone(f: F) -> F:
    """Dynamo may trace ``f`` as part of its caller. Called from eager code, it all runs eagerly."""
    _frames.set_code_exec_strategy(f.__code__, _NEVER)
    return f


def is_making_stand_ins() -> bool:
    """Whether Dynamo is running an operation to learn the shapes of its results."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.get_current_node() is not None


# The functions below are for code that runs while Dynamo is tracing.


def compilation() -> Any:
    """Dynamo's record of the graph that it is building."""
    return _require("_dynamo.symbolic_convert.InstructionTranslator").current_tx().output


def open_graphs(compilation: Any) -> list[Any]:
    """The main graph, and then those of the higher-order operations that are being traced."""
    return [tracer.graph for tracer in compilation.tracers]


def traced_local(name: str) -> tuple[Any, list[Any]]:
    """A variable of the traced caller, with stand-ins for its tensors; and their nodes."""
    nodes = []

    def value(variable: Any) -> Any:
        variable = variable.realize()
        if variable.is_tensor():
            nodes.append(variable.as_proxy().node)
            return nodes[-1].meta["example_value"]
        if isinstance(variable, _require("_dynamo.variables.BaseListVariable")):
            return [*map(value, variable.items)]
        return variable.as_python_constant() if variable.is_python_constant() else None

    return value(compilation().current_tx.symbolic_locals[name]), nodes


def set_traced_local(name: str, constant: Any) -> None:
    frame, builder = compilation().current_tx, _require("_dynamo.variables.builder")
    frame.symbolic_locals[name] = builder.SourcelessBuilder.create(frame, constant)


def real_input(node: Any) -> Tensor | None:
    """The tensor that a graph's input stands for, on this call."""
    given = node.meta.get("grapharg") if node.op == "placeholder" else None
    return given.example if given and isinstance(given.example, Tensor) else None


def guard_input(node: Any, holds: Callable[[Any], bool], what: str) -> None:
    """Have the function compiled anew whenever ``holds`` is false of that input."""

    def mesh_axes(builder: Any, guard: Any) -> None:
        reason = [f"{guard.name} has changed in {what}"]
        builder.get_guard_manager(guard).add_lambda_guard(holds, reason, None)

    _require("_dynamo.guards.install_guard")(node.meta["grapharg"].source.make_guard(mesh_axes))


def wrap_backend(compilation: Any, wrapper: Callable[..., Any]) -> None:
    """Have the finished graph go to ``wrapper(backend, graph, inputs)``."""
    backend = compilation.compiler_fn
    compilation.compiler_fn = wraps(backend, updated=())(partial(wrapper, backend))


# A number for the running backward pass. One that a reentrant checkpoint starts has its own.
backward_pass: Callable[[], int] = _require("_C._current_graph_task_id")
# The running pass holds the function, and calls it at its end unless it fails.
after_backward_pass: Callable[[Callable[[], None]], None] = _require(
    "autograd.Variable._execution_engine.queue_callback"
)


def hide_from_ddp(model: Any, names: Sequence[str]) -> None:
    """Have ``DistributedDataParallel(model)`` neither broadcast nor average these parameters."""
    hidden = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    hide = _require(
        "nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model"
    )
    hide(model, [*hidden, *names])


NO_TORCH_FUNCTION = _require("_C._disabled_torch_function_impl")
hollow_tensor: Callable[..., Any] = _require("Tensor._make_wrapper_subclass")  # It has no storage.
_DECOMPOSITIONS = _require("_decomp.decomposition_table")
decomposition: Callable[[Any], Any] = _DECOMPOSITIONS.get
_run_backward = _require("autograd.graph._engine_run_backward")


class QuietDispatchMode(DispatchMode):
    """Its handler is not wrapped for Dynamo, which would take a second to import."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def pulled_back(y: Tensor, cotangent: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """``torch.autograd.grad`` with ``create_graph``, without the time it takes to import SymPy."""
    return _run_backward((y,), (cotangent,), True, True, (*inputs,), True, accumulate_grad=False)
