"""`upcycle` under transforms, as a function of the dense MLP's weights."""

import pytest
import torch
from torch.nn.functional import silu

import puremoe as pm
from tests import matrix
from tests.helpers import randn

KEY = pm.key(0)


@matrix.each_transform_compiled_alone
@pytest.mark.covers("`upcycle` with `split`")
def test_a_split_layer_is_the_mlp(transform):
    config = pm.MoEConfig(3, 2, 4, pm.TopK(2))

    def layer(dense, x):
        return pm.moe(pm.upcycle(KEY, dense, config, split=2), x, config)[0]

    def mlp(dense, x):
        gate, up = (x @ dense["up"].T).chunk(2, -1)
        return (silu(gate) * up) @ dense["down"].T

    matrix.check(transform, layer, mlp, {"up": randn(8, 3), "down": randn(3, 4)}, randn(5, 3))


@matrix.each_transform_compiled_alone
@pytest.mark.covers("`upcycle` with `redraw`")
def test_redrawn_units_follow_the_old_ones_mean_and_spread(transform):
    config = pm.MoEConfig(3, 4, 2, pm.TopK(2), "relu")

    def weights(up, down):
        experts = pm.upcycle(KEY, {"up": up, "down": down}, config, redraw=0.5)["experts"]
        return torch.cat([experts["up"], experts["down"].mT])

    def copies(up, down):
        return torch.stack([up, up, down.T, down.T])

    def moments(old):
        mean = (old * redrawn).sum((1, 2), keepdim=True) / 6
        return mean, ((old - mean) ** 2 * redrawn).sum((1, 2), keepdim=True).div(6).sqrt()

    # The key's lottery and noise, as other weights show them.
    probe = randn(4, 3), randn(3, 4)
    redrawn = weights(*probe) != copies(*probe)
    assert redrawn.sum((1, 2)).tolist() == [6] * 4
    mean, spread = moments(copies(*probe))
    noise = (weights(*probe) - mean) / spread

    def oracle(up, down):
        mean, spread = moments(old := copies(up, down))
        return torch.where(redrawn, mean + spread * noise, old)

    matrix.check(transform, weights, oracle, randn(4, 3), randn(3, 4))
