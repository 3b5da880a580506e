"""Reading text as people save it, and cutting it into training windows."""

import json
import shlex
import sysconfig
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import puremoe as pm

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings"}


class Encoding(NamedTuple):
    """A codec's name, and the file or folder that it is for; with ``None``, it is for all."""

    name: str
    path: Path | None = None


class Corpus(NamedTuple):
    data: Tensor
    files: list[Path]  # Those that gave the bytes.
    binary: list[Path]  # Those in a folder that were passed over.


def read(paths: Sequence[Path]) -> Tensor:
    """The bytes of these files and folders; with none, of the sources of Python's library."""
    return collect(paths).data


def collect(
    paths: Sequence[Path],
    encodings: Sequence[Encoding] = (),
    ignore: Callable[[Path], bool] = lambda file: False,
) -> Corpus:
    """What ``read`` gives, and where it came from. ``ignore`` picks files in folders."""
    if paths:
        found = [pair for path in paths for pair in _read_path(path, encodings, ignore)]
    else:
        found = [(file, file.read_bytes()) for file in _standard_library()]
        if not found:
            raise ValueError("this Python has no library sources to train on; name a text file")
    joined = bytearray(b"\n").join(text for _, text in found if text is not None)
    return Corpus(
        torch.frombuffer(joined, dtype=torch.uint8),
        [file for file, text in found if text is not None],
        [file for file, text in found if text is None],
    )


def split(text: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """The first nine tenths to train on, and the last to hold out."""
    held = max(len(text) // 10, context + 1)
    if len(text) < held + context + 1:
        raise ValueError(
            f"the text has {len(text)} bytes, but --context {context} needs {2 * context + 2}; "
            "give more text or lower --context"
        )
    return text[:-held], text[-held:]


def random_windows(key: Tensor, text: Tensor, count: int, context: int) -> Tensor:
    """``[count, context + 1]`` bytes: the inputs, and one later the targets."""
    # float32 could not reach every byte of a long text, and Apple's GPUs have no float64.
    starts = pm.uniform(key.cpu(), [count], dtype=torch.float64) * (len(text) - context)
    return _windows(text, starts.long().to(text.device, non_blocking=text.is_cuda), context)


def spaced_windows(text: Tensor, count: int, context: int) -> Tensor:
    """At most ``count`` windows, spread evenly and with no target in two of them."""
    count = min(count, (len(text) - 1) // context)
    starts = torch.arange(count, device=text.device) * ((len(text) - 1) // count)
    return _windows(text, starts, context)


def unigram_bits(train: Tensor, targets: Tensor) -> float:
    """Bits for each target byte, from the training text's byte frequencies alone."""
    counts = train.bincount(minlength=256).cpu().double() + 1
    return float(-(counts / counts.sum()).log2()[targets.cpu()].mean())


def _windows(text: Tensor, starts: Tensor, context: int) -> Tensor:
    return text[starts[:, None] + torch.arange(context + 1, device=text.device)].long()


def _read_path(
    path: Path, encodings: Sequence[Encoding], ignore: Callable[[Path], bool]
) -> list[tuple[Path, bytes | None]]:
    """Each file that is not empty, with its text."""
    if not path.exists():
        raise ValueError(f"TEXT {str(path)!r} does not exist; name a text file or a folder of them")
    files, problem = [path], "is empty; name a file that holds plain text"
    if path.is_dir():
        files = [file for file in _visible_files(path) if not ignore(file)]
        problem = "holds no text file; name a folder that does"
    found = [(file, _decode(file, _encoding_of(file, encodings))) for file in files]
    if not any(text for _, text in found):
        if binary := [file for file, text in found if text is None]:
            problem = (
                f"is not text: {binary[0].name} holds zero bytes. If that is UTF-16 or UTF-32, it "
                "is damaged or needs --encoding, such as utf-16-le"
            )
        raise ValueError(f"TEXT {str(path)!r} {problem}")
    return [(file, text) for file, text in found if text != b""]


def _visible_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    ]


def _encoding_of(file: Path, encodings: Sequence[Encoding]) -> str | None:
    """The one that was given for the file itself, or for the nearest folder above it."""
    names = {path and path.resolve(): name for name, path in encodings}
    places = [file.resolve(), *file.parent.resolve().joinpath(file.name).parents, None]
    return next((names[place] for place in places if place in names), None)


def _decode(path: Path, encoding: str | None) -> bytes | None:
    """A file as UTF-8 with Unix line ends and composed accents, or ``None`` if it is binary."""
    with path.open("rb") as file:
        if bytes(8) in file.peek():  # No need to read the rest, which may be vast.
            return None
        raw = file.read()
    try:
        # JSON's rule serves any text: the first four bytes tell UTF-8, UTF-16 and UTF-32 apart.
        text = raw.decode(encoding or json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        if 0 in raw:
            return None
        offset = len(raw) - len(error.object) + error.start  # The codec may have dropped a mark.
        raise ValueError(
            f"TEXT {str(path)!r} is not valid {encoding or error.encoding} at byte {offset} "
            f"({error.reason}). It is damaged there, or has another encoding: name that for all "
            f"files, as in --encoding cp1252, or for one, as in --encoding "
            f"{shlex.quote(f'{path}=cp1252')}"
        ) from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return None if "\0" in text else unicodedata.normalize("NFC", text).encode()


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.name not in _NOT_THE_LIBRARY]
    return sorted([*root.glob("*.py"), *(file for path in packages for file in path.glob("*.py"))])
