"""Small losses, such as two tensor-parallel MLPs in a row, and the mesh that they run on."""

import torch
from torch.func import grad

import puremoe as pm
from puremoe import P

BOTH = (0, 1)
MLP = {"gain": P(), "up": P(None, "tp"), "down": P("tp")}
SPECS = MLP, P("dp")


def draw(world, *shape):
    return torch.randn(shape, dtype=torch.float64).to(world.device)


def mlp_inputs(world):
    shapes = {"gain": (3,), "up": (3, 4), "down": (4, 3)}
    return {name: draw(world, *shape) for name, shape in shapes.items()}, draw(world, 4, 3)


def two_mlps(total, wrap=lambda f: f):
    """`gain` meets both replicated and varying values."""
    block = wrap(lambda p, x: total((x @ p["up"]).tanh() @ p["down"], "tp"))
    return lambda p, x: total((block(p, block(p, x * p["gain"])) * p["gain"]).sin().sum(), "dp")


one_device, parallel = two_mlps(lambda x, axis: x), two_mlps(pm.psum)


def mapped(world, f, in_specs, out_specs, **options):
    mesh = world.mesh(dp=(world.size or 4) // 2, tp=2)
    return pm.shard_map(f, mesh, in_specs=in_specs, out_specs=out_specs, **options)


def local_loss(w, x):
    return (x @ w.exp()).square().mean()


def sum_sin(x):
    return x.sin().sum()


def clipped_step(loss):
    sgd = pm.sgd(0.5, max_grad_norm=0.1)
    return lambda p, x: sgd.step(p, grad(loss)(p, x), sgd.init(p))[0]
