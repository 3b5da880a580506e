"""What 0.1.0 wrote with `torch.save` still opens."""

from pathlib import Path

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
