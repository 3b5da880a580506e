"""Two processes at one folder, and file systems that are not this one's."""

import errno
import os
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import safetensors
import safetensors.torch

import puremoe as pm
from puremoe.checkpoint import manifest
from tests.checkpoint.test_checkpoint import assert_holds, shards, small


def interrupted(owner, name, other, *, after):
    """Runs `other` once, just before or after the next call of `owner.name`."""
    real, pending = getattr(owner, name), [other]

    def call(*args, **kwargs):
        if pending and not after:
            pending.pop()()
        result = real(*args, **kwargs)
        if pending:
            pending.pop()()
        return result

    return mock.patch.object(owner, name, call)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "call",
    [(manifest, "read"), (safetensors, "safe_open"), (manifest, "tensor_checksum")],
    ids=lambda call: call[1],
)
def test_a_load_beside_a_save_gives_the_old_checkpoint_or_the_new(call, after, tmp_path):
    pm.save(tmp_path, small(1))
    with interrupted(*call, lambda: pm.save(tmp_path, small(2)), after=after):
        loaded = pm.load(tmp_path, like=small(0))
    assert loaded["w"].eq(loaded["step"]).all() and loaded["b"][0] == loaded["step"] > 0
    assert_holds(tmp_path, 2)


def failure(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def for_folders(name, number):
    real = getattr(os, name)

    def call(target, *args, **kwargs):
        is_folder = os.path.isdir(target) and "dir_fd" not in kwargs  # As rmtree passes.
        return failure(number)() if is_folder else real(target, *args, **kwargs)

    return mock.patch.object(os, name, call)


def flushing_only_what_is_writable():
    import fcntl

    def fsync(descriptor):
        assert not stat.S_ISDIR(os.fstat(descriptor).st_mode)
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            failure(errno.EBADF)()

    return mock.patch.object(os, "fsync", fsync)


def busy_at_first():
    real, busy = Path.replace, iter([True, True, False] * 9)

    def replace(source, target):
        return failure(errno.EACCES)() if next(busy) else real(source, target)

    return mock.patch.object(Path, "replace", replace)


SYSTEMS = {
    "SMB": lambda: [
        for_folders("fsync", errno.EINVAL),
        mock.patch.object(Path, "chmod", failure(errno.EPERM)),
    ],
    "NFS without locks": lambda: [mock.patch("fcntl.flock", failure(errno.ENOLCK))],
    "Lustre without locks": lambda: [mock.patch("fcntl.flock", failure(errno.ENOSYS))],
    "a lock with its own error": lambda: [mock.patch("fcntl.flock", failure(524))],
    "Windows": lambda: [
        for_folders("open", errno.EACCES),
        flushing_only_what_is_writable(),
        busy_at_first(),
    ],
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_saving_on_another_file_system(system, tmp_path):
    with ExitStack() as stack:
        for patch in SYSTEMS[system]():
            stack.enter_context(patch)
        pm.save(tmp_path, small(1))
        pm.save(tmp_path, small(2))
        assert_holds(tmp_path, 2)
    assert len(shards(tmp_path)) == 1


def test_a_flush_that_really_fails_is_an_error(tmp_path):
    pm.save(tmp_path, small(1))
    with for_folders("fsync", errno.EIO), pytest.raises(OSError, match="Input/output"):
        pm.save(tmp_path, small(2))
    assert_holds(tmp_path, 1)


def test_saving_without_fcntl(tmp_path):
    code = (
        "import sys, torch; sys.modules['fcntl'] = None\n"
        "for name in [name for name in sys.modules if 'filelock' in name]: del sys.modules[name]\n"
        "import puremoe as pm; pm.save(sys.argv[1], 1); pm.save(sys.argv[1], 2)"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    assert pm.load(tmp_path, like=0) == 2


@pytest.mark.parametrize(
    "call", [(safetensors.torch, "save_file"), (manifest, "encode")], ids=lambda call: call[1]
)
def test_without_locks_two_saves_at_once_leave_a_whole_checkpoint(call, tmp_path):
    pm.save(tmp_path, small(1))
    with (
        mock.patch("fcntl.flock", failure(errno.ENOLCK)),
        interrupted(*call, lambda: pm.save(tmp_path, small(3)), after=True),
        pytest.raises(RuntimeError, match="another process is saving"),
    ):
        pm.save(tmp_path, small(2))
    assert_holds(tmp_path, 3)
