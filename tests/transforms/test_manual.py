import re
from pathlib import Path


def test_the_example_trains():
    manual = Path(__file__).parents[2] / "docs/transforms.md"
    (example,) = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    exec(example, scope := {})
    assert scope["losses"][-1] < 0.9 * scope["losses"][0]
    assert scope["state"].count == len(scope["norms"]) == 5
