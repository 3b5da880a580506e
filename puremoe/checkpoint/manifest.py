"""The file that says what a checkpoint holds. Replacing it is what commits a save.

It is JSON: ``{"format", "version", "checksum", "contents"}``. The contents are ``files``, each
safetensors file's size by its path, and ``leaves``, each leaf by its name. A leaf is either
``{"value"}``, with a ``"type"`` if JSON lacks it, or ``{"dtype", "shape", "pieces"}``. The pieces
are a grid of blocks that fills the tensor, each ``{"file", "key", "start", "shape", "checksum"}``.
Checksums are CRC-32. If ``move_experts`` has renumbered any layers, ``renumbered`` names them.
``nodes`` and ``ties`` are for loading without ``like``; older checkpoints have neither.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from puremoe.checkpoint import values
from puremoe.checkpoint.documents import MIB, read_json
from puremoe.pure.checks import Checker

NAME = "manifest.json"
FORMAT = "puremoe checkpoint"
VERSION = 1
LARGEST = 1024 * MIB  # About five million pieces.

Json = dict[str, Any]


def encode(contents: Json) -> bytes:
    """Raises rather than make a manifest that ``read`` would refuse."""
    _check_contents(Checker("save: the ranks' shards do not fit together"), contents)
    heading = {"format": FORMAT, "version": VERSION, "checksum": _checksum(contents)}
    encoded = (json.dumps({**heading, "contents": contents}) + "\n").encode()
    if len(encoded) > LARGEST:
        raise ValueError(
            f"save: the manifest would have {len(encoded):,} bytes, and the limit is "
            f"{LARGEST // MIB:,} MiB; save parts of the tree in folders of their own"
        )
    return encoded


def read(folder: Path) -> Json:
    """The contents of the checkpoint in ``folder``."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"load: there is no checkpoint at {folder}: {path} is missing")
    found = read_json(Checker("load"), path, LARGEST)
    if found.get("format") != FORMAT:
        raise ValueError(f"load: {path} is corrupted, or was not written by puremoe")
    if found.get("version") != VERSION:
        raise ValueError(
            f"load: {path} has format version {found.get('version')!r:.20}, but this puremoe reads "
            f"version {VERSION}. Install a newer puremoe."
        )
    check = Checker(f"load: {path} is corrupted")
    if found.get("checksum") != _checksum(found.get("contents")):
        raise check.fail("its checksum does not match its contents")
    _check_contents(check, found.get("contents"))
    return found["contents"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_checksum(x: Tensor) -> int:
    """Of a contiguous tensor on the CPU."""
    return zlib.crc32(x.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().data)


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def _check_contents(check: Checker, contents: Any) -> None:
    """A checksum shows that nothing has changed, but not that its writer was right."""
    _check_fields(check, "contents", contents, files=dict, leaves=dict)
    optional = {"renumbered": list, "nodes": dict, "ties": dict}
    _check_fields(
        check, "contents", contents, **{k: optional[k] for k in optional if k in contents}
    )
    for file, size in contents["files"].items():
        check.count(f"the size of {file!r:.80}", size, least=0)
        if Path(file).anchor or ".." in Path(file).parts:
            raise check.fail(f"it names {file!r:.80}, outside its folder")
    for name, leaf in contents["leaves"].items():
        if isinstance(leaf, dict) and "value" in leaf:
            try:
                values.decode(leaf)
            except ValueError as error:
                raise check.fail(f"tree{name} {error}") from None
        else:
            _check_tensor(check, f"tree{name}", leaf, contents["files"])


def _check_tensor(check: Checker, name: str, leaf: Any, files: Json) -> None:
    _check_fields(check, name, leaf, dtype=str, shape=list, pieces=list)
    shape, pieces, what = leaf["shape"], leaf["pieces"], f"a piece of {name}"
    if not _are_sizes(shape):
        raise check.fail(f"{name} has the shape {shape!r:.80}")
    for piece in pieces:
        _check_fields(check, what, piece, file=str, key=str, start=list, shape=list, checksum=int)
        for field in "start", "shape":
            if len(piece[field]) != len(shape) or not _are_sizes(piece[field]):
                raise check.fail(f"{what} has the {field} {piece[field]!r:.80}")
        if piece["file"] not in files:
            raise check.fail(f"{what} is in {piece['file']!r:.80}, which it does not list")
        if math.prod(piece["shape"]) > files[piece["file"]]:
            raise check.fail(f"{what} is larger than its file")
    if not _is_grid(pieces, shape):
        raise check.fail(f"the pieces of {name} overlap, leave a gap or lie outside it")


def _check_fields(check: Checker, name: str, entry: Any, **fields: type) -> None:
    for field, kind in fields.items():
        if not isinstance(entry, dict) or type(entry.get(field)) is not kind:
            raise check.fail(f'{name} has no {kind.__name__} "{field}"')


def _are_sizes(numbers: list[Any]) -> bool:
    return all(type(n) is int and 0 <= n < 2**63 for n in numbers)


def _is_grid(pieces: list[Json], shape: list[int]) -> bool:
    """Whether each dimension is cut into runs, and there is one piece for each choice of runs."""
    boxes = {tuple(zip(piece["start"], piece["shape"], strict=True)) for piece in pieces}
    cuts = [sorted({box[dim] for box in boxes}) for dim in range(len(shape) if boxes else 0)]
    for runs, length in zip(cuts, shape, strict=False):
        if [start for start, _ in runs] + [length] != [0] + [start + n for start, n in runs]:
            return False
    return len(pieces) == len(boxes) == math.prod(map(len, cuts))
