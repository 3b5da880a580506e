"""``remat``: keep a function's inputs, and run it again when its gradient is needed.

By then some of the transforms around the call have returned. So the function that is kept must
stand alone: it takes every tensor that a transform knows of as an argument, and brings its own
meshes, autocast state and ``vmap`` with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from puremoe.kernels.runtime import ambient
from puremoe.pure import internals, tracking
from puremoe.pure.primitive import Tally, needs_of
from puremoe.pure.sharding import mesh
from puremoe.pure.tree import Tree
from puremoe.transforms.arguments import (
    Template,
    check_callable,
    check_no_hidden_tensor,
    take_tensors,
)
from puremoe.transforms.closures import pin
from puremoe.transforms.fence import Fence, is_trained, walk
from puremoe.transforms.reverse import pull_back
from puremoe.transforms.squares import Squared
from puremoe.transforms.witness import Witness

Flat = Callable[[Sequence[Tensor]], list[Tensor]]


def remat(f: Callable[..., Tree]) -> Callable[..., Tree]:
    """Save memory: keep only the arguments of ``f``, and run it again in the backward pass.

    Args:
        f: A pure function of pytrees, which may use collectives and keys. A tensor that is being
            differentiated or mapped must reach it as an argument. ``ValueError`` is raised if one
            would lose its gradient in a closure, if ``f`` draws from torch's global generator or
            writes to an argument, or if a tensor that it stores somewhere is differentiated. If
            the second run gives another result, the backward pass raises, or on a GPU fails a
            device-side assertion.

    Under ``grad`` of ``jvp``, in a plain ``dual_level``, and within a transform that is being
    compiled, it is simply called.

    >>> torch.func.grad(remat(lambda x: x.sin().sin()))(torch.tensor(0.0))
    tensor(1.)
    """
    check_callable("remat", f)

    def rematerialised(*args: Any, **kwargs: Any) -> Tree:
        if not torch.compiler.is_compiling():
            return recomputed("remat", f, args, kwargs, True)
        if internals.transforms_active():
            return f(*args, **kwargs)
        # The compiler takes this as an order to recompute.
        result = checkpoint(lambda: f(*args, **kwargs), use_reentrant=False)
        internals.inline_checkpoint_around_a_transform()
        return result

    return rematerialised


def may_recompute() -> bool:
    # A jvp rule of an autograd.Function hides its work from an outer jvp, so there is none. And a
    # plain dual_level may have been opened within the innermost grad.
    if internals.in_forward_mode() and not (internals.innermost_grads() and internals.jvp_levels()):
        return False
    return torch.is_grad_enabled() and not internals.in_functionalize()


@internals.untraced
def recomputed(
    who: str,
    f: Callable[..., Tree],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    records: bool,
    compares: bool = True,
) -> Tree:
    """Call ``f`` under ``remat``. The checks that need a record of its run may be left out.

    So may just the one that ``compares`` it with the second run.
    """
    if not may_recompute():
        return f(*args, **kwargs)
    # Simulated ranks are told apart by mapped tensors, which makes those arguments too.
    tensors, template = take_tensors((args, kwargs, mesh.frames()))
    if not any(map(is_trained, tensors)):
        return f(*args, **kwargs)
    # The mesh tracks f when it is run below, and must not take the whole call for one operation.
    return tracking.untracked(_recorded, who, f, tensors, template, records, compares)


def _recorded(
    who: str,
    f: Callable[..., Tree],
    tensors: list[Tensor],
    template: Template,
    records: bool,
    compares: bool,
) -> Tree:
    autocast = ambient.autocast_state({x.device for x in tensors})
    results: list[Template] = []
    # The first run is of the caller's own functions, and each later one of a fresh copy.
    first, structure = [[f, *template.leaves]], template.structure
    pinned = pin(first[0])

    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        f, *leaves = first.pop() if first else pin(pinned)
        args, kwargs, frames = Template(structure, leaves).fill(tensors)
        with ambient.autocast_as(autocast):
            outputs, result = take_tensors(mesh.call_within(frames, lambda: f(*args, **kwargs)))
        results[:] = [result]
        return outputs

    dtypes = {*(x.dtype for x in tensors), *(dtype for _, dtype in autocast)}
    is_mapped = any(map(internals.is_mapped, tensors))
    witness = Witness(who, dtypes, is_mapped) if records and compares else None
    guards = _Guards(who, Fence(who, tensors, records=records), witness)
    outputs = internals.apply(_Recompute, guards, flat, *tensors)
    result = results[0].fill(outputs)
    check_no_hidden_tensor(who, result, template.leaves)  # It would have no gradient.
    return result


def _generators(devices: set[torch.device]) -> Any:
    with internals.outside_transforms():
        return ambient.generator_states(devices)


@dataclass(frozen=True)
class _Guards:
    who: str
    fence: Fence
    witness: Witness | None


class _Recompute(torch.autograd.Function):
    @staticmethod
    @internals.with_signature
    def forward(guards: _Guards, f: Flat, *tensors: Tensor) -> tuple[Tensor, ...]:
        devices = {x.device for x in tensors}
        versions, generators = internals.versions(tensors), _generators(devices)
        outputs, records = guards.fence.run(f)
        if _generators(devices) != generators:
            raise ValueError(
                f"{guards.who}: the function draws from torch's global generator, so running it "
                "again would give other numbers. Pass it a key, and draw with pm.bernoulli or the "
                "like."
            )
        if internals.versions(tensors) != versions:
            raise ValueError(
                f"{guards.who}: the function writes to an argument, so running it again would give "
                "another result. Use operations that are not in place, and do not donate."
            )
        if guards.witness:
            guards.witness.see(outputs, records)
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        guards, ctx.f, *tensors = inputs
        ctx.who, ctx.witness = guards.who, guards.witness
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @internals.untraced
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        f, witness, needs = ctx.f, ctx.witness, needs_of(ctx)[2:]
        wanted = [i for i, need in enumerate(needs) if need]
        used, shared = [i for i, g in enumerate(cotangents) if g is not None], tracking.shared()
        tallies = {i: need for i, need in enumerate(needs) if isinstance(need, Tally)}
        squared = Squared([*tallies], tallies[min(tallies)].sizes) if tallies else None

        def used_outputs(tensors: list[Tensor]) -> tuple[list[Tensor], None]:
            outputs = f(tensors)
            if witness:
                record = walk(outputs, {i: tensors[i] for i in wanted})
                witness.confirm(outputs, used, record, wanted)
            return [outputs[i] for i in used], None

        def gradients(tensors: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
            with tracking.sharing(shared):  # This is no new backward pass, but part of that one.
                operands = used_outputs, tensors, wanted, seeds, squared
                return tracking.untracked(pull_back, *operands)[1]

        # torch.func records every backward pass, so this one is rematerialised in its turn. It
        # skips the checks that need a record of the run, since f has already passed them.
        args = ctx.saved_tensors, [cotangents[i] for i in used]
        found = recomputed(ctx.who, gradients, args, {}, False)
        grads = dict(zip(wanted, found, strict=True))
        for i, tally in tallies.items():
            tally.total = grads.pop(i)
        return None, None, *map(grads.get, range(len(needs)))

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, guards: _Guards, f: Flat, *tensors: Tensor
    ) -> tuple[Any, Any]:
        # The vmap moves inside f. Torch's generated rule would map the backward pass instead,
        # and make a gradient of each shared weight for each example.
        batched = internals.vmap_with_dims(
            lambda *tensors: f(tensors), in_dims[2:], info.batch_size, info.randomness
        )
        out_dims: list[int | None] = []

        def mapped(tensors: Sequence[Tensor]) -> list[Tensor]:
            outputs, dims = batched(*tensors)
            out_dims[:] = [dim if dim is None else 0 for dim in dims]
            return [y.movedim(dim, 0) if dim else y for y, dim in zip(outputs, dims, strict=True)]

        return internals.apply(_Recompute, guards, mapped, *tensors), tuple(out_dims)
