"""Checking where a run will write, since it is better to fail before the training than after."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from puremoe.checkpoint.writing import is_reserved
from puremoe.lm import chart
from puremoe.plot.canvas import require_matplotlib


def check(
    report: Path | None, plot: Path | None, checkpoint: Path | None, texts: Sequence[Path]
) -> None:
    """Raises unless each can be written, and would replace neither a text nor one of the others."""
    for flag, path in ("--report", report), ("--plot", plot):
        if path is None:
            continue
        if not _can_write_file(path):
            raise ValueError(f"{flag} {path} cannot be written; name a file in a folder")
        if any(_is_same(path, text) for text in texts):
            raise ValueError(f"{flag} {path} would replace some of the text; name another file")
        is_above = checkpoint and _real(checkpoint).is_relative_to(_real(path))
        if is_above or is_saved(checkpoint, path):
            raise ValueError(f"{flag} {path} is in the way of --checkpoint; name another file")
    if report and plot and _is_same(report, plot):
        raise ValueError(f"--report and --plot are both {plot}; name two files")
    if plot:
        require_matplotlib()
        if plot.suffix.lower() not in chart.SUFFIXES:
            raise ValueError(f"--plot {plot} must end in {' or '.join(chart.SUFFIXES)}")
    if checkpoint:
        nearest = next(filter(os.path.lexists, (checkpoint, *checkpoint.absolute().parents)))
        if not _can_write_in(nearest):
            raise ValueError(
                f"--checkpoint {checkpoint} cannot be written, as {nearest} is no folder that "
                "takes new files; name another"
            )


def is_saved(checkpoint: Path | None, path: Path) -> bool:
    """Whether ``path`` is, or would be, one of the checkpoint's own files."""
    if checkpoint is None or not _real(path).parent.is_relative_to(_real(checkpoint)):
        return False
    return is_reserved(_real(path).relative_to(_real(checkpoint)).parts[0])


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else _real(a) == _real(b)


def _can_write_file(path: Path) -> bool:
    if path.exists() or _real(path).is_symlink():
        return not path.is_dir() and os.access(path, os.W_OK)
    return _can_write_in(_real(path).parent)


def _can_write_in(folder: Path) -> bool:
    try:  # Permissions do not tell the whole truth on network mounts or on Windows.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
