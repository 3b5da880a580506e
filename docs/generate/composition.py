"""What composes with what, from the tests that carry the mark ``covers``."""

import contextlib
import io
from collections import defaultdict
from pathlib import Path

import pytest

from tests.matrix import TRANSFORMS
from tests.transforms.test_nesting import OURS, WRAPPERS

_PAGE = """\
# What composes with what

<!-- Made from the test matrix by `make docs`. -->

The tests run each subject under each listed case in float64, and compare it with an oracle that
needs only plain autograd. A case that is left out is untested; what is known not to work is in
[Limits](limits.md#transforms). The two nested compiled cases are slow, so they run once for each
family of primitives.

| Subject | Tested under | Raises, and says to use `remat` |
|---|---|---|
{subjects}

These are also tested in pairs, nested both ways: {ours}.
So is each of them with each of {others}.

## The {count} cases

| Case | What is run |
|---|---|
{cases}
"""


class _Collector:
    """A pytest plugin that notes each subject's cases."""

    def __init__(self) -> None:
        self.tested: dict[str, set[str]] = defaultdict(set)
        self.refused: dict[str, set[str]] = defaultdict(set)

    def pytest_itemcollected(self, item: pytest.Function) -> None:
        if mark := item.get_closest_marker("covers"):
            params = item.callspec.params
            found = self.refused if mark.kwargs.get("refused") else self.tested
            found[mark.args[0].format(**params)].add(params["transform"])


def page() -> str:
    tests = sorted(Path(__file__).parents[2].glob("tests/**/test_*.py"))
    marked = [str(path) for path in tests if "mark.covers(" in path.read_text(encoding="utf-8")]
    found = _Collector()
    with contextlib.redirect_stdout(io.StringIO()) as log:
        if pytest.main(["--collect-only", "--quiet", *marked], plugins=[found]):
            raise RuntimeError(log.getvalue())
    rows = [
        f"| {subject} | {_briefly(cases)} | {_listed(found.refused[subject])} |"
        for subject, cases in sorted(found.tested.items(), key=lambda row: row[0].lower())
    ]
    return _PAGE.format(
        subjects="\n".join(rows),
        ours=", ".join(f"`{name}`" for name in OURS),
        others=", ".join(f"`{name}`" for name in WRAPPERS if name not in OURS),
        count=len(TRANSFORMS),
        cases="\n".join(
            f"| `{name}` | {run.__doc__.rstrip('.')} |" for name, run in TRANSFORMS.items()
        ),
    )


def _briefly(cases: set[str]) -> str:
    missing = TRANSFORMS.keys() - cases
    if len(missing) >= len(cases):
        return _listed(cases)
    return f"All but {_listed(missing)}" if missing else "**All**"


def _listed(cases: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in TRANSFORMS if name in cases)
