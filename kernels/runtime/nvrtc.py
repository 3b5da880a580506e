"""Compile CUDA C++ with the NVRTC that comes with torch, and keep the result on disk."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

SOURCES = Path(__file__).parents[1] / "gpu" / "csrc"

_DIGEST_SIZE = hashlib.sha256().digest_size


def cubin(file: str, defines: tuple[str, ...], capability: tuple[int, int]) -> bytes:
    """Machine code for ``csrc/<file>``, with ``defines`` such as ``"VALUE=float"``."""
    sources = {path.name: path.read_bytes() for path in [SOURCES / file, *SOURCES.glob("*.cuh")]}
    target = "90a" if capability == (9, 0) else "{}{}".format(*capability)  # 90a has wgmma.
    options = ["--std=c++17", f"--gpu-architecture=sm_{target}"]
    options += [f"-D{define}" for define in defines]
    recipe = repr((sorted(sources.items()), options, _check(nvrtc.nvrtcVersion())))
    path = cache_folder() / f"{Path(file).stem}-{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    if (code := _read(path)) is None:
        code = _compile(file, sources, options)
        _write(path, code)
    return code


def cache_folder() -> Path:
    if folder := os.environ.get("PUREMOE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "puremoe"


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    # Ranks that start together each compile, and each renames a whole file into place: no lock can
    # go stale. A read-only or full disk costs only the next start's compilation.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)


def _compile(file: str, sources: dict[str, bytes], options: list[str]) -> bytes:
    headers = {name.encode(): text for name, text in sources.items() if name != file}
    (program,) = _check(
        nvrtc.nvrtcCreateProgram(
            sources[file], file.encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        if status:
            log = bytearray(*_check(nvrtc.nvrtcGetProgramLogSize(program)))
            _check(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {file} {options}:\n{log[:-1].decode()}")
        code = bytearray(*_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
