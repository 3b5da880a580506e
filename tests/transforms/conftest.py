"""`gpu` runs a test on a GPU, and on the CPU with a stand-in for the graph."""

import pytest

from tests.transforms.recording import recorded


@pytest.fixture
def gpu(device):
    with recorded(device) as recorder:
        yield recorder
