"""What only real ranks have: start-up, wrapped meshes, failures and disagreements."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.func import grad

import puremoe as pm
from tests.ranks import PATIENCE, Pool, on, pool


def run(mesh, f):
    return mesh.run(f, None)


def members(world, mesh, axis):
    """The global ranks along an axis, in its order."""
    rank = torch.tensor([world.rank], device=world.device)
    return run(mesh, lambda: pm.all_gather(rank, axis, dim=0)).tolist()


def test_sizes_are_checked_before_anything_starts():
    with pytest.raises(
        ValueError, match=r"process_mesh\(a=2, b=3\) has 6 ranks, but the job has 1"
    ):
        pm.process_mesh(a=2, b=3)
    assert not dist.is_initialized()
    for make in (pm.process_mesh, pm.simulated_mesh):
        with pytest.raises(ValueError, match='axis "a" has size 0, not a positive integer'):
            make(a=0)
        with pytest.raises(ValueError, match="name at least one axis"):
            make()
    with pytest.raises(ValueError, match="timeout is 0"):
        pm.process_mesh(a=1, timeout=0)


@on("gloo")
def test_meshes_live_side_by_side_and_are_dropped(world):
    with pytest.raises(ValueError, match="has 8 ranks, but the job has 4"):
        pm.process_mesh(a=2, b=4)
    kept, descriptors = world.mesh(a=2, b=2), []
    for _ in range(3):
        with pm.process_mesh(a=4, timeout=PATIENCE) as mesh:
            assert mesh.coordinates == {"a": world.rank}
            assert members(world, mesh, "a") == [0, 1, 2, 3]
            assert members(world, kept, "a") == [world.rank % 2, world.rank % 2 + 2]
        with pytest.raises(RuntimeError, match="has been closed"):
            members(world, mesh, "a")
        descriptors.append(len(os.listdir("/dev/fd")))
    assert descriptors[-1] <= descriptors[0]


@on("gloo")
def test_a_device_mesh_is_wrapped_with_its_own_order_of_ranks(world):
    theirs = DeviceMesh("cpu", [[3, 0], [1, 2]], mesh_dim_names=("a", "b"))
    with pm.process_mesh(theirs) as mesh:
        assert mesh.device_mesh is theirs
        assert members(world, mesh, ("a", "b")) == [3, 0, 1, 2]
        assert members(world, mesh, "a") == ([3, 1] if world.rank % 2 else [0, 2])
        x, spec = torch.randn(4, 4), pm.P(("a", "b"))

        def transposed_and_summed(x):
            moved = pm.all_to_all(x, ("a", "b"), split_dim=1, concat_dim=0)
            return moved.T, pm.psum_scatter(x.T, ("a", "b"), dim=0)

        actual = pm.shard_map(transposed_and_summed, mesh, in_specs=spec, out_specs=spec)(x)
        torch.testing.assert_close(actual, (x.T, x.sum(0)[:, None]))
    dist.barrier(theirs.get_group("a"))  # Closing ours has left theirs working.

    with pm.process_mesh(
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    ) as part:
        assert members(world, part, "dp") == [world.rank % 2, world.rank % 2 + 2]
    with pytest.raises(ValueError, match="needs mesh_dim_names"):
        pm.process_mesh(init_device_mesh("cpu", (4,)))


@on("gloo")
def test_a_copy_of_a_module_shares_its_mesh_and_a_pickle_is_refused(world):
    module = torch.nn.Linear(2, 2)
    module.mesh = world.mesh(a=2, b=2)
    for copied in copy.deepcopy(module).mesh, copy.copy(module).mesh, copy.copy(module.mesh):
        assert copied is module.mesh
    with pytest.raises(TypeError, match=r"process_mesh\(a=2, b=2\) cannot be pickled"):
        pickle.dumps(module)
    module.mesh = pm.simulated_mesh(a=2)
    assert pickle.loads(pickle.dumps(copy.deepcopy(module))).mesh.shape == {"a": 2}


@on("gloo", "nccl")
def test_the_opt_in_check_catches_ranks_that_disagree(world):
    mesh, axis, odd = world.mesh(a=4, check=True), "a", world.rank == 2

    def ones(*shape, dtype=torch.float32):
        return {
            "fine": torch.ones(1, device=world.device),
            "w": torch.ones(shape).to(world.device, dtype),
        }

    shapes = r'0 has a sum of torch.float32 \[2, 3\] for x\["w"\] in psum.* rank 2 .* \[3, 2\]'
    with pytest.raises(ValueError, match=shapes):
        run(mesh, lambda: pm.psum(ones(3, 2) if odd else ones(2, 3), axis))
    with pytest.raises(ValueError, match=r"torch\.float32 .* rank 2 has a gather of torch\.int32"):
        x = ones(2, dtype=torch.int32 if odd else torch.float32)
        run(mesh, lambda: pm.all_gather(x, axis, dim=0))
    with pytest.raises(ValueError, match=r"rank 0 has a sum .* rank 2 has a gather"):
        run(mesh, lambda: pm.pmax(ones(2), axis) if odd else pm.psum(ones(2), axis))
    counts = torch.ones(4, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"\[rows, 2\] .* rank 2 .* \[rows, 3\]"):
        run(mesh, lambda: pm.ragged_all_to_all(ones(4, 2 + odd)["w"], counts, axis))

    def hides_the_rank(x):
        return pm.psum((pm.pvary(pm.psum(pm.pvary(x, axis), axis) * world.rank, axis)).sum(), axis)

    with pytest.raises(ValueError, match=r"x in pvary .* one rank has 0\.0 where another has 4\.0"):
        run(mesh, lambda: grad(hides_the_rank)(ones(2)["w"]))
    assert run(mesh, lambda: pm.psum(ones(2), axis))["w"].tolist() == [4, 4]


TIMEOUT = 3


def lose_rank_3(world, how):
    """Ranks 1 and 2 each share a sub-group with rank 3. Returns how long they took to raise."""
    dist.barrier()  # The timeout also limits connecting, so start on that together.
    mesh = pm.process_mesh(a=2, b=2, timeout=TIMEOUT)
    dist.barrier()
    if world.rank == 3 and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if world.rank in (1, 2):
        start, axis = time.monotonic(), "a" if world.rank == 1 else "b"
        with pytest.raises(RuntimeError, match=f'mesh axis "{axis}".* within {TIMEOUT} s'):
            run(mesh, lambda: pm.psum(torch.ones(3), axis))
        return time.monotonic() - start
    return None


def test_an_absent_rank_makes_the_others_raise():
    waits = pool("gloo", 4).run(lose_rank_3, "absent")[1:3]
    # The upper bound only tells the mesh's timeout from the much longer one of the whole job.
    assert all(0.9 * TIMEOUT < wait < PATIENCE / 4 for wait in waits)


def test_a_killed_rank_makes_the_others_raise():
    waits = Pool("gloo", 4).run(lose_rank_3, "killed", may_die=[3])[1:3]
    assert all(wait < PATIENCE / 4 for wait in waits)


def process_id(world):
    return os.getpid()


def test_a_rank_that_dies_between_tests_fails_only_the_next():
    os.kill(pool("gloo", 2).run(process_id)[1], signal.SIGKILL)
    pool("gloo", 2)._processes[1].join()
    with pytest.raises(pytest.fail.Exception, match="rank 1: died with exit code -9"):
        pool("gloo", 2).run(process_id)
    assert len(pool("gloo", 2).run(process_id)) == 2


def lose_an_nccl_rank(world, how):
    dist.all_reduce(torch.zeros(1, device=world.device))
    torch.cuda.synchronize()  # The timeout also limits connecting, so start on that together.
    mesh = pm.process_mesh(a=2, timeout=5, blocking=True)
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
    x = torch.ones(2, device=world.device)
    assert run(mesh, lambda: pm.psum(x, "a")).tolist() == [2, 2]
    if world.rank == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else None
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r'mesh axis "a".* within 5 s'):
        run(mesh, lambda: pm.psum(x, "a"))
    return time.monotonic() - start


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["absent", "killed"])
def test_a_blocking_nccl_mesh_raises_when_a_rank_is_lost(how):
    wait = pool("nccl", 2).run(lose_an_nccl_rank, how, may_die=[1])[0]
    assert wait < PATIENCE / 4 and (how == "killed" or wait > 4.5)


@on("gloo")
def test_blocking_changes_no_result(world):
    with pm.process_mesh(a=2, b=2, timeout=PATIENCE, blocking=True) as mesh:
        assert members(world, mesh, ("b", "a")) == [0, 2, 1, 3]
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


PROGRAM = """
import torch, puremoe as pm
mesh = pm.process_mesh(dp=2, backend="gloo")
total = pm.shard_map(lambda x: pm.psum(x.sum(), "dp"), mesh, in_specs=pm.P("dp"), out_specs=pm.P())
print(f"rank {mesh.coordinates['dp']} on {mesh.device}: {total(torch.arange(4))}")
"""


def test_torchrun_starts_a_mesh(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    root = Path(pm.__file__).parents[1]
    done = subprocess.run(
        [*launcher, *loopback, tmp_path / "program.py"],
        env={**os.environ, "PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert "rank 0 on cpu: 6" in done.stdout and "rank 1 on cpu: 6" in done.stdout
