"""Experts divided among four ranks, beside fully_shard and DDP, against plain torch on one."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import puremoe as pm
from puremoe.interop import optim
from puremoe.interop.nn import MoE, distribute, mark_loss
from tests.helpers import randn, random_params
from tests.interop.nets import (
    CONFIG,
    MAX_NORM,
    RATE,
    Stack,
    assert_close,
    gradients,
    stacks,
    whole_loss,
)
from tests.ranks import on


def whole(tensors):
    return {k: x.full_tensor() if hasattr(x, "placements") else x for k, x in tensors.items()}


def fully_sharded(model, mesh, experts, **options):
    from torch.distributed.fsdp import fully_shard

    for module in *model.layers, model:
        fully_shard(module, mesh=mesh, ignored_params=experts, **options)
    return model


TWO_BY_TWO = {"dp": 2, "ep": 2}
# The mesh and the axis; how the layers run; what holds the other parameters; and what clips.
CASES = {
    "fully_shard": ({"ep": 4}, "ep", "plain", "same mesh", nn.utils.clip_grad_norm_),
    "hybrid": (TWO_BY_TWO, "ep", "reentrant", "same mesh", nn.utils.clip_grad_norm_),
    "two meshes": (TWO_BY_TWO, "ep", "checkpoint", "flat mesh", optim.clip_grad_norm_),
    "gathered": (TWO_BY_TWO, pm.Parallel(("dp", "ep"), gather="ep"), "plain", "flat mesh", None),
    "ddp": (TWO_BY_TWO, "ep", "checkpoint", "ddp", None),
    "ddp and torch's adam": ({"ep": 4}, "ep", "plain", "ddp", optim.clip_grad_norm_),
    "undivided": ({"ep": 4}, (), "plain", "ddp", nn.utils.clip_grad_norm_),
}


@pytest.mark.parametrize("case", CASES)
@on("gloo", "nccl")
def test_training_is_that_of_one_device(world, case):
    sizes, axis, run, rest, clip = CASES[case]
    model, plain = (x.to(world.device) for x in stacks(run, bias_rate=RATE))
    steps, mesh = randn(2, 2, world.size, 5, 8, device=world.device), world.mesh(**sizes)

    experts = distribute(mark_loss(model), mesh, axis)
    if rest == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        mesh = mesh if rest == "same mesh" else world.mesh(ep=4)
        wrapped = fully_sharded(model, mesh.device_mesh, experts)
    assert len(experts) == 4 * bool(axis) and all(len(p.to_local()) < 4 for p in experts)

    ours = optim.AdamW(model.parameters(), 0.01, max_grad_norm=MAX_NORM)
    ours = torch.optim.AdamW(model.parameters(), 0.01, foreach=False) if clip else ours
    theirs = torch.optim.AdamW(plain.parameters(), 0.01)
    for batches in steps:
        for x in batches:
            (wrapped(x[world.rank]) / 2).backward()
            (whole_loss(plain, x) / 2).backward()
        assert_close(whole(gradients(model)), gradients(plain), 1e-6)
        assert nn.utils.clip_grad_norm_(plain.parameters(), MAX_NORM) > MAX_NORM
        if clip:
            clip(model.parameters(), MAX_NORM)
            assert_close(whole(gradients(model)), gradients(plain), 1e-6)
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        for layer in plain.layers:
            layer.update_bias()
    # torch adds 1e-6 to the norm that it clips by.
    assert_close(whole(model.state_dict()), plain.state_dict(), 1e-6)


@on("gloo")
def test_ranks_with_other_numbers_of_tokens_and_a_hook(world):
    (model, plain), x = stacks(), randn(10, 8)
    model.layers[0].experts.register_forward_hook(lambda *_: None)
    distribute(model, world.mesh(**TWO_BY_TWO).device_mesh, "ep")
    own = x.split([1, 2, 3, 4])[world.rank]
    share = world.size * len(own) / len(x)
    wrapped = DistributedDataParallel(model)
    mark_loss(wrapped(own) * share, share=share).backward()
    whole_loss(plain, x).backward()
    assert_close(whole(gradients(model)), gradients(plain))


@on("gloo")
def test_fully_shard_on_the_children(world):
    from torch.distributed.fsdp import fully_shard

    (model, plain), x, mesh = stacks(), randn(4, 3, 8), world.mesh(ep=4)
    distribute(mark_loss(model), mesh, ())
    for module in *model.layers[0].children(), model:
        fully_shard(module, mesh=mesh.device_mesh)
    model(x[world.rank]).backward()
    whole_loss(plain, x).backward()
    assert_close(whole(gradients(model)), gradients(plain))


@on("gloo")
def test_from_the_meta_device_in_mixed_precision(world):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    config, mesh = replace(CONFIG, num_experts=4), world.mesh(**TWO_BY_TWO)
    with torch.device("meta"):
        model = Stack([MoE(None, config, drop_in=True, bias_rate=RATE)]).float()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    fully_sharded(model, mesh.device_mesh, distribute(model, mesh, "ep"), mp_policy=policy)
    (layer,) = model.to_empty(device="cpu").layers
    torch.manual_seed(world.rank)
    model.first.reset_parameters()
    layer.reset_parameters(pm.key(world.rank))
    expected = MoE(pm.init_moe(pm.key(0), config), config, drop_in=True, bias_rate=RATE).eval()
    assert_close(whole(layer.state_dict()), expected.state_dict(), 0)

    outputs = []
    layer.register_forward_hook(lambda _, args, y: outputs.append((y, expected.bfloat16()(*args))))
    model(torch.randn(6, 8)).backward()
    assert_close(*outputs[0], 2**-6)
    assert layer.experts.up.grad.dtype == layer.bias.dtype == torch.float32


@on("gloo")
def test_a_noisy_router_draws_as_on_one_device_and_a_copy_shares_the_mesh(world):
    config, x = pm.MoEConfig(8, 12, 4, pm.TopK(2, noise=1.0)), randn(4, 3, 8)
    alone, spread = (MoE(random_params(config), config, drop_in=True) for _ in range(2))
    distribute(spread, world.mesh(ep=4), "ep")
    state = torch.get_rng_state()
    expected = alone(x)[world.rank]
    torch.set_rng_state(state)
    assert_close(copy.deepcopy(spread)(x[world.rank]), expected)


@on("gloo")
def test_a_model_that_is_averaged_over_too_few_ranks_is_found_out(world):
    (model, _), mesh, x = stacks(), world.mesh(**TWO_BY_TWO), randn(4, 3, 8)[world.rank]
    distribute(mark_loss(model), mesh, "ep")
    wrapped = DistributedDataParallel(model, process_group=mesh.device_mesh.get_group("dp"))
    wrapped(x).backward()
    optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(ValueError, match="the ranks' routers differ"):
        wrapped(x)


@on("gloo")
def test_mistakes_are_named(world):
    mesh, (model, _), (done, _) = world.mesh(**TWO_BY_TWO), stacks(bias_rate=RATE), stacks()
    distribute(done, mesh, "ep")
    calls = {
        "the copies would drift": lambda: model(randn(3, 8)),
        "Pass the whole mesh": lambda: distribute(model, mesh.device_mesh["ep"], "ep"),
        "in that order": lambda: distribute(model, mesh, ("ep", "dp")),
        "hidden units": lambda: distribute(model, mesh, pm.Parallel("ep", hidden="dp")),
        "5 experts.* 2 ranks": lambda: distribute(MoE(None, CONFIG), mesh, "ep"),
        "no MoE in this Linear": lambda: distribute(model.first, mesh, "ep"),
        "already sharded": lambda: distribute(done, mesh, "ep"),
        "leave axis out": lambda: done.layers[0](randn(3, 8), axis="ep"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
