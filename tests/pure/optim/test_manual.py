import re
from pathlib import Path


def test_the_manuals_examples_run():
    text = (Path(__file__).parents[3] / "docs/optimizers.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["state"].count == 110 and names["sweep"].shape == (5,)
    assert names["slope"].isfinite() and names["slope"] != 0
