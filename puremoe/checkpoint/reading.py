"""``load``. It reads JSON and safetensors, so a file cannot make it run code."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.checkpoint import disk, manifest, values
from puremoe.checkpoint.manifest import Json
from puremoe.checkpoint.outline import Outline
from puremoe.checkpoint.share import ARRAYS, Block, Leaf, Share, window
from puremoe.checkpoint.ties import ties
from puremoe.pure import tree
from puremoe.pure.layer.renumbered import layers, mark
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.tree import Tree


def load(
    path: str | os.PathLike[str],
    *,
    like: Tree = None,
    partial: bool = False,
    mesh: Mesh | None = None,
    specs: Tree = None,
) -> Tree:
    """Read the checkpoint in the folder ``path``, whichever mesh wrote it.

    Beside a ``save`` to the same folder, it gives the old checkpoint or the new one.

    Args:
        path: What ``save`` was given.
        like: A tree with the checkpoint's structure, shapes and dtypes, on the devices that you
            want. It is not written to. Tensors on the meta device are loaded on the CPU, or on a
            process mesh's device. Leaves that are tied in it come back tied, unless they were saved
            with different values. ``...`` in it, or no ``like``, stands for whatever was saved
            there. A list that holds no matrix takes the saved length.
        partial: Read only what ``like`` has, and leave the rest of the checkpoint untouched.
        mesh: If it is a process mesh, all its ranks make the call, and ``like`` and the result are
            what this process holds.
        specs: How the result is laid out on the mesh. By default, as ``like`` is known to be.
    """
    folder, share = Path(path), Share("load", mesh, specs)
    default = share.ranks.device if share.ranks else torch.device("cpu")
    like, loaded = ... if like is None else like, list[Any]()

    def read() -> list[int]:
        """Also says which leaves cannot be tied, as shards may be equal on only some ranks."""
        loaded.extend(_read(snapshot, leaf, default) for leaf in snapshot.wanted)
        snapshot.outline.check_untied(
            {leaf.name: x for leaf, x in zip(snapshot.wanted, loaded, strict=True)}
        )
        return [tie.leaf for tie in tied if not tie.holds(loaded)]

    with _Snapshot(folder, share, partial) as snapshot:
        for _ in disk.attempts():
            first, *others = share.together(lambda: snapshot.take(like))
            if first is not None and all(other == first for other in others):
                break
        else:
            raise RuntimeError(
                f"load: {folder} keeps changing, or the ranks see different checkpoints there"
            )
        originals, structure = tree.flatten(snapshot.like)
        tied = list(ties(originals))
        apart = {leaf for found in share.together(read) for leaf in found}
    for tie in tied:
        if tie.leaf not in apart:
            loaded[tie.leaf] = tie.applied(loaded)
    result = tree.unflatten(structure, _as_kinds_of(originals, loaded))
    for name, layer in layers(result).items() if snapshot.renumbered else ():
        if name in snapshot.renumbered:
            mark(layer)
    share.mark(result)
    return result


def _add_chosen(leaves: list[Leaf], stored: Json) -> None:
    """A ``Routing`` from version 0.1.0 has no ``chosen``: all that it lists for real tokens is."""
    for leaf in leaves:
        routing = leaf.name.removesuffix(".chosen")
        kept = stored.get(f"{routing}.kept", {})
        if (
            leaf.name.endswith(".chosen")
            and "pieces" in kept
            and f"{routing}.clean_logits" in stored
        ):
            stored.setdefault(leaf.name, {**kept, "all_true": True})


def _compare(folder: Path, leaves: list[Leaf], stored: Json, partial: bool) -> None:
    for leaf in leaves:
        if leaf.name not in stored:
            raise ValueError(f"load: {folder} has nothing for like{leaf.name}")
        x, found = leaf.value, stored[leaf.name]
        wanted = "a number or another value"
        saved = wanted if "value" in found else f"{found['dtype']} {found['shape']}"
        if isinstance(x, Tensor):
            wanted = f"{manifest.dtype_name(x.dtype)} {leaf.whole_shape}"
        if wanted != saved:
            is_cut = any(pieces > 1 for _, pieces, _ in leaf.cuts)
            whole = f", from shards of {list(x.shape)}" if is_cut else ""
            raise ValueError(f"load: like{leaf.name} is {wanted}{whole}, but {folder} has {saved}")
    for name in () if partial else sorted(stored.keys() - {leaf.name for leaf in leaves}):
        error = ValueError(f"load: like{name} is missing, but {folder} has it")
        error.add_note(  # A traceback shows it. To the user of a command it would be no help.
            "To read only a part, pass partial=True; to take a part as it was saved, put ... in "
            "its place."
        )
        raise error


def _read(snapshot: "_Snapshot", leaf: Leaf, default: torch.device) -> Any:
    stored = snapshot.leaves[leaf.name]
    if not isinstance(like := leaf.value, Tensor):
        return values.decode(stored)
    device, pinned = default if like.is_meta else like.device, like.is_cpu and like.is_pinned()
    out = torch.empty(like.shape, dtype=like.dtype, device=device, pin_memory=pinned)
    if stored.get("all_true"):
        return out.fill_(True)
    for piece, parts in _overlaps(leaf, stored):
        source = snapshot.tensor(piece, leaf)
        for start, local, shape in parts:
            window(out, local, shape).copy_(window(source, start, shape))
    return out


def _overlaps(leaf: Leaf, stored: Json) -> Iterator[tuple[Json, list[Block]]]:
    """The pieces that this process needs, each with its blocks that lie in the shard."""
    for piece in stored["pieces"] if isinstance(leaf.value, Tensor) else ():
        parts = []
        for block in leaf.blocks():
            start = np.maximum(block.start, piece["start"])
            ends = np.add(block.start, block.shape), np.add(piece["start"], piece["shape"])
            shape = np.minimum(*ends) - start
            if (shape > 0).all():
                fields = start - piece["start"], start - block.start + block.local, shape
                parts.append(Block(*(field.tolist() for field in fields)))
        if parts:
            yield piece, parts


def _as_kinds_of(originals: list[Any], loaded: list[Any]) -> list[Any]:
    """Arrays where there were arrays, and one array for a tensor that occurs twice."""
    pairs = list(zip(originals, loaded, strict=True))
    arrays = {id(x): _as_array(like, x) for like, x in pairs if isinstance(like, ARRAYS)}
    return [arrays.get(id(x), x) for x in loaded]


def _as_array(like: Any, x: Tensor) -> Any:
    array = x.view(torch.int16).numpy().view(like.dtype) if x.dtype == torch.bfloat16 else x.numpy()
    return array[()] if isinstance(like, np.generic) else array


class _Snapshot(ExitStack):
    """A manifest with its files open, and so still readable once a later save has removed them.

    Attributes:
        like: The caller's, completed from that manifest.
        wanted: Its leaves.
    """

    def __init__(self, folder: Path, share: Share, partial: bool) -> None:
        super().__init__()
        self.folder, self.share, self.partial = folder, share, partial
        self.leaves, self.opened = Json(), dict[str, Any]()
        self.renumbered: list[str] = []
        self.like: Tree = None
        self.wanted: list[Leaf] = []

    def take(self, like: Tree) -> list[str] | None:
        """Open what ``like`` needs, and name all the files; ``None`` if a save came between."""
        self.close()
        self.opened.clear()
        contents = self._manifest()
        self.leaves, self.renumbered = contents["leaves"], contents.get("renumbered", [])
        try:
            for file, size in contents["files"].items():  # First, as they bound all the shapes.
                self._check_size(self.folder / file, size)
            self.outline = outline = Outline(self.folder, contents)
            self.like = self.share.cut(outline.completed(like), outline.is_whole)
            self.wanted = leaves = self.share.leaves(self.like, "like")
            _add_chosen(leaves, self.leaves)
            _compare(self.folder, leaves, self.leaves, self.partial)
            for file in {p["file"] for x in leaves for p, _ in _overlaps(x, self.leaves[x.name])}:
                self.opened[file] = self._open(self.folder / file)
        except (OSError, RuntimeError, ValueError):
            if self._manifest()["files"] == contents["files"]:
                raise
            return None
        return sorted(contents["files"])

    def tensor(self, piece: Json, leaf: Leaf) -> Tensor:
        from safetensors import SafetensorError

        path, dtype = self.folder / piece["file"], leaf.value.dtype
        try:
            x = self.opened[piece["file"]].get_tensor(piece["key"])
        except SafetensorError as error:
            raise ValueError(f"load: {path} is corrupted: {error}") from None
        expected = dtype.to_real(), piece["shape"] + [2] * dtype.is_complex, piece["checksum"]
        if (x.dtype, list(x.shape), manifest.tensor_checksum(x)) != expected:
            raise ValueError(f"load: {path} is corrupted: like{leaf.name} is not what was saved")
        return torch.view_as_complex(x) if dtype.is_complex else x

    def _manifest(self) -> Json:
        return disk.patiently(lambda: manifest.read(self.folder))

    def _check_size(self, path: Path, size: int) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"load: {path} is missing")
        if (found := path.stat().st_size) != size:
            state = "truncated" if found < size else "corrupted"
            raise ValueError(f"load: {path} is {state}: it has {found} bytes, not {size}")

    def _open(self, path: Path) -> Any:
        from safetensors import SafetensorError, safe_open

        try:
            return self.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise ValueError(f"load: {path} is corrupted: {error}") from None
