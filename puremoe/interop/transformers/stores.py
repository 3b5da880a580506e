"""Where a model's tensors are kept: in memory, in a folder, or on the Hugging Face Hub."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from puremoe.pure.checks import Checker

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


class Store(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def settings(self) -> Mapping[str, Any]: ...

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
        self.check, self.label = check, f"this {type(model).__name__}"
        if not hasattr(getattr(model, "config", None), "model_type"):
            raise check.fail(f"{self.label} has no config; pass a whole model from transformers")
        self.settings = model.config.to_dict()
        tensors = model.state_dict().items()  # torch.compile adds a level to the names.
        self.names = self._tensors = {name.replace("_orig_mod.", ""): x for name, x in tensors}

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
        self.settings = self._json(self._require(_CONFIG))

    @cached_property
    def names(self) -> dict[str, str]:
        """Each tensor's file."""
        if single := self._find(_SINGLE):
            with self._open(single) as file:
                return dict.fromkeys(file.keys(), _SINGLE)
        if not (index := self._find(_INDEX)):
            raise FileNotFoundError(
                f"{self.check.caller}: {self.label} has neither {_SINGLE} nor {_INDEX}. For "
                "another format, load the model with from_pretrained and pass that."
            )
        files = self._json(index).get("weight_map")
        if not isinstance(files, dict):
            raise self.check.fail(f'{index} has no "weight_map" of tensors to files')
        for name, file in files.items():
            if not isinstance(file, str) or Path(file).name != file:
                raise self.check.fail(f"{index} puts {name} in {file!r}, which is no file name")
        return files

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, wanted in self._by_file(names).items():
            with self._open(path) as file:
                if missing := {*wanted}.difference(file.keys()):
                    raise self.check.fail(f"{_INDEX} puts {min(missing)} in {path}, which lacks it")
                tensors |= {name: file.get_tensor(name) for name in wanted}
        return tensors

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """No file is replaced until all the new ones are on disk."""
        files = self._by_file(tensors)
        with tempfile.TemporaryDirectory(prefix=".puremoe-", dir=self.label) as drafts:
            for path, names in files.items():
                changed = {name: tensors[name].cpu().contiguous().clone() for name in names}
                self._draft(path, changed, Path(drafts, path.name))
            for path in files:
                Path(drafts, path.name).replace(path)

    def _draft(self, path: Path, changed: dict[str, Tensor], draft: Path) -> None:
        with self._open(path) as file:
            kept = {name: file.get_tensor(name) for name in {*file.keys()}.difference(changed)}
            metadata = file.metadata()
        try:
            save_file(kept | changed, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{self.check.caller}: could not rewrite {path}: {error}") from None
        with draft.open("rb") as written:
            os.fsync(written)
        shutil.copymode(path, draft)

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

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            contents = json.loads(path.read_bytes())  # From bytes, it works out the encoding.
        except ValueError as error:
            raise self.check.fail(f"{path} is not valid JSON: {error}") from None
        if not isinstance(contents, dict):
            raise self.check.fail(f"{path} holds a {type(contents).__name__}, not a JSON object")
        return contents

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise self.check.fail(
                f"{path} is cut short, damaged or a Git LFS pointer ({error}); fetch it again"
            ) from None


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
