"""What 0.1.0 wrote with `torch.save` still opens."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import puremoe as pm


def test_a_module_a_state_and_every_public_class():
    saved = torch.load(Path(__file__).parent / "saved-by-0.1.0.pt", weights_only=False)
    y, routing = saved["module"](torch.ones(1, 2))
    assert_close(y, saved["y"])
    assert_close(pm.balance_loss(routing), pm.balance_loss(saved["routing"]))
    params = saved["module"].params
    assert pm.adamw(0.1).step(params, params, saved["state"])[1].count == 2
    assert saved["others"][:4] == [pm.Soft(2), pm.ExpertChoice(), pm.Sinkhorn(1), pm.Parallel("ep")]
    assert all(getattr(pm, type(x).__name__) is type(x) for x in saved["others"])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("steered", "Steered"),
        ("transformers.families", "ClampedSwiGLU"),
        ("transformers.families", "_gate_with"),
    ],
)
def test_the_parts_of_a_loaded_blocks_config(module, name):
    pytest.importorskip("transformers")
    assert pickle.loads(f"cpuremoe.interop.{module}\n{name}\n.".encode()).__name__ == name


def test_a_state_dict_from_before_a_configs_modules_were_children():
    config = pm.MoEConfig(2, 2, 2, pm.TopK(1), torch.nn.PReLU(init=0.5))
    layer, other = (pm.interop.nn.MoE(None, config) for _ in range(2))
    saved = other.state_dict()
    del saved["activation.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict(saved)
    saved._metadata[""]["version"] = 1
    layer.load_state_dict(saved)
    assert_close(layer.params, other.params)
    assert layer.activation.weight == 0.5
