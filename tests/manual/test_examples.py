"""Each page's examples run from top to bottom, and do what the page says."""

import doctest
import re
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot

ROOT = Path(__file__).parents[2]
CHECKS = {}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def after(name):
    """Check the variables that a page's examples leave behind."""
    return lambda check: CHECKS.setdefault(name, check)


@after("README.md")
def _(train, params, sweep, slope, **_):
    torch.testing.assert_close(sweep[2], train(1e-3, params))
    difference = (train(1.01e-3, params) - train(0.99e-3, params)) / 2e-5
    torch.testing.assert_close(slope, difference, rtol=0.05, atol=0)


@after("optimizers.md")
def _(state, sweep, slope, **_):
    assert state.count == 110 and sweep.shape == (5,) and slope.isfinite() and slope != 0


@after("transforms.md")
def _(losses, state, norms, slope, **_):
    assert slope < 0
    assert losses[-1] < 0.9 * losses[0] and state.count == len(norms) == 5


@after("quantisation.md")
def _(losses, merged, **_):
    assert losses[-1] < 0.9 * losses[0] and merged["experts"]["up"].shape == (8, 64, 64)


@after("modules.md")
def _(losses, **_):
    assert losses[-1] < 0.9 * losses[0]


@after("sharding.md")
def _(grads, params, **_):
    assert grads["up"].shape == params["up"].shape == (8, 32)


@after("parallel.md")
def _(state, grads, **_):
    assert state.count == 1 and grads["experts"]["up"].any()


@after("checkpoints.md")
def _(shards, params, **_):
    torch.testing.assert_close(shards["params"], params, rtol=0, atol=0)


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if blocks(page, "python") and page.name != "interop.md"  # That one needs transformers.
]


@pytest.mark.transforms
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    exec("\n".join(blocks(page, "python")), names := {})
    pyplot.close("all")
    prompts = "\n".join(blocks(page, "pycon"))
    session = doctest.DocTestParser().get_doctest(prompts, dict(names), page.name, None, 0)
    assert not doctest.DocTestRunner().run(session).failed
    if page.name in CHECKS:
        CHECKS[page.name](**names)


def test_every_check_has_its_page():
    assert CHECKS.keys() <= {page.name for page in PAGES}
