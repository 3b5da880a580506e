"""Run a test on a simulated mesh and on real ranks, which are kept between tests.

    @on("simulated", "gloo", "nccl")
    def test_something(world):
        mesh = world.mesh(dp=2, ep=2)
        x = torch.randn(4, 3).to(world.device)   # every rank has the same seed

The body runs on each rank, so it takes parameters that can be pickled but no fixtures. NCCL ranks
share one GPU, and their tests are marked `gpu`. All traffic stays on the loopback interface.
"""

import atexit
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import puremoe as pm
from puremoe.kernels.runtime import communication

# Generous, because the machine may be busy: only a test that hangs waits this long.
PATIENCE = 180
# How long the other ranks get to finish once one has failed.
GRACE = 5


class World:
    """What a test knows of where it runs. A simulated world has no `rank`."""

    def __init__(self, kind, rank=None, size=None):
        self.kind, self.rank, self.size = kind, rank, size
        self.real = rank is not None
        self.device = torch.device("cuda" if kind in ON_GPU else "cpu")
        self._meshes = {}

    def mesh(self, *, check=False, **sizes):
        if not self.real:
            return pm.simulated_mesh(**sizes)
        key = check, *sizes.items()
        if key not in self._meshes:
            self._meshes[key] = pm.process_mesh(timeout=PATIENCE, check=check, **sizes)
        return self._meshes[key]


ON_GPU = ("simulated-gpu", "nccl")
EVERYWHERE = ("simulated", "gloo", *ON_GPU)


def on(*kinds, ranks=4):
    """Run the test in each of these kinds of world; with none given, in all of them."""
    params = [
        pytest.param(kind, marks=[pytest.mark.gpu] if kind in ON_GPU else [])
        for kind in kinds or EVERYWHERE
    ]

    def decorate(test):
        @functools.wraps(test)
        def launch(world, **kwargs):
            if world.startswith("simulated"):
                test(World(world), **kwargs)
            else:
                pool(world, ranks).run(test, **kwargs)

        return pytest.mark.parametrize("world", params)(launch)

    return decorate


_pools = {}


def pool(backend, size):
    """This process's ranks of that kind. A failure ends them, and the next test gets new ones."""
    if (backend, size) not in _pools or _pools[backend, size].closed:
        _pools[backend, size] = Pool(backend, size)
    return _pools[backend, size]


@pytest.fixture(autouse=True, scope="module")
def free_the_gpu():
    """All of pytest's workers share one GPU, which cannot hold the idle ranks of each."""
    yield
    for (backend, _), ranks in _pools.items():
        if backend == "nccl":
            ranks.close()
    torch.cuda.empty_cache()


class Pool:
    """Processes that wait for functions to run, in one process group if they are `joined`."""

    def __init__(self, backend, size, *, joined=True):
        # Forking from a server imports torch once for all ranks, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if backend == "nccl" else "forkserver")
        if backend != "nccl":
            context.set_forkserver_preload(["torch._dynamo", "pytest"])
        self.closed, self._pipes, self._processes = False, [], []
        self._folder = tempfile.TemporaryDirectory(prefix="puremoe-ranks-")
        for rank in range(size):
            ours, theirs = context.Pipe()
            args = backend, rank, size, self._folder.name if joined else None, theirs
            self._processes.append(context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        atexit.register(self.close)

    def run(self, f, *args, may_die=(), **kwargs):
        """Each rank's `f(world, *args, **kwargs)`. `f` is defined at the top of its module."""
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # A dead rank is reported below.
                pipe.send((f.__module__, f.__name__, args, kwargs))
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, failures = [None] * len(waiting), []
        deadline = time.monotonic() + PATIENCE
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = pipe.recv()
                except (EOFError, ConnectionError):
                    self._processes[rank].join(GRACE)
                    code = self._processes[rank].exitcode
                    failure = None if rank in may_die else f"died with exit code {code}"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        failures += [f"rank {rank}: did not finish" for rank in waiting.values()]
        if failures or may_die:
            self.close()
        if failures:
            # The first to arrive need not be the cause, which may have been another rank's.
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()


def _serve(backend, rank, size, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # NCCL refuses two ranks on one GPU, unless it takes them for ranks on different hosts.
    os.environ["NCCL_HOSTID"] = f"puremoe-rank-{rank}"
    torch.set_num_threads(1)
    communication.CARRIED_BYTES = 16 * size  # Or most tests would never reach gloo.
    for message in ("There is a performance drop", "puremoe"):
        warnings.filterwarnings("error", message)
    warnings.filterwarnings("ignore", "puremoe.* more than two parts")
    if backend == "nccl":
        os.environ["LOCAL_RANK"] = "0"  # Newer torch binds NCCL to this GPU, whichever is current.
        torch.cuda.set_device(0)
    if folder:
        dist.init_process_group(
            backend,
            store=dist.FileStore(f"{folder}/store", size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=PATIENCE),
        )
    world = World(backend, rank, size)
    while True:
        try:
            module, name, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            f = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            pipe.send((f(world, *args, **kwargs), None))
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send((None, traceback.format_exc()))
