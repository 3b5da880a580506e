"""A short training run on any mesh of "dp" and "ep". As a program, it runs under torchrun."""

import json
import sys

import torch
from torch.func import grad_and_value

import puremoe as pm
from puremoe import P

CONFIG = pm.MoEConfig(dim=4, hidden=4, num_experts=4, router=pm.TopK(2))
TOKENS = ("dp", "ep")


def train(mesh, steps, *, resume=None, save=None):
    """The losses, and the whole values at the end. With no mesh, it is the plain single device."""
    params = pm.init_moe(pm.key(0), CONFIG, dtype=torch.float64)
    for expert, weight in enumerate(params["experts"]["down"]):
        weight.fill_(expert)
    adam, specs = pm.adamw(0.03, max_grad_norm=1.0), pm.moe_specs(CONFIG, "ep")
    held = {"params": params, "state": adam.init(params), "bias": torch.zeros(4)}
    over, axis, laid_out = (TOKENS, "ep", None) if mesh else (None, None, None)
    if mesh:
        shards = pm.to_local(params, mesh, specs)
        adam = pm.shard_optimizer(adam, shards, mesh, specs, axis="dp", sum_over="dp")
        laid_out = {"params": specs, "state": adam.state_specs, "bias": P()}
        held = pm.to_local(held, mesh, laid_out)
    if resume:
        held = pm.load(resume, like=held, mesh=mesh, specs=laid_out)

    def step(held, x):
        def loss(params):
            y, routing = pm.moe(params, x, CONFIG, bias=held["bias"], axis=axis)
            error = (y - x.sin()).square().mean()
            error = pm.pmean(error, over) if mesh else error
            return error + 0.1 * pm.balance_loss(routing, axis=over), routing

        own = pm.pvary(held["params"], "dp") if mesh else held["params"]
        grads, (value, routing) = grad_and_value(loss, has_aux=True)(own)
        params, state = adam.step(held["params"], grads, held["state"])
        bias = pm.update_bias(held["bias"], routing, 0.01, axis=over)
        return {"params": params, "state": state, "bias": bias}, value

    if mesh:
        step = pm.shard_map(
            step, mesh, in_specs=(laid_out, P(TOKENS)), out_specs=(laid_out, P()), local=True
        )
    losses = []
    for _ in range(steps):
        x = pm.normal(pm.key(int(held["state"].count)), (16, 4), dtype=torch.float64)
        held, value = step(held, pm.to_local(x, mesh, P(TOKENS)) if mesh else x)
        losses.append(value.item())
    if save:
        pm.save(save, held, mesh=mesh, specs=laid_out)
    return losses, pm.to_whole(held, mesh, laid_out) if mesh else held


if __name__ == "__main__":
    with pm.process_mesh(dp=1, ep=2, backend="gloo", timeout=120) as mesh:
        print(json.dumps(train(mesh, 3, save=sys.argv[1])[0]))
