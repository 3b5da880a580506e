"""A small network around the module, and a loop that trains it."""

import io

import torch
from torch import nn

import puremoe as pm
from puremoe.interop.nn import MoE
from tests.helpers import random_params

CONFIG = pm.MoEConfig(8, 12, 5, pm.TopK(2))  # No number of ranks here divides the experts.
MAX_NORM = 0.05


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Net(nn.Module):
    def __init__(self, device="cpu", dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8).to(device, dtype)
        self.moe = MoE(random_params(CONFIG, device, dtype), CONFIG)

    def forward(self, x):
        """A mean over tokens, so that the mean of the ranks' losses is that of the whole batch."""
        y, routing = self.moe(self.first(x))
        return (y - x).square().mean() + 0.1 * pm.z_loss(routing)


def train(net, optimizer, batches, before_step=lambda step: None):
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        net(x).backward()
        before_step(step)
        optimizer.step()
    return net.state_dict()


def clipped_by_hand(make, batches):
    """The weights after training with torch's optimizer on one device, and the last norm."""
    net, norms = Net(batches.device), []

    def clip(_):
        norms.append(torch.cat([p.grad.flatten() for p in net.parameters()]).norm())
        assert norms[-1] > MAX_NORM
        for p in net.parameters():
            p.grad *= MAX_NORM / norms[-1]

    return train(net, make(net.parameters(), 0.05), batches, clip), norms[-1]
