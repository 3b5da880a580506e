"""Whether the CPU backend can run here."""

from puremoe.kernels.cpu import library


def problem(index: int | None) -> str | None:
    """Why it cannot run, or ``None`` if it can."""
    try:
        library.load(library.best())
    except OSError as error:
        return str(error)
    return None
