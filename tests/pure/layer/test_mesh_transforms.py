"""The layer across ranks under transforms, taken outside the mesh and on each rank."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe import P, Parallel
from puremoe.kernels.runtime.communication import Channel
from puremoe.pure.sharding import overlap
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.matrix import autograd, autograd_hvp, autograd_jvp, like, stack, variants
from tests.ranks import on

CONFIG = pm.MoEConfig(dim=4, hidden=4, num_experts=4, router=pm.TopK(2))
LAYOUT = Parallel("ep", chunks=2)
each_exchange = pytest.mark.parametrize("slots", [None, 2], ids=["ragged", "even"])


def problem(world, slots, layout=LAYOUT):
    """A rank's function, the oracle, the specs, and arguments."""
    config = replace(CONFIG, capacity=slots)

    def local(params, x):
        return pm.moe(params, x, config, axis=layout)[0]

    def whole(params, x):
        return torch.cat([oracle.layer(params, part, 2, slots=slots) for part in x.chunk(2)])

    args = random_params(config, world.device), randn(6, 4, device=world.device)
    return local, whole, (pm.moe_specs(config, layout), P(layout.axes)), args


def from_outside(world, transform, slots, layout=LAYOUT):
    local, whole, specs, args = problem(world, slots, layout)
    mapped = pm.shard_map(local, world.mesh(ep=2), in_specs=specs, out_specs=specs[1])
    matrix.check(transform, mapped, whole, *args)


@matrix.each_transform
@each_exchange
@pytest.mark.covers("Mesh: `moe` on real ranks, with `capacity={slots}`")
@on("gloo", ranks=2)
def test_real_ranks_under_a_transform(world, transform, slots):
    from_outside(world, transform, slots, Parallel("ep") if "compile" in transform else LAYOUT)


@matrix.each_transform
@pytest.mark.covers("Mesh: `moe` on simulated ranks")
@on("simulated")
def test_simulated_ranks_under_a_transform(world, transform):
    for slots in [None, 2] if transform in ("backward", "jvp") else [None]:
        from_outside(world, transform, slots, Parallel("ep"))


@pytest.mark.transforms
@on("gloo", ranks=2)
def test_compiled_ranks_refuse_unequal_tokens(world):
    mesh = world.mesh(ep=2)
    group = mesh.group(("ep",), {})
    same = matrix.compiled(lambda kept: group.same_length(kept, len(kept)))
    with pytest.raises(ValueError, match=r"hold \[3, 4\] tokens, but compiled code needs the same"):
        same(torch.ones(3 + world.rank, dtype=torch.bool))


@pytest.mark.transforms
@each_exchange
@on(ranks=2)
def test_transforms_on_each_rank(world, slots):
    local, whole, (specs, rows), (params, x) = problem(world, slots)
    direction, xs = like((params, x), 1), stack(variants(x, 3), 1)

    def loss(params, x):
        return pm.psum(matrix.scalar(local)(params, x), "ep")

    def inside(params, x, direction, xs):
        return (
            jvp(local, (params, x), direction)[1],
            jvp(grad(loss, (0, 1)), (params, x), direction)[1],
            vmap(grad(loss), (None, 1), -1)(params, xs),
        )

    both = specs, rows
    laid_out = {"in_specs": (*both, both, rows), "out_specs": (rows, both, specs)}
    actual = pm.shard_map(inside, world.mesh(ep=2), **laid_out)(params, x, direction, xs)
    expected = (
        autograd_jvp(whole, (params, x), direction),
        autograd_hvp(matrix.scalar(whole), (params, x), direction),
        stack([autograd(matrix.scalar(whole), params, x)[0] for x in xs.unbind(1)], -1),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@contextmanager
def exchanges_in_flight():
    """A list that gets, for each call of an expert kernel, how many exchanges are travelling."""
    from puremoe.kernels import backend

    seen, travelling, load = [], set(), backend.load

    def call(self, collective, *args, waits=None):
        original(self, collective, *args, waits=waits)
        if waits is not None:
            travelling.add(token := object())
            waits.append(lambda: travelling.remove(token))

    def watched(job, *args, **options):
        if job == "experts":
            seen.append(len(travelling))
        return load(job, *args, **options)

    original = Channel._call
    with mock.patch.object(Channel, "_call", call), mock.patch.object(backend, "load", watched):
        yield seen
    assert not travelling and not overlap._in_flight


@each_exchange
@on("gloo", "nccl", ranks=2)
def test_every_chunk_is_computed_while_another_travels(world, slots):
    mesh = world.mesh(ep=2)
    for chunks in 1, 3:
        local, _, specs, args = problem(world, slots, Parallel("ep", chunks=chunks))
        mine = pm.to_local(args, mesh, specs)
        for differentiate in (lambda f, *args: grad(f, (0, 1))(*args)), matrix.through_backward:
            with exchanges_in_flight() as seen:
                mesh.run(lambda: differentiate(matrix.scalar(local), *mine), None)  # noqa: B023
            assert len(seen) == 2 * chunks  # Fused, forward and backward.
            assert min(seen) >= chunks - 1 and (chunks > 1 or not any(seen))


@on("gloo", ranks=2)
def test_overlap_survives_anomaly_detection_and_a_recomputation_that_stops_early(world):
    local, whole, specs, args = problem(world, 2)
    mapped = pm.shard_map(local, world.mesh(ep=2), in_specs=specs, out_specs=specs[1])
    loss = matrix.scalar(lambda *args: checkpoint(mapped, *args, use_reentrant=False))
    with torch.autograd.set_detect_anomaly(True):
        actual = matrix.through_backward(loss, *args)
    torch.testing.assert_close(actual, autograd(matrix.scalar(whole), *args))
    assert not overlap._in_flight


@on("nccl", ranks=2)
def test_with_a_capacity_the_host_never_waits_for_the_gpu(world):
    with pm.process_mesh(ep=2, backend="cpu:gloo,cuda:nccl") as mesh:
        for capacity in 2, pm.Capacity(1.0):
            local, _, specs, args = problem(world, capacity)
            step, mine = grad(matrix.scalar(local), (0, 1)), pm.to_local(args, mesh, specs)
            first = mesh.run(lambda: step(*mine), None)  # noqa: B023
            torch.cuda.set_sync_debug_mode("error")
            try:
                second = mesh.run(lambda: step(*mine), None)  # noqa: B023
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.testing.assert_close(second, first, rtol=0, atol=0)
