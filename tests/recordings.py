"""The cases recorded from Tutel, ColossalAI and Apex, which live outside the repository."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

FOLDER = Path(os.environ.get("PUREMOE_REFERENCE", Path(__file__).parents[2] / "shared/reference"))
ABSENT = pytest.mark.skip(reason=f"no recordings under {FOLDER}; set PUREMOE_REFERENCE")


class Case:
    """A recording that remembers what was read, so that `finish` fails on anything ignored."""

    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.seen = {"file", "kind", "rtol", "atol"}

    def option(self, name, *default):
        self.seen.add(name)
        return self.options.get(name, *default) if default else self.options[name]

    def _arrays(self):
        return np.load(self.folder / self.options["file"])

    def has(self, name):
        return name in self._arrays()

    def array(self, name):
        self.seen.add(("array", name))
        return torch.from_numpy(self._arrays()[name])

    def check(self, name, actual):
        expected = self.array(name)
        actual = torch.as_tensor(actual).detach().cpu()
        tolerance = {"rtol": 0, "atol": 0}
        if expected.is_floating_point():
            tolerance = {key: self.options[key] for key in tolerance}
        torch.testing.assert_close(
            actual.double(), expected.double(), **tolerance, msg=lambda text: f"{name}: {text}"
        )

    def finish(self):
        unread = {*self.options, *(("array", name) for name in self._arrays())} - self.seen
        assert not unread, f"the test does not know {sorted(map(str, unread))}"


def indexed():
    for index in sorted(FOLDER.glob("*/index.json")):
        for name, options in json.loads(index.read_text()).items():
            yield f"{index.parent.name}/{name}", index.parent, options


def cases(*kinds, where=lambda options: True):
    """Parametrise a test's `case` argument over the recordings of these kinds."""
    found = [
        pytest.param(Case(folder, options), id=name, marks=pytest.mark.reference)
        for name, folder, options in indexed()
        if options["kind"] in kinds and where(options)
    ]
    absent = pytest.param(None, id="absent", marks=[pytest.mark.reference, ABSENT])
    return pytest.mark.parametrize("case", found or [absent])
