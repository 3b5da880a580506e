"""Reading text as people save it, and cutting it into training windows."""

import codecs
import sysconfig
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import puremoe as pm

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings"}


def read(paths: Sequence[Path]) -> Tensor:
    """The bytes of these files and folders; with none, of the sources of Python's library."""
    if paths:
        texts = [text for path in paths for text in _read_path(path)]
    else:
        texts = [path.read_bytes() for path in _standard_library()]
        if not texts:
            raise ValueError("this Python has no library sources to train on; name a text file")
    return torch.frombuffer(bytearray(b"\n".join(texts)), dtype=torch.uint8)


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
    starts = pm.uniform(key, [count], dtype=torch.float64) * (len(text) - context)
    return _windows(text, starts.long(), context)


def spaced_windows(text: Tensor, count: int, context: int) -> Tensor:
    """At most ``count`` windows, spread evenly and with no target in two of them."""
    count = min(count, (len(text) - 1) // context)
    starts = torch.arange(count, device=text.device) * ((len(text) - 1) // count)
    return _windows(text, starts, context)


def unigram_bits(train: Tensor, targets: Tensor) -> float:
    """Bits for each target byte, from the training text's byte frequencies alone."""
    counts = train.bincount(minlength=256).double() + 1
    return float(-(counts / counts.sum()).log2()[targets].mean())


def _windows(text: Tensor, starts: Tensor, context: int) -> Tensor:
    return text[starts[:, None] + torch.arange(context + 1, device=text.device)].long()


def _read_path(path: Path) -> list[bytes]:
    if not path.exists():
        raise ValueError(f"TEXT {str(path)!r} does not exist; name a text file or a folder of them")
    if not path.is_dir():
        text = _decode(path)
        if not text:
            problem = (
                "is not text, as it holds zero bytes or broken UTF-16"
                if text is None
                else "is empty"
            )
            raise ValueError(f"TEXT {str(path)!r} {problem}; name a file that holds plain text")
        return [text]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    texts = [text for text in map(_decode, files) if text]
    if not texts:
        raise ValueError(f"TEXT {str(path)!r} holds no text file; name a folder that does")
    return texts


def _decode(path: Path) -> bytes | None:
    """A file as UTF-8 with Unix line ends and composed accents, or ``None`` if it is binary."""
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    if encoding is None and 0 in raw:
        # Unmarked UTF-16 shows by its spaces and line ends, whose zero bytes keep to one side.
        even, odd = raw[::2].count(0), raw[1::2].count(0)
        if min(even, odd) * 10 > max(even, odd) or max(even, odd) * 40 < len(raw):
            return None
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    for name in [encoding] if encoding else ["utf-8", "cp1252", "latin-1"]:
        try:
            text = raw.decode(name)
        except UnicodeDecodeError:
            continue
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
        return None if "\0" in text else text.encode()
    return None


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.name not in _NOT_THE_LIBRARY]
    return sorted([*root.glob("*.py"), *(file for path in packages for file in path.glob("*.py"))])
