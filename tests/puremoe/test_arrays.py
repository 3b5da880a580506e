import ml_dtypes
import numpy as np
import pytest
import torch

import puremoe as pm

CONFIG = pm.MoEConfig(4, 3, 2, pm.TopK(1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_run_comes_back_bit_for_bit(dtype, device):
    params = pm.init_moe(pm.key(0), CONFIG, dtype=dtype, device=device)
    routing = pm.moe(params, torch.randn(5, 4).to(device, dtype), CONFIG)[1]
    others = {"state": pm.adam(0.1).init(params), "routing": routing, "step": 3, "none": None}
    arrays = pm.to_numpy((params, others))
    assert isinstance(arrays[0]["experts"]["up"], np.ndarray)
    assert isinstance(arrays[1]["routing"], pm.Routing) and arrays[1]["step"] == 3
    back = (
        pm.from_numpy(arrays[0], dtype=dtype, device=device),
        pm.from_numpy(arrays[1], device=device),
    )
    torch.testing.assert_close(back, (params, others), rtol=0, atol=0)


def test_neither_direction_shares_memory():
    tensor = torch.ones(2, requires_grad=True)
    array = pm.to_numpy(tensor)
    array += 1
    pm.from_numpy(array).add_(1)
    assert tensor.tolist() == [1, 1] and array.tolist() == [2, 2]


def test_tied_leaves_stay_tied():
    w = torch.ones(2)
    arrays = pm.to_numpy([w, w, w.clone()])
    for first, second, third in arrays, pm.from_numpy(arrays):
        assert first is second and first is not third


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return np.array([2.0, 1.0])


def test_arrays_that_torch_alone_refuses(recwarn):
    values = np.array([2.0, 1.0])
    awkward = [
        values[::-1].copy()[::-1],
        values.astype(">f8"),
        np.broadcast_to(values, 2),
        Foreign(),
    ]
    assert [x.tolist() for x in pm.from_numpy(awkward)] == [[2, 1]] * 4 and not recwarn
    torch.testing.assert_close(pm.from_numpy(np.int32(7)), torch.tensor(7, dtype=torch.int32))


def test_the_bfloat16_of_jax():
    tensor = pm.from_numpy(np.array([1.5, -3e30], dtype=ml_dtypes.bfloat16))
    torch.testing.assert_close(tensor, torch.tensor([1.5, -3e30]).bfloat16(), rtol=0, atol=0)


def test_an_npz_file_is_a_dict(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), ids=np.arange(2))
    with np.load(tmp_path / "a.npz") as file:
        loaded = pm.from_numpy(file, dtype=torch.float16)
    torch.testing.assert_close(loaded, {"w": torch.ones(2).half(), "ids": torch.arange(2)})


def test_errors_name_the_leaf():
    with pytest.raises(TypeError, match=r'from_numpy: values\["names"\] cannot be converted'):
        pm.from_numpy({"a": np.ones(1), "names": np.array(["x"])})
    with pytest.raises(TypeError, match=r"to_numpy: values\[1\] cannot be converted: .*meta"):
        pm.to_numpy([1, torch.ones(1, device="meta")])
    with pytest.raises(TypeError, match=r"values\[0\] cannot be converted: .* lose its mask"):
        pm.from_numpy([np.ma.array([1, 2], mask=[False, True])])
    with pytest.raises(TypeError, match="use one of torch's"):
        pm.from_numpy(np.ones(1), dtype=np.float32)
