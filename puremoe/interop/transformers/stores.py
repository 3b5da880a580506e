"""Where a model's tensors are kept: in memory, in a folder, or on the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from puremoe.checkpoint import disk
from puremoe.checkpoint.documents import MIB, read_json
from puremoe.interop.transformers.packed import PackedWeight
from puremoe.interop.transformers.parts import plain
from puremoe.interop.transformers.schemes import Scheme, scheme_of
from puremoe.interop.transformers.skeleton import skeleton_of_files
from puremoe.pure.checks import Checker

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_LARGEST_CONFIG, _LARGEST_INDEX = 16 * MIB, 256 * MIB
# Several files cannot be replaced in one step. The new ones wait here while they are moved in.
_ARRIVING = ".puremoe-arriving"


class Store(Protocol):
    label: str
    model: Any  # With the block's modules, though perhaps without their weights.
    transforms: list[Any]  # From the stored tensors to the model's.
    scheme: Scheme | None

    @property
    def names(self) -> Collection[str]: ...

    def read(self, names: Collection[str]) -> dict[str, Tensor]: ...

    def write(self, tensors: Mapping[str, Tensor]) -> None: ...


def open_store(check: Checker, source: Any, *, hub: bool, revision: str | None = None) -> Store:
    """As in transformers, a string is a name on the Hub only if there is no such folder."""
    if isinstance(source, nn.Module):
        store: Store = Model(check, source)
    elif (folder := Path(source).expanduser()).is_dir():
        store = Files(check, str(folder), lambda name: folder / name)
    elif folder.exists():
        raise NotADirectoryError(f"{check.caller}: {folder} is a file; pass the model's folder")
    elif hub and isinstance(source, str) and _could_be_a_name(source):
        return Files(check, source, _downloader(check, source, revision))
    else:
        raise FileNotFoundError(f"{check.caller}: there is no folder {folder}")
    if revision is not None:
        raise check.fail(f"revision is {revision!r}, but {store.label} is not on the Hub")
    return store


class Model:
    def __init__(self, check: Checker, model: Any) -> None:
        self.check, self.label, self.model = check, f"this {type(model).__name__}", model
        if any(isinstance(module, PackedWeight) for module in model.modules()):
            raise check.fail(f"{self.label} has packed experts; pass the model's folder")
        self.transforms: list[Any] = []
        self.scheme: Scheme | None = None
        self.names = self._tensors = {plain(name): x for name, x in model.state_dict().items()}

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        for name in names:
            if self._tensors[name].is_meta:
                raise self.check.fail(f"{name} is on the meta device; pass the model's folder")
        return {name: self._tensors[name] for name in names}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, value in tensors.items():
            self._tensors[name].copy_(value)


class Files:
    """What ``save_pretrained`` writes. ``locate`` gives a file's path, whether or not it exists."""

    def __init__(self, check: Checker, label: str, locate: Callable[[str], Path | None]) -> None:
        self.check, self.label, self._locate = check, label, locate
        self.settings = read_json(check, self._require(_CONFIG), _LARGEST_CONFIG)
        self.scheme = scheme_of(check, label, self.settings)
        self.model = skeleton_of_files(check, label, self.settings, lambda: len(self.names))
        self.transforms = get_model_conversion_mapping(self.model)

    @cached_property
    def names(self) -> dict[str, str]:
        """Each tensor's file."""
        # A config may name the weights, and transformers then ignores the usual names.
        if chosen := self.settings.get("transformers_weights"):
            listing = self._file_name(_CONFIG, "the weights", chosen)
        elif not (listing := next(filter(self._find, (_SINGLE, _INDEX)), "")):
            raise FileNotFoundError(
                f"{self.check.caller}: {self.label} has neither {_SINGLE} nor {_INDEX}. For "
                "another format, load the model with from_pretrained and pass that."
            )
        if not listing.endswith(".json"):
            with self._open(self._require(listing)) as file:
                return dict.fromkeys(file.keys(), listing)
        index = self._require(listing)
        files = read_json(self.check, index, _LARGEST_INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise self.check.fail(f'{index} has no "weight_map" of tensors to files')
        return {name: self._file_name(index, name, file) for name, file in files.items()}

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """All from before another process's ``write``, or all from after it."""
        files = self._by_file(names)
        arrivals = {path.parent / _ARRIVING for path in files}
        for _ in disk.attempts():
            versions = [*map(_version, files)]
            if any(map(_has_files, arrivals)):
                continue
            tensors = self._read(files)
            if versions == [*map(_version, files)]:
                return tensors
        raise self.check.fail(
            f"a save_block to {self.label} is running, or was cut short. To finish it, move the "
            f"files in {Path(self.label, _ARRIVING)} over those in {self.label}"
        )

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """No file is replaced until all the new ones are on disk."""
        files, folder = self._by_file(tensors), Path(self.label)
        with (
            disk.lock(folder, wait=True),  # Another layer's block may be in the same file.
            tempfile.TemporaryDirectory(prefix=".puremoe-", dir=folder) as scratch,
        ):
            drafts, arriving = Path(scratch, "drafts"), folder / _ARRIVING
            drafts.mkdir()
            for path, names in files.items():
                changed = {name: tensors[name].cpu().contiguous().clone() for name in names}
                self._draft(path, changed, drafts / path.name)
            with suppress(FileNotFoundError):
                arriving.rmdir()
            drafts.rename(arriving)
            for path in files:
                disk.replace(arriving / path.name, path)
            disk.flush_folder(folder)
            arriving.rmdir()

    def _read(self, files: dict[Path, list[str]]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, wanted in files.items():
            with self._open(path) as file:
                if missing := {*wanted}.difference(file.keys()):
                    raise self.check.fail(f"{_INDEX} puts {min(missing)} in {path}, which lacks it")
                tensors |= {name: file.get_tensor(name) for name in wanted}
        return tensors

    def _draft(self, path: Path, changed: dict[str, Tensor], draft: Path) -> None:
        with self._open(path) as file:
            kept = {name: file.get_tensor(name) for name in {*file.keys()}.difference(changed)}
            metadata = file.metadata()
        try:
            save_file(kept | changed, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{self.check.caller}: could not rewrite {path}: {error}") from None
        disk.flush_file(draft)
        disk.set_mode(draft, path.stat().st_mode)

    def _by_file(self, names: Collection[str]) -> dict[Path, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.names[name], []).append(name)
        return {self._require(file): group for file, group in groups.items()}

    def _find(self, name: str) -> Path | None:
        path = self._locate(name)
        return path if path and path.is_file() else None

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise FileNotFoundError(f"{self.check.caller}: {self.label} has no {name}")

    def _file_name(self, source: str | Path, what: str, file: Any) -> str:
        if not isinstance(file, str) or Path(file).name != file:
            raise self.check.fail(f"{source} puts {what} in {file!r:.80}, which is no file name")
        return file

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise self.check.fail(
                f"{path} is cut short, damaged or a Git LFS pointer ({error}); fetch it again"
            ) from None


def _version(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_ino, found.st_mtime_ns


def _has_files(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except FileNotFoundError:
        return False


def _could_be_a_name(source: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(source)
    except HFValidationError:
        return False
    return True


def _downloader(check: Checker, name: str, revision: str | None) -> Callable[[str], Path | None]:
    try:
        config = Path(huggingface_hub.hf_hub_download(name, _CONFIG, revision=revision))
    except OSError as error:
        raise FileNotFoundError(
            f"{check.caller}: there is no folder {name}, and the Hub gave no {_CONFIG} for that "
            f"name: {error}"
        ) from error
    commit = config.parent.name  # So that all files are of one version, should the branch move.

    def download(file: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
        except EntryNotFoundError as error:
            # Offline, a sharded model's cache may not know that there is no single file.
            if isinstance(error, LocalEntryNotFoundError) and file != _SINGLE:
                raise
            return None

    return download
