"""How a mesh starts on machines other than this one, which are mocked."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import puremoe as pm
from puremoe import launch
from tests.ranks import PATIENCE, Pool, on

GLOO_ON_GPUS = "cpu:gloo,cuda:gloo"


@contextlib.contextmanager
def gpus(count, current=0):
    """A host with so many GPUs, on which CUDA has been initialised."""
    state = [current]
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: state[-1],
        "set_device": state.append,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
    ):
        yield


def wait_for_all():
    """gloo fails on a rank that is still connecting when another closes the group."""
    dist.all_reduce(torch.zeros(1))


def launched(rank, size, per_host):
    env = {"RANK": rank, "WORLD_SIZE": size}
    env |= {"LOCAL_RANK": rank % per_host, "LOCAL_WORLD_SIZE": per_host}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()})


@contextlib.contextmanager
def bound_to(index):
    """What `init_process_group(device_id=index)` leaves behind."""
    dist.group.WORLD.bound_device_id = None if index is None else torch.device("cuda", index)
    try:
        yield
    finally:
        dist.group.WORLD.bound_device_id = None


@on("gloo")
def test_a_rank_takes_the_gpu_of_its_local_rank_unless_the_program_chose(world):
    unchosen, unbound, backwards = [0] * 4, [None] * 4, [3, 2, 1, 0]
    for count, per_host, chosen, bound, expected in [
        (4, 4, unchosen, unbound, [0, 1, 2, 3]),
        (4, 2, unchosen, unbound, [0, 1, 0, 1]),
        (3, 4, unchosen, unbound, [0, 1, 2, 0]),
        (4, 4, backwards, unbound, backwards),
        (4, 2, [1, 0, 0, 0], unbound, [1, 0, 0, 1]),
        (4, 4, unchosen, backwards, backwards),
    ]:
        rank = world.rank
        with launched(rank, 4, per_host), gpus(count, chosen[rank]), bound_to(bound[rank]):
            for _ in range(2):
                with pm.process_mesh(a=4, backend=GLOO_ON_GPUS, timeout=PATIENCE) as mesh:
                    assert mesh.device == torch.device("cuda", expected[rank])
                    assert torch.cuda.current_device() == expected[rank]
                    wait_for_all()


def test_the_commands_take_the_gpu_of_the_local_rank():
    with launched(5, 8, 4), gpus(4):
        launch.choose_gpu()
        assert torch.cuda.current_device() == 1


@on("gloo")
def test_groups_do_not_inherit_the_device_that_would_connect_them(world):
    with bound_to(0), pm.process_mesh(a=2, b=2, backend="gloo", timeout=PATIENCE) as mesh:
        assert [group.bound_device_id for group in mesh.device_mesh.get_all_groups()] == [None] * 2
        assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
        wait_for_all()


@pytest.mark.skipif(
    not (dist.is_nccl_available() and hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")),
    reason="this torch's NCCL groups are lazy unasked",
)
@on("gloo")
def test_nccl_groups_are_asked_to_be_lazy_on_the_chosen_gpu(world):
    with gpus(4, current=2), mock.patch.object(dist, "new_group") as new_group:
        pm.process_mesh(a=2, b=2, backend="nccl").close()
    asked = [call.kwargs for call in new_group.call_args_list if call.kwargs["backend"] != "gloo"]
    assert [(x["pg_options"].lazy_init, x["device_id"].index) for x in asked] == [(True, 2)] * 5


def connect_one_axis(world, folder):
    """How many communicators this rank has after each step, by NCCL's own log."""
    log = Path(folder, f"nccl-{world.rank}.log")
    # NCCL reads these at its first call.
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(log))
    dist.init_process_group(
        "nccl",
        store=dist.FileStore(f"{folder}/store", world.size),
        rank=world.rank,
        world_size=world.size,
        device_id=torch.device("cuda", 0),
    )

    def communicators():
        torch.cuda.synchronize()
        return log.read_text().count("Init COMPLETE")

    before = communicators()
    mesh = pm.process_mesh(a=2, b=1, timeout=PATIENCE)
    made = communicators()
    total = mesh.run(lambda: pm.psum(torch.ones(1, device=mesh.device), "a"), None)
    assert total.item() == 2
    return before, made, communicators()


@pytest.mark.gpu
def test_after_an_eager_start_only_the_axis_in_use_connects(tmp_path):
    with contextlib.closing(Pool("nccl", 2, joined=False)) as ranks:
        assert ranks.run(connect_one_axis, tmp_path) == [(1, 1, 2)] * 2


def start_on_windows(world, port):
    """A GPU, but neither NCCL nor `HashStore`. With no port, a process that is alone."""
    vars(dist).pop("HashStore", None)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(gpus(2))
        stack.enter_context(mock.patch.object(dist, "is_backend_available", "gloo".__eq__))
        if port:
            os.environ.update(meeting, TORCHELASTIC_USE_AGENT_STORE="True")
            stack.enter_context(launched(world.rank, 2, 2))
            stack.enter_context(pytest.warns(match="no nccl, so GPUs talk by gloo"))
        mesh = pm.process_mesh(a=2 if port else 1, timeout=PATIENCE)
    total = mesh.run(lambda: pm.psum(torch.ones(()), "a"), None)
    backend = dist.get_backend()
    dist.destroy_process_group()
    return str(mesh.device), backend, total.item()


def test_a_mesh_starts_on_windows():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with contextlib.closing(Pool("gloo", 2, joined=False)) as ranks:
        assert ranks.run(start_on_windows, None) == [("cuda:0", GLOO_ON_GPUS, 1)] * 2
        together = ranks.run(start_on_windows, store.port)
    assert together == [("cuda:0", GLOO_ON_GPUS, 2), ("cuda:1", GLOO_ON_GPUS, 2)]


WITHOUT_DISTRIBUTED = """
import importlib.machinery

create = importlib.machinery.ExtensionFileLoader.create_module

def create_without_c10d(loader, spec):
    module = create(loader, spec)
    if spec.name == "torch._C":
        for name in "_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init":
            vars(module).pop(name, None)
    return module

importlib.machinery.ExtensionFileLoader.create_module = create_without_c10d

import torch, puremoe as pm

assert not torch.distributed.is_available()
total = lambda x: pm.psum(x.sum(), "a")
mesh = pm.simulated_mesh(a=2)
print(pm.shard_map(total, mesh, in_specs=pm.P("a"), out_specs=pm.P())(torch.arange(4)))
pm.process_mesh(a=1)
"""


def test_a_torch_without_distributed_simulates_and_refuses_real_ranks():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_DISTRIBUTED],
        cwd=Path(pm.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.stdout == "tensor(6)\n", done.stderr
    assert "process_mesh: this torch was built without torch.distributed" in done.stderr
