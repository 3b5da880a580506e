"""The layout's rules, and that the docstrings' examples run."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import puremoe as pm

ROOT = Path(__file__).parents[1]
LAYERS = "kernels", "pure", "transforms"
SOURCES = [
    path for folder in (*LAYERS, "puremoe") for path in sorted((ROOT / folder).rglob("*.py"))
]


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "puremoe" else ("puremoe", *parts))


def test_kernels_is_no_package_or_it_would_shadow_hugging_faces():
    assert (ROOT / "kernels").is_dir() and not (ROOT / "kernels" / "__init__.py").exists()


def test_only_one_file_touches_torchs_private_api():
    private = re.compile(r"torch(\.\w+)*\._(?!_)|from torch\S* import .*\b_[a-zA-Z]")
    users = {path.name for path in SOURCES if private.search(path.read_text())}
    assert users <= {"internals.py"} and private.search("torch.utils._pytree")


def test_importing_loads_nothing_heavy():
    heavy = "{'torch._dynamo', 'triton', 'matplotlib', 'transformers', 'safetensors'}"
    code = f"import sys, puremoe; print(*{heavy} & sys.modules.keys())"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr


@pytest.mark.parametrize("name", [name_of(path) for path in SOURCES if ">>> " in path.read_text()])
def test_docstring_examples(name):
    public = {name: getattr(pm, name) for name in dir(pm) if not name.startswith("_")}
    module = importlib.import_module(name)
    result = doctest.testmod(module, globs={**vars(module), **public, "torch": torch, "pm": pm})
    assert result.attempted and not result.failed
