"""A DTensor works, or is refused by name. It never reaches a kernel."""

import re

import pytest
import torch
from torch.func import grad, vmap

import puremoe as pm
from puremoe import P
from tests.ranks import on

CONFIG = pm.MoEConfig(dim=8, hidden=16, num_experts=4, router=pm.TopK(2))


def assert_refused(calls):
    for leaf, call in calls:
        with pytest.raises((TypeError, ValueError), match=re.escape(f"{leaf} is a DTensor")):
            call()


@on("gloo", ranks=2)
def test_entry_points_name_the_dtensor(world):
    mesh, key, x = world.mesh(a=2), pm.key(0), torch.randn(6, 8)
    params, adam = pm.init_moe(key, CONFIG), pm.adam(0.1)
    state, routing = adam.init(params), pm.moe(params, x, CONFIG)[1]
    plan, up, counts = pm.plan(routing), params["experts"]["up"], torch.tensor([1, 2])
    one, cosine = torch.ones(()), pm.CosineGate()

    def d(values):
        return pm.to_dtensor(values, mesh, P())

    def inside(f, *args):
        return mesh.run(lambda: f(*args, "a"), None)

    def loss(params, x):
        return pm.moe(params, x, CONFIG)[0].sum()

    down = '["experts"]["down"]'
    mixed = {**params, "experts": {**params["experts"], "down": d(params["experts"]["down"])}}
    calls = [
        (f"moe: params{down}", lambda: loss(mixed, x)),
        (f"moe: params{down}", lambda: grad(loss)(mixed, x)),
        (f"moe: params{down}", lambda: pm.value_and_grad(loss)(mixed, x)),
        ("moe: x", lambda: loss(params, d(x))),
        ("moe: x", lambda: vmap(grad(loss), (None, 0))(params, d(x))),
        ("moe: mask", lambda: pm.moe(params, x, CONFIG, mask=d(x[:, 0] > 0))),
        (f"adam.init: params{down}", lambda: adam.init(mixed)),
        (f"adam.step: params{down}", lambda: adam.step(mixed, params, state)),
        (f"adam.step: grads{down}", lambda: adam.step(params, mixed, state, donate=True)),
        (f"global_norm: grads{down}", lambda: pm.global_norm(mixed)),
        ("adam: lr", lambda: pm.adam(d(one))),
        ("adam.step: grad_norm", lambda: adam.step(params, params, state, grad_norm=d(one))),
        ("adam.step: loss_scale", lambda: adam.step(params, params, state, loss_scale=d(one))),
        ("state.count", lambda: adam.step(params, params, state._replace(count=d(state.count)))),
        (f"norms: params{down}", lambda: pm.per_example_grad_norms(loss, mixed, x)),
        ("clipped_grad_sum: batch[0]", lambda: pm.clipped_grad_sum(loss, params, d(x), max_norm=1)),
        (f"move_experts: x{down}", lambda: pm.move_experts(mixed, torch.arange(4), CONFIG)),
        ("x", lambda: pm.LinearGate()(params["router"], d(x))),
        ("x", lambda: cosine(cosine.init(key, 8, 4, x.dtype), d(x))),
        ("dispatch: plan.targets", lambda: pm.dispatch(x, d(plan))),
        ("split: key", lambda: pm.split(d(key), 2)),
        ("fold_in: data", lambda: pm.fold_in(key, d(key))),
        ("bernoulli: p", lambda: pm.bernoulli(key, d(x.sigmoid()))),
        ("TopK: logits", lambda: pm.TopK(2)(d(routing.logits))),
        ("z_loss: routing.logits", lambda: pm.z_loss(d(routing))),
        ("dispatch: x", lambda: pm.dispatch(d(x), plan)),
        ("sizes", lambda: pm.grouped_matmul(x, up, d(torch.tensor([1, 2, 3, 0])))),
        ("psum: x", lambda: inside(pm.psum, d(x))),
        ("ragged_all_to_all: counts", lambda: inside(pm.ragged_all_to_all, x, d(counts))),
        (
            "shard_map: x",
            lambda: pm.shard_map(lambda x: x, mesh, in_specs=P(), out_specs=P())(d(x)),
        ),
        ("to_local: x", lambda: pm.to_local(d(x), mesh, P("a"))),
    ]
    assert_refused(calls)


@on("gloo", ranks=2)
def test_transforms_of_plain_torch_take_dtensors(world):
    mesh, x = world.mesh(a=2), torch.randn(4, 3)
    sharded = pm.to_dtensor(pm.to_local(x, mesh, P("a")), mesh, P("a"))
    value, slope = pm.value_and_grad(pm.remat(lambda x: x.square().sum()))(sharded)
    torch.testing.assert_close(
        (value.full_tensor(), slope.full_tensor()), (x.square().sum(), 2 * x)
    )
    mean = pm.accumulate(lambda x: x.square().mean(), microbatches=2, in_dims=0)(sharded)
    torch.testing.assert_close(mean.full_tensor(), x.square().mean())


@pytest.mark.transforms
@on("gloo", ranks=2)
def test_the_check_is_traced(world):
    x = torch.tensor([3.0, 4.0])
    assert torch.compile(pm.global_norm, backend="eager", fullgraph=True)(x) == 5
    compiled, sharded = (
        torch.compile(pm.global_norm, backend="eager"),
        pm.to_dtensor(x, world.mesh(a=2), P()),
    )
    assert_refused([("global_norm: grads", lambda: compiled(sharded))])
