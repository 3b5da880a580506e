import pytest
import torch


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """The device for tensors. The optimizer, unlike the layer, has a native CPU backend."""
    monkeypatch.setenv("PUREMOE_BACKEND", request.param)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=[False, True], ids=["pure", "donated"])
def donate(request):
    return request.param
