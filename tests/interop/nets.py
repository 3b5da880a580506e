"""A small network around the module, and a loop that trains it."""

import copy
import io
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.interop.nn import MoE
from tests.helpers import random_params

CONFIG = pm.MoEConfig(8, 12, 5, pm.TopK(2))  # No number of ranks here divides the experts.
MAX_NORM = 0.05
LOSSES, RATE = {"balance_loss": 0.3, "z_loss": 0.1}, 0.05


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def layer_like(plain, **options):
    """Our drop-in, with a copy of that one's weights."""
    params = {name: dict(part.named_parameters()) for name, part in plain.named_children()}
    config = pm.MoEConfig(plain.router.in_features, 12, plain.router.out_features, pm.TopK(2))
    return MoE(copy.deepcopy(params), config, drop_in=True, **options)


class PlainMoE(nn.Module):
    """Top-2 in plain torch, with the same names. A call leaves its losses and its choices."""

    def __init__(self, dim=8, count=4, *, has_bias=False, dtype=torch.float64):
        super().__init__()
        self.router, self.experts = nn.Linear(dim, count, bias=False, dtype=dtype), nn.Module()
        self.experts.up = nn.Parameter(torch.randn(count, 24, dim, dtype=dtype) / 3)
        self.experts.down = nn.Parameter(torch.randn(count, dim, 12, dtype=dtype) / 3)
        self.register_buffer("bias", torch.zeros(count, dtype=torch.float32) if has_bias else None)
        self.counts = 0

    def forward(self, x):
        logits = self.router(x.flatten(0, -2))
        probs = logits.softmax(-1)
        best = (probs if self.bias is None else probs + self.bias).topk(2).indices
        chosen = torch.zeros_like(probs).scatter(1, best, 1.0)
        balance = len(probs.T) * (chosen.mean(0) / 2) @ probs.mean(0)
        self.losses = LOSSES["balance_loss"] * balance
        self.losses += LOSSES["z_loss"] * logits.logsumexp(-1).square().mean()
        self.counts += chosen.sum(0)
        gate, up = torch.einsum("td,ehd->teh", x.flatten(0, -2), self.experts.up).chunk(2, -1)
        weights = F.normalize(probs * chosen, p=1)
        y = torch.einsum("te,teh,edh->td", weights, F.silu(gate) * up, self.experts.down)
        return y.view(x.shape)

    def update_bias(self):
        self.bias += RATE * (self.counts.mean() - self.counts).sign().float()
        self.counts = 0


RUNS = {
    "plain": lambda f, x: f(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "nested": lambda f, x: checkpoint(partial(RUNS["reentrant"], f), x, use_reentrant=True),
}


class Stack(nn.Module):
    def __init__(self, layers, run="plain"):
        super().__init__()
        self.first, self.layers, self.run = nn.Linear(8, 8).double(), nn.ModuleList(layers), run

    def forward(self, x):
        h = self.first(x)
        for layer in self.layers:
            h = h + RUNS[self.run](layer, h)
        return (h - x).square().mean()


def stacks(run="plain", **options):
    plain = Stack([PlainMoE(has_bias="bias_rate" in options) for _ in range(2)])
    ours = Stack([layer_like(layer, **LOSSES, **options) for layer in plain.layers], run)
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def whole_loss(plain, x):
    return plain(x) + sum(layer.losses for layer in plain.layers)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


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
