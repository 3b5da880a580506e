"""``save``. The tensors go to a new folder, which nothing refers to until it is complete."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from puremoe.checkpoint import disk, manifest, nodes, values
from puremoe.checkpoint.documents import MIB
from puremoe.checkpoint.manifest import Json
from puremoe.checkpoint.share import Leaf, Share, window
from puremoe.checkpoint.ties import ties
from puremoe.pure import tree as trees
from puremoe.pure.layer.renumbered import is_marked, layers
from puremoe.pure.sharding.mesh import Mesh
from puremoe.pure.tree import Tree

_SHARDS = re.compile("shards-[0-9a-f]{16}")


def save(
    path: str | os.PathLike[str],
    tree: Tree,
    *,
    mesh: Mesh | None = None,
    specs: Tree = None,
    check_replicated: bool = True,
) -> None:
    """Write a pytree to the folder ``path``. If that fails, an earlier checkpoint stays whole.

    Args:
        path: A folder, which is made if need be. All ranks must see the same one.
        tree: Tensors, arrays, and values such as numbers, strings and configs. On a mesh, what this
            process holds of them (see ``to_local``).
        mesh: If it is a process mesh, all its ranks make the call and each writes its own shards.
        specs: How ``tree`` is laid out on the mesh. By default, as its shards are known to be.
        check_replicated: Refuse a leaf whose copies differ, since only the first is written.
    """
    folder, share = Path(path), Share("save", mesh, specs)
    leads, leaves = share.rank == 0, list[Leaf]()
    share.together(lambda: leaves.extend(share.leaves(tree, "tree")))
    share.together(lambda: share.refuse_undeclared_shards(tree))
    with ExitStack() as stack:
        shards = share.together(lambda: stack.enter_context(_draft(folder)) if leads else None)[0]
        file = f"{shards}/rank-{share.rank}.safetensors"
        reports = share.together(lambda: _write(folder, file, leaves, check_replicated))
        contents = _merge(reports, check_replicated)
        contents |= {"nodes": nodes.described(tree), "ties": _ties(tree, leaves)}
        if moved := [name for name, layer in layers(tree).items() if is_marked(layer["router"])]:
            contents["renumbered"] = moved
        share.together(lambda: _commit(folder, shards, contents, stack) if leads else None)


def is_reserved(name: str) -> bool:
    """Whether a save may replace or remove what has this name in its folder."""
    return name in (manifest.NAME, disk.LOCK) or bool(_SHARDS.fullmatch(name))


@contextmanager
def _draft(folder: Path) -> Iterator[str]:
    """A new folder for shards. On leaving, only the one that the manifest names is left."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(disk.lock(folder, wait=False))
        except TimeoutError:
            raise _contested(folder) from None
        _refuse_foreign_manifest(folder)
        _sweep(folder)  # What a killed save left may be taking the room that this one needs.
        shards = f"shards-{secrets.token_hex(8)}"
        stack.callback(_sweep, folder)
        (folder / shards).mkdir()
        (folder / shards / manifest.NAME).touch()
        yield shards


def _contested(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"save: another process is saving to {folder}. Ranks that save together must pass "
        "mesh=... and specs=..."
    )


def _refuse_foreign_manifest(folder: Path) -> None:
    path = folder / manifest.NAME
    if path.exists() and not _shard_folders(folder):
        with path.open("rb") as file:
            if manifest.FORMAT.encode() not in file.read(MIB):
                raise FileExistsError(f"save: {path} is not a checkpoint's; choose another folder")


def _shard_folders(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if _SHARDS.fullmatch(entry.name)]


def _sweep(folder: Path) -> None:
    """Remove the shards that the manifest does not name; none, if it is there but unreadable."""
    with suppress(OSError, ValueError):
        entries = _shard_folders(folder)
        # Without locks, one may be another save's. Once its pending manifest is gone, it has either
        # committed, and is kept, or never can.
        for entry in entries:
            with suppress(OSError):
                entry.rmdir()  # It may be so new that it has no pending manifest yet.
            with suppress(OSError):
                (entry / manifest.NAME).unlink()
        files = manifest.read(folder)["files"] if (folder / manifest.NAME).exists() else {}
        used = {Path(file).parent.name for file in files}
        for entry in entries:
            if entry.name not in used:  # Windows keeps what is being read, until a later sweep.
                shutil.rmtree(entry, ignore_errors=True)


def _write(folder: Path, file: str, leaves: list[Leaf], describe_copies: bool) -> Json:
    """Write the blocks of which this rank has the first copy, and describe what it holds."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()
    described: Json = {}
    for leaf in leaves:
        if not isinstance(leaf.value, Tensor):
            try:
                described[leaf.name] = values.encode(leaf.value)
            except TypeError as error:
                raise TypeError(f"save: tree{leaf.name}{error}") from None
            continue
        if leaf.value.is_meta:
            raise ValueError(f"save: tree{leaf.name} is on the meta device, and has no values")
        pieces = []
        for block in leaf.blocks() if describe_copies or not leaf.copy else ():
            x = _plain(window(leaf.value.detach(), block.local, block.shape))
            piece = {"start": block.start, "shape": block.shape}
            pieces.append({**piece, "checksum": manifest.tensor_checksum(x)})
            if not leaf.copy:
                key = f"tree{leaf.name} at {block.start}"
                pieces[-1].update(file=file, key=key)
                # safetensors refuses tensors that share memory, as tied weights do.
                tensors[key] = x.clone() if x.untyped_storage().data_ptr() in storages else x
                storages.add(tensors[key].untyped_storage().data_ptr())
        dtype = manifest.dtype_name(leaf.value.dtype)
        described[leaf.name] = {"dtype": dtype, "shape": leaf.whole_shape, "pieces": pieces}
    path = folder / file
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: {path.parent} is missing; all ranks must share {folder}")
    try:
        save_file(tensors, path)
        disk.flush_file(path)
    except SafetensorError as error:
        raise OSError(f"save: could not write {path}: {error}") from None
    except FileNotFoundError:
        raise _contested(folder) from None
    # safetensors makes its files private, whatever the umask.
    disk.set_mode(path, path.parent.stat().st_mode & 0o666)
    return {"files": {file: path.stat().st_size}, "leaves": described}


def _ties(tree: Tree, leaves: list[Leaf]) -> Json:
    """Those that hold for the whole values. Where a view lies in a shard does not tell."""
    found = {}
    for tie in ties(trees.leaves(tree)):
        leaf, base = leaves[tie.leaf], leaves[tie.base]
        is_cut = any(pieces > 1 for _, pieces, _ in leaf.cuts + base.cuts)
        if not is_cut or (tie.view is None and leaf.cuts == base.cuts):
            found[leaf.name] = {"base": base.name, "view": tie.view}
    return found


def _plain(x: Tensor) -> Tensor:
    """``x`` as it is stored. A complex tensor gains a last dimension of 2."""
    x = x.cpu().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(x) if x.is_complex() else x


def _merge(reports: list[Json], check_replicated: bool) -> Json:
    """The manifest's contents, unless the ranks disagree on what the tree is."""
    leaves = reports[0]["leaves"]
    for rank, report in enumerate(reports):
        for name in sorted(leaves.keys() | report["leaves"].keys()):
            pair = leaves.get(name), report["leaves"].get(name)
            first, other = (_summary(leaf, check_replicated) for leaf in pair)
            if first != other:
                raise ValueError(
                    f"save: tree{name} is {first} on rank 0, but {other} on rank {rank}"
                )
    merged = {}
    for name, leaf in leaves.items():
        pieces = [piece for report in reports for piece in report["leaves"][name].get("pieces", ())]
        written = {tuple(piece["start"]): piece for piece in pieces if "file" in piece}
        for piece in pieces if check_replicated else ():
            if piece["checksum"] != written.get(tuple(piece["start"]), {}).get("checksum"):
                raise ValueError(
                    f"save: the ranks' copies of tree{name} differ, and only one would be kept. If "
                    "it is sharded, say so in specs; otherwise pass check_replicated=False."
                )
        merged[name] = leaf if "value" in leaf else {**leaf, "pieces": list(written.values())}
    files = {file: size for report in reports for file, size in report["files"].items()}
    return {"files": files, "leaves": merged}


def _summary(leaf: Json | None, with_value: bool) -> str:
    if leaf is None:
        return "missing"
    if "value" in leaf:
        if not with_value:
            return "a number or another value"
        # A config's own repr hides its tensors.
        return repr(leaf["value"] if leaf.get("type") == "settings" else values.decode(leaf))
    return f"{leaf['dtype']} {leaf['shape']}"


def _commit(folder: Path, shards: str, contents: Json, draft: ExitStack) -> None:
    pending = folder / shards / manifest.NAME
    try:
        with pending.open("r+b") as file:  # Not made anew, in case another save has swept it away.
            file.write(manifest.encode(contents))
        disk.flush_file(pending)
        for path in folder / shards, folder:
            disk.flush_folder(path)
        disk.replace(pending, folder / manifest.NAME)
    except FileNotFoundError:
        raise _contested(folder) from None
    disk.flush_folder(folder)
    draft.close()  # Before the other ranks go on, perhaps to save again.
