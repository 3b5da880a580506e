"""Real ranks that differ where they must not raise together, under default settings."""

import socket
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.func import grad

import puremoe as pm
from puremoe import P
from puremoe.kernels.runtime import communication
from puremoe.kernels.runtime.agreement import Agreement
from puremoe.kernels.runtime.process_groups import channel
from tests.matrix import compiled
from tests.ranks import PATIENCE, on

WRAPS = {"eager": lambda f: f, "compiled": compiled}
each_wrap = pytest.mark.parametrize("wrap", WRAPS)


def mapped(world, f, in_specs, out_specs, **options):
    mesh = world.mesh(a=2, b=2)
    return pm.shard_map(f, mesh, in_specs=in_specs, out_specs=out_specs, **options)


@each_wrap
@on("gloo", "nccl")
def test_collectives_that_differ(world, wrap):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=world.device)

    def run(f, x):
        g = mapped(world, lambda x: f(x, ("a", "b")), P(("a", "b")), P(), local=True)
        return WRAPS[wrap](g)(x)

    is_odd = world.rank == 2
    for usual, odd, message in [
        (ones(2, 3), ones(3, 2), r"rank 0 has a sum of .* \[2, 3\] .* rank 2 .* \[3, 2\]"),
        (ones(6), ones(4), r"\[6\] .* rank 2 .* \[4\]"),
        (ones(2), ones(2, dtype=torch.int32), r"float32 .* rank 2 .* torch\.int32"),
        (
            [ones(2, 3), ones(1)],
            [ones(3, 2), ones(1)],
            r"\[2, 3\], \[1\].* rank 2 .* \[3, 2\], \[1\]",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            run(pm.psum, odd if is_odd else usual)
    with pytest.raises(ValueError, match=r"rank 0 has a sum .* rank 2 has a gather"):
        run(pm.pmax if is_odd else pm.psum, ones(2))
    assert run(pm.psum, ones(2)).tolist() == [4, 4]


@on("gloo", "nccl")
def test_backward_passes_that_differ(world):
    def loss(ws, x):
        if world.rank == 2:
            return pm.psum(ws[0] @ x, ("a", "b"))
        return pm.psum(ws[1] @ x, ("a", "b"))

    w, x = torch.ones(2, device=world.device), torch.ones(8, device=world.device)
    with pytest.raises(
        ValueError, match=r"gradient of an operand at test_disagreement.py:\d+.*, but"
    ):
        mapped(world, grad(loss), (P(), P(("a", "b"))), P())([w, w.clone()], x)


@each_wrap
@on("gloo", "nccl")
def test_arguments_that_differ(world, wrap):
    mine = torch.randn(4, 4, generator=torch.Generator().manual_seed(world.rank)).to(world.device)

    def total(x):
        return pm.psum(x.sum(), ("a", "b"))

    for spec, local in (P(("a", "b")), False), (P("a"), True):
        for x in mine, mine.bfloat16(), (9 * mine).long():
            with pytest.raises(ValueError, match=r"(x|args\[0\]) must be the same on all ranks"):
                WRAPS[wrap](mapped(world, total, spec, P(), local=local))(x)


@each_wrap
@on("gloo", "nccl")
def test_what_only_seems_replicated(world, wrap):
    rank = world.rank // 2

    def loss(w, x):
        return pm.psum((w * (1.0 + rank)) @ x, "a")

    w, x = torch.ones(2, device=world.device), torch.ones(4, device=world.device)
    f = mapped(world, grad(loss, (0, 1)), (P(), P("a")), P("a"), check_replicated=False)
    with pytest.raises(ValueError, match='seems replicated along mesh axis "a", but the ranks'):
        WRAPS[wrap](f)(w, x)


@on("gloo")
def test_a_complex_value_that_only_seems_replicated(world):
    def loss(w, x):
        return pm.psum((w * (1 + 1j * (world.rank // 2)) * x).real.sum(), "a")

    f = mapped(world, grad(loss), (P(), P("a")), P("a"), check_replicated=False)
    with pytest.raises(ValueError, match="seems replicated"):
        f(torch.ones(2, dtype=torch.complex64), torch.ones(4))


@on("gloo")
def test_a_norm_of_shards_that_no_mesh_knows_of(world):
    mine = torch.tensor([3.0 + world.rank // 2])

    def run(**options):
        return mapped(world, lambda: pm.global_norm(mine, **options)[None], (), P("a"))()

    with pytest.raises(ValueError, match="a norm seems replicated"):
        run()
    assert run(specs=P("a")).tolist() == [5, 5]


@on("gloo")
def test_code_that_only_one_rank_runs_is_no_disagreement(world):
    def loss(w, x):
        if world.rank == 0:
            assert w @ x == 2 and pm.global_norm(w) > 0
        return pm.psum(w @ x, "a")

    actual = mapped(world, grad(loss), (P(), P("a")), P())(torch.ones(2), torch.ones(4))
    assert actual.tolist() == [2, 2]


@on("gloo")
def test_hosts_that_share_no_files_talk_by_gloo(world):
    """Rank 2 is on another machine, for all that the others can tell."""
    connect = mock.patch.object(socket.socket, "connect", side_effect=FileNotFoundError)
    for is_apart in False, True:
        with pm.process_mesh(a=4, timeout=PATIENCE) as mesh:
            with connect if is_apart and world.rank == 2 else nullcontext():
                assert mesh.texts(str(world.rank)) == ["0", "1", "2", "3"]
            assert len(channel(mesh.key("a", 0)).hosts._peers) == (0 if is_apart else 3)
            for length in 400, 40_000:  # Some need a second message, or more than a socket holds.
                texts = mesh.texts("é\0" * length * world.rank)
                assert texts == ["é\0" * length * rank for rank in range(4)]
            with pytest.raises(ValueError, match="disagree"):
                mesh.run(lambda: pm.psum(torch.ones(1 + world.rank), "a"), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint16, torch.complex64])
@on("gloo")
def test_a_few_numbers_travel_in_the_hosts_message(world, dtype):
    x = torch.arange(24).view(4, 3, 2).to(dtype)

    def f(x):
        return pm.psum(x[0].T, ("b", "a")), pm.unshard(x, ("b", "a"), dim=0)

    with (
        mock.patch.object(communication, "CARRIED_BYTES", 8192),
        mock.patch.object(communication.Channel, "_call", side_effect=AssertionError),
    ):
        total, joined = mapped(world, f, P(("b", "a")), P())(x)
    assert total.tolist() == torch.arange(24).view(4, 3, 2).sum(0).T.tolist()
    assert joined.tolist() == x.tolist()


@on("gloo", ranks=2)
def test_a_compiled_graph_agrees_once_a_run_and_still_notices_another(world):
    def f(x, y):
        return pm.psum(x, "a"), pm.psum(y, "a")

    options = {"in_specs": P("a"), "out_specs": P(), "local": True, "check_replicated": False}
    g = torch.compile(pm.shard_map(f, world.mesh(a=2), **options), backend="eager", dynamic=False)
    for size in 8, 9:
        g(torch.ones(8), torch.ones(size))
    with mock.patch.object(Agreement, "tell", autospec=True, side_effect=Agreement.tell) as tell:
        assert [y.tolist() for y in g(torch.ones(8), torch.ones(8))] == [[2] * 8] * 2
    assert tell.call_count == 1
    with pytest.raises(ValueError, match=r"\[8\] .* rank 1 .* \[9\]"):
        g(torch.ones(8), torch.ones(8 + world.rank))
