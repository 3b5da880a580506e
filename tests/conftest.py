import pytest
import torch

from puremoe.pure.activations import fusing
from tests.backends import backend, build, native  # noqa: F401
from tests.ranks import free_the_gpu  # noqa: F401

torch.set_num_threads(1)  # The tests run in parallel, a process to a core.


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if not item.get_closest_marker("gpu"):
            if is_a_slow_cell(item):
                item.add_marker(pytest.mark.slow)
        elif not has_gpu:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def is_a_slow_cell(item):
    """The transform matrix in Triton's interpreter, and compiled for all but the layer itself."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    transform = str(params.get("transform", ""))
    if params.get("backend") == "interpreted":
        return transform not in ("", "backward")
    return transform.startswith("compile") and item.originalname != "test_layer"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _warn_again():
    """Or which test sees the warning would depend on their order."""
    fusing._warn_once.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def matmul():
    """torch's settings for products on a GPU, whose precision is put back afterwards."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before
