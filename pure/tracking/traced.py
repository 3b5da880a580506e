"""The same tracking for ``torch.compile``, as a pass over the graph that Dynamo is building.

It marks the graph's stand-in tensors and inserts the lifts as nodes, so compiled code follows
nothing when it runs. Whenever traced code asks about a mark, the pass first catches up.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from puremoe.kernels.runtime.agreement import Script
from puremoe.kernels.runtime.process_groups import channel
from puremoe.pure import internals
from puremoe.pure.tracking import marks, opaque
from puremoe.pure.tracking.audit import auditing
from puremoe.pure.tracking.lifting import lifted, may_get_gradient, sharing
from puremoe.pure.tracking.marks import CUT, IDENTITY, SHARE, VARIES, Scope, running
from puremoe.pure.tracking.rules import (
    Backward,
    Rule,
    after_lift,
    follow_gradient,
    joined,
    mark_written,
    rule_for,
    tensors_in,
)

F = TypeVar("F", bound=Callable[..., Any])

_LABEL = "an operand in compiled code"
_INLINED = "tag_activation_checkpoint", "wrap"  # Other higher-order operations count as one.
_questions: list[tuple[Callable[..., Any], bool]] = []


def on_marks(f: F, *, overwrites: bool = False) -> F:
    """Let ``f`` read and write marks, in eager code and in traced code alike.

    It takes tensors, constants and lists of them, and gives tuples of constants.
    """
    number = len(_questions)
    _questions.append((f, overwrites))

    @internals.never_compiled_alone
    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            answer = None
            _answer(number)
            return answer
        with internals.outside_function_modes():
            opaque.is_running()
            return f(*args)

    return wraps(f)(call)  # type: ignore[return-value]


@internals.run_while_tracing
def _answer(number: int) -> None:
    """Reads ``args`` and sets ``answer`` in the traced caller. Dynamo cannot pass a stand-in."""
    (f, overwrites), trace = _questions[number], current()
    args, nodes = internals.traced_local("args")
    trace.catch_up()
    for node in nodes:
        trace.read(node, guard=not overwrites or trace.is_inner)
    outside, running.scope = running.scope, trace.scope
    try:
        with internals.outside_function_modes():
            internals.set_traced_local("answer", f(*args))
    finally:
        trace.scope, running.scope = running.scope, outside


@internals.run_while_tracing
def follow() -> None:
    """Track the graph that is being traced."""
    current()


def current() -> "_Trace":
    compilation = internals.compilation()
    if not hasattr(compilation, "puremoe"):
        compilation.puremoe = _Trace(compilation)
    return compilation.puremoe


def lift_in_place(x: Tensor, lines: Sequence[Any], label: str) -> None:
    """Before a varying value is written to ``x``: lift all that it is a view of."""
    if may_get_gradient(x):
        base = internals.base_of(x)
        base.copy_(lifted(base, lines, label))


def _lift_if_needed(x: Tensor, lines: Sequence[Any], label: str) -> Tensor:
    return lifted(x, lines, label) if may_get_gradient(x) else x


def _keep(x: Tensor) -> None:
    """Its node keeps an input in the graph, so that a mark can be put on it."""


class _Trace:
    """The pass over one graph.

    Attributes:
        is_inner: The compiled function was called by a running mesh, not the other way round.
        replicated: Arguments to compare on the first run: input, channel's address and label.
    """

    def __init__(self, compilation: Any) -> None:
        self.compilation, self.outer = compilation, running.scope
        self.scope = Scope(running.scope.lines, is_traced=True)
        self.is_inner = bool(running.scope.lines)
        self.done: set[Node] = set()
        self.inputs: dict[Node, int] = {}  # With the marks that they came with.
        self.lifts: dict[tuple[Node, int], Node] = {}
        self.audited: dict[str, None] = {}
        self.replicated: list[tuple[Tensor, str, str]] = []
        torch.compiler.allow_in_graph(lifted)
        internals.wrap_backend(compilation, self._compile)

    def catch_up(self) -> None:
        with internals.outside_function_modes():
            for graph in internals.open_graphs(self.compilation):
                self._visit_new(graph)

    def read(self, node: Node, *, guard: bool = True) -> list[Tensor]:
        """The node's stand-ins. An input brings its mark, and is compiled anew for another."""
        values = tensors_in([node.meta.get("example_value")])
        if node not in self.inputs and (real := internals.real_input(node)) is not None and values:
            # Outside a mesh, only what tells a shard from a whole value has any effect.
            seen = -1 if self.is_inner else marks.all_bits() * (VARIES | CUT | SHARE)
            mark = self.inputs[node] = self.outer.mark_of(real) & seen
            marks.store_view(values[0], mark)
            if guard:
                internals.guard_input(node, partial(_has_mark, seen, mark), "its mesh axes")
            if self.is_inner:
                self.done.add(node.graph.call_function(_keep, (node,)))
        return values

    def _mark(self, node: Node) -> int:
        return joined(map(self.scope.mark_of, self.read(node)))

    def _visit_new(self, graph: Graph) -> None:
        new = []
        for node in reversed(graph.nodes):
            if node in self.done and node.target is not _keep:
                break
            if node.op.startswith("call") and node.target is not _keep:
                new.append(node)
        for node in reversed(new):
            self.done.add(node)
            self._visit(node)

    def _visit(self, node: Node) -> None:
        name: Any = getattr(node.target, "__name__", node.target)
        rule, operands = rule_for(name), tensors_in([*node.args, *node.kwargs.values()], Node)
        results = tensors_in([node.meta.get("example_value")])
        if name in _INLINED:
            self._inline(node, results)
        elif name == "getitem" and not isinstance(_value(node.args[0]), Tensor):
            pass  # It picks one of an operation's results, which has its mark.
        elif rule is Rule.BACKWARD:
            self._backward(node, results)
        elif rule is Rule.EACH:
            self._each(node, results, writes=name.partition(".")[0].endswith("_"))
        elif rule is Rule.WRITE or node.kwargs.get("out") is not None:
            self._write(node, node.kwargs.get("out") or operands[:1], operands)
        elif rule is Rule.FIRST or node.target is lifted:
            marks.store_results(results, self._mark(operands[0]), self.read(operands[0]))
        elif rule is Rule.MEET and results:
            self._meet(node, operands, results)
        if name == "_set_tensor_requires_grad":
            # Dynamo's own backward pass has no lifts, and may give two leaves one stand-in.
            results[0].register_hook(lambda g: g if g is None else g.clone())
        if "nesting" in name or "grad_enabled" in name:
            self.lifts.clear()

    def _meet(self, node: Node, operands: list[Node], results: list[Tensor]) -> None:
        values = [x for operand in operands for x in self.read(operand)]
        mark = self._lift_all(node, operands, joined(map(self._mark, operands)))
        if getattr(node.target, "__name__", "") == "_make_dual" and (
            mark & ~self._mark(operands[0]) & self.scope.bits
        ):
            raise ValueError("jvp: a tangent varies where its primal does not; pvary the primal")
        marks.store_results(results, mark, values)

    def _write(self, node: Node, targets: Any, operands: list[Node]) -> None:
        targets = tensors_in([targets], Node)
        mark = joined(map(self._mark, operands))
        mark = self._lift_all(node, [x for x in operands if x not in targets], mark)
        for target in targets:
            own = self._mark(target)
            if (missing := mark & ~own & self.scope.bits) and self._is_recorded(target):
                self._insert(node, lift_in_place, target, missing)
                mark |= after_lift(self.scope, own, missing)
            for x in self.read(target):
                mark_written(self.scope, x, mark)
        self.lifts.clear()

    def _each(self, node: Node, results: list[Tensor], *, writes: bool) -> None:
        first: Any = node.args[0]
        for i, target in enumerate(first):
            row = [x[i : i + 1] if isinstance(x, (list, tuple)) else x for x in node.args]
            if writes:
                self._write(node, target, tensors_in(row, Node))
            else:
                self._meet(node, tensors_in(row, Node), results[i : i + 1])

    def _lift_all(self, node: Node, operands: list[Node], mark: int) -> int:
        """Lift those that do not vary as ``mark`` does. Returns the mark with what that adds."""
        varying, replaced = mark & self.scope.bits, {}
        for x in operands:
            own, value = self._mark(x), _value(x)
            if varying & ~own and isinstance(value, Tensor) and internals.was_tracked(value):
                key = x, varying & ~own
                if key not in self.lifts:
                    self.lifts[key] = self._insert(node, _lift_if_needed, *key)
                replaced[x] = self.lifts[key]
                mark |= after_lift(self.scope, own, key[1]) if self._is_recorded(x) else 0
        for old, new in replaced.items():
            node.replace_input_with(old, new)
        return mark

    def _insert(self, before: Node, f: Callable[..., Any], x: Node, missing: int) -> Node:
        lines: Any = tuple(map(tuple, self.scope.select(missing)))
        with before.graph.inserting_before(before):
            node = before.graph.call_function(f, (x, lines, _LABEL))
        node.meta = {"example_value": _value(x)} if f is _lift_if_needed else {}
        self.done.add(node)
        return node

    def _is_recorded(self, node: Node) -> bool:
        return any(map(internals.was_recorded, self.read(node)))

    def _backward(self, node: Node, gradients: list[Tensor]) -> None:
        given = dict(zip(("outputs", "inputs", "grad_outputs"), node.args, strict=False))
        outputs, inputs, seeds = (
            tensors_in([{**given, **node.kwargs}.get(name)], Node)
            for name in ("outputs", "inputs", "grad_outputs")
        )
        root = joined(map(self._mark, outputs))
        for pair in zip(outputs, seeds, strict=False):
            root |= self._lift_all(node, [*pair], joined(map(self._mark, pair)))
        backward = Backward(self.scope, root)
        wanted = [backward.mark(g, self._mark(x)) for x, g in zip(inputs, gradients, strict=False)]
        for g, mark in zip(gradients, wanted, strict=False):
            marks.store_view(g, mark)
        told = self.scope.bits * (VARIES | CUT | SHARE)
        if any((marks.stored(g) ^ mark) & told for g, mark in zip(gradients, wanted, strict=False)):
            raise ValueError(
                "grad: in compiled code, two arguments that vary in different ways have one tensor "
                "as their gradient, as after a + b. Write the pvary of the replicated one."
            )
        if backward.shared:
            node.target = _sharing(node.target, backward.shared)
        self.lifts.clear()

    def _inline(self, node: Node, results: list[Tensor]) -> None:
        module: Any = node.args[0]
        body = self.compilation.nn_modules[module.target]
        self._visit_new(body.graph)
        body.recompile()
        returned = tensors_in(body.graph.output_node().args, Node)
        for x, y in zip([x for n in returned for x in self.read(n)], results, strict=True):
            marks.store_view(y, self.scope.mark_of(x))

    def _compile(self, backend: Callable[..., Any], gm: GraphModule, inputs: Any) -> Any:
        """What the backend makes, wrapped to put marks on its real results."""
        with internals.outside_function_modes():
            self._visit_new(gm.graph)
            for node in gm.graph.find_nodes(op="call_function", target=_keep):
                gm.graph.erase_node(node)
            for module in gm.modules():  # Bodies of other operations may have gained lifts too.
                if isinstance(module, GraphModule):
                    module.recompile()
            given = gm.graph.find_nodes(op="placeholder")
            returned = tensors_in(gm.graph.output_node().args, Node)
            before = [self.inputs.get(x, _stored(x)) for x in given]
            places = {id(_value(x)): i for i, x in enumerate(given)}
            shards = [i for i, x in enumerate(given) if _stored(x) & marks.all_bits()]
            marking = _Marking(
                results=[(i, mark) for i, x in enumerate(returned) if (mark := _stored(x))],
                written=[
                    (i, _stored(x))
                    for i, x in enumerate(given)
                    if self.is_inner and _stored(x) != before[i]
                ],
                trained=[
                    (i, _stored(given[i]) & marks.all_bits() * IDENTITY)
                    for i in shards
                    if not self.is_inner and _value(given[i]).requires_grad
                ],
                compared=[
                    (places[id(x)], *rest) for x, *rest in self.replicated if id(x) in places
                ],
                audited=[*self.audited],
                script=Script() if _is_static(gm) else None,
            )
        with _untracked():
            return partial(marking.run, backend(gm, inputs))


@dataclass
class _Marking:
    """What a compiled graph does beside its work. It is one operation to the code around it.

    Attributes:
        results: The marks to put on its results, by their positions.
        written: The same for its inputs,
        trained: and for their gradients.
        compared: Inputs to compare on the first run, each with a channel's address and a name.
        audited: The keys of the lines to audit on the first run.
        script: Its collectives, if they cannot change from run to run.
    """

    results: list[tuple[int, int]]
    written: list[tuple[int, int]]
    trained: list[tuple[int, int]]
    compared: list[Any]
    audited: list[str]
    script: Script | None

    def run(self, graph: Callable[..., Any], *args: Any) -> Any:
        with _untracked():
            for i, address, label in self.compared:
                channel(address).expect_equal(internals.unwrapped(args[i]).detach(), label)
            for i, mark in self.trained:
                follow_gradient(args[i], mark)
            with (
                auditing(self.audited) if self.audited else nullcontext(),
                self.script.running() if self.script else nullcontext(),
            ):
                out = graph(*args)
            self.compared, self.audited = [], []
            for tensors, pairs in (out, self.results), (args, self.written):
                for i, mark in pairs:
                    marks.store_view(tensors[i], mark)
        return out


def _is_static(gm: GraphModule) -> bool:
    """Whether it has no size that may change, and no branch or loop."""
    for module in [x for x in gm.modules() if isinstance(x, GraphModule)]:
        for node in module.graph.nodes:
            values = tensors_in([_value(node)])
            sizes = [_value(node), *(size for x in values for size in x.shape)]
            if any(isinstance(size, torch.SymInt) for size in sizes):
                return False
            if getattr(node.target, "__name__", "") in ("cond", "while_loop"):
                return False
    return True


def _untracked() -> Any:
    return internals.outside_function_modes() if running.scope.lines else nullcontext()


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _stored(node: Node) -> int:
    return marks.stored(x) if isinstance(x := _value(node), Tensor) else 0


def _has_mark(seen: int, mark: int, x: Any) -> bool:
    with internals.outside_function_modes():
        return isinstance(x, Tensor) and running.scope.mark_of(x) & seen == mark


def _sharing(differentiate: Any, keys: tuple[str, ...]) -> Callable[..., Any]:
    def keeping_shares(*args: Any, **kwargs: Any) -> Any:
        with sharing(keys):
            return differentiate(*args, **kwargs)

    return keeping_shares
