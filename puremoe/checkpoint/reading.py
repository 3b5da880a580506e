"""``load``. It reads JSON and safetensors, so a file cannot make it run code."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.checkpoint import manifest
from puremoe.checkpoint.manifest import Json
from puremoe.checkpoint.share import ARRAYS, Leaf, Share, window
from puremoe.pure import tree
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.tree import Tree


def load(
    path: str | os.PathLike[str], *, like: Tree, mesh: Mesh | None = None, specs: Tree = None
) -> Tree:
    """Read the checkpoint in the folder ``path``, whichever mesh wrote it.

    Args:
        path: What ``save`` was given.
        like: A tree with the checkpoint's structure, shapes and dtypes, on the devices that you
            want. It is not written to. Tensors on the meta device are loaded on the CPU, or on a
            process mesh's device.
        mesh: If it is a process mesh, all its ranks make the call, and ``like`` and the result are
            what this process holds.
        specs: How the result is laid out on the mesh. By default it is replicated.
    """
    folder, share = Path(path), Share("load", mesh, specs)
    default = share.ranks.device if share.ranks else torch.device("cpu")
    values: list[Any] = []

    def read() -> None:
        leaves, contents = share.leaves(like, "like"), manifest.read(folder)
        _compare(folder, leaves, contents["leaves"])
        with _Files(folder, contents["files"]) as files:
            values.extend(_read(files, x, contents["leaves"][x.name], default) for x in leaves)

    share.together(read)
    originals, structure = tree.flatten(like)
    return tree.unflatten(structure, map(_as_kind_of, originals, values))


def _compare(folder: Path, leaves: list[Leaf], stored: Json) -> None:
    for leaf in leaves:
        if leaf.name not in stored:
            raise ValueError(f"load: {folder} has nothing for like{leaf.name}")
        x, found = leaf.value, stored[leaf.name]
        wanted = "a number or a string"
        saved = wanted if "value" in found else f"{found['dtype']} {found['shape']}"
        if isinstance(x, Tensor):
            wanted = f"{manifest.dtype_name(x.dtype)} {leaf.whole_shape}"
        if wanted != saved:
            is_cut = any(pieces > 1 for _, pieces, _ in leaf.cuts)
            whole = f", from shards of {list(x.shape)}" if is_cut else ""
            raise ValueError(f"load: like{leaf.name} is {wanted}{whole}, but {folder} has {saved}")
    for name in sorted(stored.keys() - {leaf.name for leaf in leaves}):
        raise ValueError(f"load: like{name} is missing, but {folder} has it")


def _read(files: "_Files", leaf: Leaf, stored: Json, default: torch.device) -> Any:
    if not isinstance(like := leaf.value, Tensor):
        return stored["value"]
    device, pinned = default if like.is_meta else like.device, like.is_cpu and like.is_pinned()
    out = torch.empty(like.shape, dtype=like.dtype, device=device, pin_memory=pinned)
    filled = 0
    for piece in stored["pieces"]:
        source = None
        for block in leaf.blocks():
            start = np.maximum(block.start, piece["start"])
            ends = np.add(block.start, block.shape), np.add(piece["start"], piece["shape"])
            shape = np.minimum(*ends) - start
            if (shape > 0).all():
                source = files.tensor(piece, leaf) if source is None else source
                target = window(out, (start - block.start + block.local).tolist(), shape.tolist())
                target.copy_(window(source, (start - piece["start"]).tolist(), shape.tolist()))
                filled += target.numel()
    if filled != out.numel():
        raise ValueError(
            f"load: {files.folder} has {filled} of the {out.numel()} entries of like{leaf.name}"
        )
    return out


def _as_kind_of(original: Any, value: Any) -> Any:
    if not isinstance(original, ARRAYS):
        return value
    return value.numpy()[()] if isinstance(original, np.generic) else value.numpy()


class _Files(ExitStack):
    """A checkpoint's safetensors files, each opened when it is first needed."""

    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        super().__init__()
        self.folder, self.opened = folder, dict[str, Any]()
        for file, size in sizes.items():
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"load: {folder / manifest.NAME} names {file}, outside its folder")
            if not (path := folder / file).is_file():
                raise FileNotFoundError(f"load: {path} is missing")
            if (found := path.stat().st_size) != size:
                state = "truncated" if found < size else "corrupted"
                raise ValueError(f"load: {path} is {state}: it has {found} bytes, not {size}")
        self.sizes = sizes

    def tensor(self, piece: Json, leaf: Leaf) -> Tensor:
        from safetensors import SafetensorError, safe_open

        file, dtype = piece["file"], leaf.value.dtype
        path = self.folder / file
        if file not in self.sizes:
            raise ValueError(f"load: {self.folder / manifest.NAME} does not list {file}")
        try:
            if file not in self.opened:
                self.opened[file] = self.enter_context(safe_open(path, "pt"))
            x = self.opened[file].get_tensor(piece["key"])
        except SafetensorError as error:
            raise ValueError(f"load: {path} is corrupted: {error}") from None
        expected = dtype.to_real(), piece["shape"] + [2] * dtype.is_complex, piece["checksum"]
        if (x.dtype, list(x.shape), manifest.tensor_checksum(x)) != expected:
            raise ValueError(f"load: {path} is corrupted: like{leaf.name} is not what was saved")
        return torch.view_as_complex(x) if dtype.is_complex else x
