"""Checkpoints that several ranks write and read."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import puremoe as pm
from puremoe import P
from puremoe.checkpoint import manifest
from tests.checkpoint.training import train
from tests.ranks import PATIENCE, pool

LAYOUTS = [
    P(),
    P("a"),
    P(None, ("b", "a")),
    P("b", "a", parts={1: 2}),
    P(None, ("a", "b"), parts={1: 3}),
]


def across_layouts(world, folder):
    mesh, whole = world.mesh(a=2, b=2), torch.randn(4, 24).to(world.device)
    held = [pm.to_local(whole, mesh, spec) for spec in LAYOUTS]
    pm.save(folder, held, mesh=mesh, specs=LAYOUTS)
    for spec, shard in zip(LAYOUTS, held, strict=True):
        like = [torch.empty_like(shard)] * len(LAYOUTS)
        assert all(torch.equal(x, shard) for x in pm.load(folder, like=like, mesh=mesh, specs=spec))
    return whole.cpu().tolist()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_any_layout_loads_into_any_other_and_each_entry_is_written_once(tmp_path, backend):
    whole = torch.tensor(pool(backend, 4).run(across_layouts, tmp_path)[0])
    assert all(torch.equal(x, whole) for x in pm.load(tmp_path, like=[whole] * len(LAYOUTS)))
    files = [load_file(path) for path in tmp_path.glob("shards-*/*.safetensors")]
    assert len(files) == 4 and all(files)
    assert sum(x.numel() for file in files for x in file.values()) == len(LAYOUTS) * whole.numel()


def start(world, folder):
    losses, held = train(world.mesh(dp=1, ep=2), 3, save=folder)
    return losses, as_lists(held)


def resume(world, folder, dp, ep):
    mesh = world.mesh(dp=dp, ep=ep)
    return as_lists(train(mesh, 0, resume=folder)[1]), train(mesh, 3, resume=folder)[0]


def as_lists(held):
    return [x.tolist() for x in pm.pure.tree.leaves(held)]


def test_training_stopped_on_two_ranks_goes_on_on_one_or_four(tmp_path):
    unbroken = train(None, 6)[0]
    first, saved = pool("gloo", 2).run(start, tmp_path)[0]
    alone = as_lists(train(None, 0, resume=tmp_path)[1]), train(None, 3, resume=tmp_path)[0]
    others = [pool("gloo", 4).run(resume, tmp_path, *sizes) for sizes in ((1, 4), (2, 2))]
    for restored, rest in alone, *itertools.chain(*others):
        assert restored == saved
        assert first + rest == pytest.approx(unbroken, rel=1e-9)


def fail_together(world, folder):
    mesh, mine = world.mesh(ep=2), {"w": torch.full((2,), float(world.rank))}
    sharded = {"mesh": mesh, "specs": P("ep")}
    pm.save(folder, {"seconds": 1.5 + world.rank}, mesh=mesh, check_replicated=False)
    assert pm.load(folder, like={"seconds": 0.0}, mesh=mesh) == {"seconds": 1.5}
    pm.save(folder, mine, **sharded)
    with pytest.raises(ValueError, match=r'copies of tree\["w"\] differ'):
        pm.save(folder, mine, mesh=mesh)
    with pytest.raises(ValueError, match=r'tree\["w"\] is float32 \[2\] on rank 0, but .*\[4\] on'):
        pm.save(folder, {"w": torch.ones(1 + world.rank)}, **sharded)
    with pytest.raises(ValueError, match=r'tree\["step"\] is 0 on rank 0, but 1 on rank 1'):
        pm.save(folder, {"step": world.rank}, mesh=mesh)
    with pytest.raises(FileNotFoundError, match="all ranks must share"):
        pm.save(folder / "elsewhere" if world.rank else folder, mine, **sharded)
    with ExitStack() as stack:
        if world.rank == 1:
            stack.enter_context(mock.patch("os.fsync", side_effect=OSError("No space left")))
        with pytest.raises(OSError, match="No space left"):
            pm.save(folder, {"w": torch.ones(2)}, **sharded)
    assert torch.equal(pm.load(folder, like=mine, **sharded)["w"], mine["w"])
    with pytest.raises(ValueError, match=r"is float32 \[8\], from shards of \[4\], but .* \[4\]"):
        pm.load(folder, like={"w": torch.ones(4)}, **sharded)

    (shards,) = folder.glob("shards-*")
    if world.rank == 1:
        path = shards / "rank-1.safetensors"
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    torch.distributed.barrier()
    with pytest.raises(ValueError, match=r"rank-1\.safetensors is corrupted"):
        pm.load(folder, like=mine, **sharded)


def test_what_fails_on_one_rank_raises_on_all_and_loses_nothing(tmp_path):
    pool("gloo", 2).run(fail_together, tmp_path)


def load_ties(world, folder):
    where = {"mesh": world.mesh(ep=2), "specs": P("ep")}
    w, half_equal = torch.zeros(2), torch.full((2,), float(world.rank))
    pm.save(folder, [w, w, half_equal], **where)
    first, second, third = pm.load(folder, like=[w] * 3, **where)
    assert second is first and third is not first and third.equal(half_equal)


def test_all_ranks_tie_the_same_leaves(tmp_path):
    pool("gloo", 2).run(load_ties, tmp_path)


def load_beside_a_save(world, folder):
    mesh, read = world.mesh(ep=2), manifest.read
    pm.save(folder, torch.ones(2), mesh=mesh, specs=P("ep"))

    def read_after_a_save(path):
        """Rank 0 has the old manifest by the time that rank 1 saves."""
        patch.stop()
        old = read(path)
        torch.distributed.barrier()
        if world.rank:
            pm.save(folder, torch.full((4,), 2.0))
        return read(path) if world.rank else old

    (patch := mock.patch.object(manifest, "read", read_after_a_save)).start()
    return pm.load(folder, like=torch.ones(2), mesh=mesh, specs=P("ep")).tolist()


def test_ranks_that_load_beside_a_save_get_the_same_checkpoint(tmp_path):
    assert pool("gloo", 2).run(load_beside_a_save, tmp_path) == [[2, 2], [2, 2]]


@pytest.fixture
def hosts():
    """Two new network namespaces, at 192.0.2.1 and .2, joined by a cable and to nothing else."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root, and the ip command of iproute2")
    names = [f"puremoe-{os.getpid()}-{i}" for i in range(2)]

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True, text=True, check=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for i, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{i + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


@pytest.mark.slow
def test_two_hosts_train_together(hosts, tmp_path):
    env = {
        **os.environ,
        "PYTHONPATH": str(Path(pm.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "cable",
    }
    meeting = "--nnodes=2", "--nproc-per-node=1", "--master-addr=192.0.2.1", "--master-port=29500"
    program = Path(__file__).with_name("training.py"), tmp_path
    with ExitStack() as stack:
        runs = []
        for i, host in enumerate(hosts):
            torchrun = sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={i}"
            command = "ip", "netns", "exec", host, *torchrun, *program
            run = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
            runs.append(stack.enter_context(run))
            stack.callback(run.terminate)  # torchrun passes it on to its worker.
        outputs = [run.communicate(timeout=PATIENCE)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    unbroken = train(None, 4)[0]
    for output in outputs:
        losses = json.loads(output) + train(None, 1, resume=tmp_path)[0]
        assert losses == pytest.approx(unbroken, rel=1e-9)
