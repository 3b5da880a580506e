import re
from pathlib import Path

import pytest


def test_the_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    manual = Path(__file__).parents[2] / "docs/interop.md"
    blocks = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), scope := {})
    assert all(grads.any() for grads in scope["per_example"].values())
    assert not scope["load_block"]("mixtral", 1)[0]["experts"]["down"][3].any()
