"""Flushing, locking and replacing files, on Unix, Windows and network mounts alike."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

LOCK = ".lock"

_NOT_OFFERED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def attempts() -> Iterator[None]:
    """For what fails only while another process is at the same files. It lasts about a second."""
    for _ in range(100):
        yield
        time.sleep(0.01)


@contextmanager
def lock(folder: Path, *, wait: bool) -> Iterator[None]:
    """Keep other writers out, where the file system has locks. If busy, a ``TimeoutError``."""
    from filelock import FileLock

    with ExitStack() as stack:
        try:
            # A soft lock would outlive a killed job, and shut out the one that resumes it.
            stack.enter_context(FileLock(folder / LOCK, blocking=wait, fallback_to_soft=False))
        except TimeoutError:
            raise
        except OSError:  # Cluster file systems that have no locks each say so in their own way.
            pass
        yield


def flush_file(path: Path) -> None:
    with path.open("r+b") as file, _if_offered():  # Windows flushes only what is open for writing.
        os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    """Have its list of files reach the disk."""
    with suppress(PermissionError), _if_offered():  # Windows does not open folders.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError), _if_offered():  # Some mounts give all files one mode.
        path.chmod(mode)


def replace(source: Path, target: Path) -> None:
    patiently(lambda: source.replace(target))


def patiently(f: Callable[[], T]) -> T:
    """Windows neither replaces a file that is being read, nor opens one that is being replaced."""
    for _ in attempts():
        with suppress(PermissionError):
            return f()
    return f()


@contextmanager
def _if_offered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
