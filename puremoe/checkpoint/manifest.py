"""The file that says what a checkpoint holds. Replacing it is what commits a save.

It is JSON: ``{"format", "version", "checksum", "contents"}``. The contents are ``files``, each
safetensors file's size by its path, and ``leaves``, each leaf by its name. A leaf is either
``{"value"}`` or ``{"dtype", "shape", "pieces"}``, and a piece is a block of the whole tensor:
``{"file", "key", "start", "shape", "checksum"}``. Checksums are CRC-32.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

NAME = "manifest.json"
FORMAT = "puremoe checkpoint"
VERSION = 1

Json = dict[str, Any]


def encode(contents: Json) -> str:
    heading = {"format": FORMAT, "version": VERSION, "checksum": _checksum(contents)}
    return json.dumps({**heading, "contents": contents}) + "\n"


def read(folder: Path) -> Json:
    """The contents of the checkpoint in ``folder``."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"load: there is no checkpoint at {folder}: {path} is missing")
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"load: {path} is truncated or corrupted: {error}") from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f"load: {path} is corrupted, or was not written by puremoe")
    if found.get("version") != VERSION:
        raise ValueError(
            f"load: {path} has format version {found.get('version')}, but this puremoe reads "
            f"version {VERSION}. Install a newer puremoe."
        )
    if found.get("checksum") != _checksum(found.get("contents")):
        raise ValueError(f"load: {path} is corrupted: its checksum does not match its contents")
    return found["contents"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_checksum(x: Tensor) -> int:
    """Of a contiguous tensor on the CPU."""
    return zlib.crc32(x.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().data)


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
