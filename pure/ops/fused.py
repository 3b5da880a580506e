"""An operation whose forward and backward pass are one kernel call each.

``torch.func`` runs every backward pass as if it were to be differentiated again, so that pass is a
primitive too. First derivatives then take one call each way. Forward mode, and a derivative of the
backward pass, run the unfused forms unless the operation has a ``SecondOrder``.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from puremoe.kernels import backend, gram, spent
from puremoe.kernels.precision import double
from puremoe.pure import internals
from puremoe.pure.ops.operands import fields, flat, packer, signature
from puremoe.pure.primitive import Rule, Tally, fold_batch, primitive

Forward = TypeVar("Forward", bound=tuple[Any, ...])
Backward = TypeVar("Backward", bound=tuple[Any, ...])
Results = Sequence[Tensor]

LATER: Any = None  # Stands for a cotangent in what is saved.


class LastUse:
    """Lets a backward pass write over its last residual, which lowers the peak of memory.

    Args:
        residual: As the forward rule received it, before its own level has recorded it.
        is_shared: Whether an inner transform has asked for it too.
    """

    def __init__(self, residual: Tensor, is_shared: bool) -> None:
        self.is_sole = not is_shared and not internals.is_recorded(residual)
        self.is_spent = False

    def offer(self, residual: Tensor, cotangents: Sequence[Any]) -> Tensor | None:
        """The memory of ``residual``, if nothing will read it after this pass."""
        if self.is_spent:  # Autograd would see it too, but not behind saved-tensor hooks.
            raise RuntimeError(
                "moe: a backward pass has already used up this layer's saved values; run the "
                "forward pass again, or pass retain_graph=True the first time"
            )
        # A pass that is traced or recorded saves the residual again, for later.
        self.is_spent = self.is_sole = self.is_sole and not (
            torch.compiler.is_compiling()
            or internals.dispatch_modes() > 0
            or internals.keeps_graph()
            or torch.is_grad_enabled()
            or internals.in_forward_mode()
            or any(internals.is_recorded(g) for g in cotangents if g is not None)
        )
        return internals.unwrapped(residual) if self.is_sole else None


class SecondOrder(NamedTuple):
    """Rules that take and give tangents and gradients in the order of ``gradients``.

    Attributes:
        jvp: ``(operands, tangents, second result)`` gives the tangent of the first of two.
        backward_jvp: ``(operands, tangents, the cotangent's tangent)`` gives its results' tangents.
        backward_vjp: ``(operands, its results' cotangents, needs)`` gives gradients, and last the
            cotangent's, which ends ``needs`` too.
    """

    jvp: Rule
    backward_jvp: Rule
    backward_vjp: Rule


def fused(
    name: str,
    forward: type[Forward],
    backward: type[Backward],
    *,
    results: int,
    gradients: Sequence[str],
    weights: Mapping[str, int],
    fake: Callable[[Forward], Results],
    unfused: Callable[[Forward], Results],
    save: Callable[[Callable[[Forward], Results], Forward], tuple[Results, Backward, Any]],
    unfused_backward: Callable[[Backward], list[Tensor]],
    rows: Callable[[Backward], Mapping[str, float]] = lambda _: {},
    kernels: ModuleType | None = None,
    second_order: SecondOrder | None = None,
) -> tuple[Callable[[Forward], Results], Callable[[Backward], list[Tensor]]]:
    """Define the operation and its backward pass, on the kernels ``forward`` and ``backward``.

    Args:
        name: That of the kernels' job.
        forward: The operands, among which ``x`` has a token axis and then one more.
        backward: Those, the cotangents ``d_...`` of the first results, the residuals, and last
            ``keep`` and ``needs``. A weight's gradient keeps the first ``keep`` batch axes, and
            ``needs`` says which of the ``gradients`` to return.
        gradients: The operands that have one.
        weights: Those that a batch may share, with the number of their axes.
        save: ``(run, operands)`` gives the results, the backward pass's operands with ``LATER``
            for its cotangents, and a ``LastUse`` or ``None``.
        rows: For the weights whose need may be ``SQUARES``, the rows that a matrix meets on
            average. The backward pass then gives a float64 sum for each matrix.
        kernels: Takes the place of the backends' modules.
    """
    names, back_names = [*fields(forward)], [*fields(backward)]
    pack, pack_back = packer(forward), packer(backward)
    varied, x_at = [names.index(x) for x in gradients], names.index("x")
    ranks = {names.index(x): axes for x, axes in weights.items()}
    cotangents = sum(x.startswith("d_") for x in back_names)
    first_residual = len(names) + cotangents

    def load(x: Tensor) -> ModuleType:
        return kernels or backend.load(name, x.device)

    def batch(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        folded, at = fold_batch(size, in_dims, args, ranks)
        return op(*folded), at

    def batch_backward(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        (*folded, keep, needs), at = fold_batch(size, in_dims, args, ranks)
        return backward_op(*folded, keep + 1, needs), at

    def fake_backward(*args: Any) -> list[Tensor]:
        def one(x: Tensor, rank: int | None, need: int) -> Tensor:
            shape = (*args[x_at].shape[: args[-2]], *x.shape[-rank:]) if rank else x.shape
            return double(x.new_empty(shape[:-2])) if need == gram.SQUARES else x.new_empty(shape)

        pairs = zip(varied, args[-1], strict=True)
        return [one(args[i], ranks.get(i), need) for i, need in pairs if need]

    def run_and_save(run: Rule, _: Any, *args: Any) -> tuple[Results, Sequence[Any]]:
        out, saved, last_use = save(lambda operands: run(*flat(operands)), pack(args))
        return out, (last_use, *flat(saved)[:-1])

    def vjp(needs: Sequence[Any], given: Sequence[Any], last_use: Any, *saved: Any) -> list[Any]:
        wanted = [1 if needs[i] else 0 for i in varied]
        if cotangents == 1 and given[0] is None:  # Only constants were used.
            return []
        args = *saved[: len(names)], *given[:cotangents], *saved[first_residual:], wanted
        squared = squarable(needs, args) if Tally in map(type, needs) else ()
        for i in squared:
            wanted[varied.index(i)] = gram.SQUARES
        found = spent.offering(last_use and last_use.offer(saved[-2], given), backward_op, *args)
        grads = spread(found, [i for i in varied if needs[i]], len(names))
        for i in squared:
            needs[i].total, grads[i] = grads[i].sum(), None
        return grads

    def squarable(needs: Sequence[Any], args: Sequence[Any]) -> list[int]:
        if args[x_at].ndim - 2 > args[-2]:  # A matrix meets the rows of several batches.
            return []
        return [
            i
            for weight, count in rows(pack_back(args)).items()
            if isinstance(needs[i := names.index(weight)], Tally)
            and gram.pays(count, *args[i].shape[-2:])
        ]

    def backward_unfused(*args: Any) -> list[Tensor]:
        return unfused_backward(pack_back(args))

    def jvp(tangents: Sequence[Any], *args: Any) -> Results:
        *operands, residual = args
        none = internals.hollow_zeros(residual.shape, dtype=residual.dtype, device=residual.device)
        return rules.jvp(pack(operands), [tangents[i] for i in varied], residual), none

    def backward_jvp(tangents: Sequence[Any], *args: Any) -> Results:
        given = [tangents[i] for i in varied], tangents[len(names)]
        return (*rules.backward_jvp(pack_back(args), *given),)

    def backward_vjp(needs: Sequence[bool], cotangents: Sequence[Any], *args: Any) -> list[Any]:
        places, operands = [*varied, len(names)], (*map(internals.without_ended, args),)
        grads = rules.backward_vjp(pack_back(operands), cotangents, [needs[i] for i in places])
        return spread(grads, places, len(args))

    rules: Any = second_order
    op = primitive(
        f"{name}({signature(forward)}) -> ({', '.join(['Tensor'] * results)})",
        kernel=lambda *args: load(args[x_at]).forward(pack(args)),
        fake=lambda *args: fake(pack(args)),
        batch=batch,
        forward=run_and_save,
        vjp=vjp,
        jvp=rules and jvp,
        lends=[1],
        unfused=lambda *args: unfused(pack(args)),
    )
    backward_op = primitive(
        f"{name}_backward({signature(backward)}) -> Tensor[]",
        kernel=lambda *args: load(args[x_at]).backward(pack_back(args)),
        fake=fake_backward,
        batch=batch_backward,
        vjp=backward_vjp if rules else vjp_through(backward_unfused),
        jvp=rules and backward_jvp,
        unfused=backward_unfused,
    )
    return lambda operands: op(*flat(operands)), lambda operands: backward_op(*flat(operands))


def vjp_through(unfused: Rule) -> Rule:
    """The vjp rule of a backward pass, whose last argument says which results it computes."""

    def vjp(needs: Sequence[bool], cotangents: Sequence[Tensor | None], *args: Any) -> list[Any]:
        args, given = (*map(internals.without_ended, args),), iter(cotangents)
        used = [need if need and next(given) is not None else 0 for need in args[-1]]
        varied = [i for i, need in enumerate(needs) if need]

        def backward(*values: Tensor) -> list[Tensor]:
            replaced = dict(zip(varied, values, strict=True))
            return unfused(*(replaced.get(i, arg) for i, arg in enumerate(args[:-1])), used)

        _, pullback, *_ = torch.func.vjp(backward, *(args[i] for i in varied))
        return spread(pullback([g for g in cotangents if g is not None]), varied, len(args))

    return vjp


def spread(grads: Sequence[Any], places: Sequence[int], length: int) -> list[Any]:
    found = [None] * length
    for i, g in zip(places, grads, strict=True):
        found[i] = g
    return found
