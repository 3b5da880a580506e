"""The module and the optimizers under DDP and FSDP, beside one device."""

import pytest
import torch
from torch import nn

from puremoe.interop import optim
from tests.helpers import randn
from tests.interop.nets import MAX_NORM, Net, assert_close, clipped_by_hand, reloaded, train
from tests.ranks import on


def sharded(world, **mesh):
    from torch.distributed.fsdp import fully_shard

    net, ranks = Net(world.device), world.mesh(**mesh).device_mesh
    fully_shard(net.moe, mesh=ranks)
    fully_shard(net, mesh=ranks)
    return net, optim.AdamW(net.parameters(), 0.05, max_grad_norm=MAX_NORM)


@on("gloo", "nccl")
def test_distributed_data_parallel(world):
    batches, net = randn(3, world.size, 2, 8, device=world.device), Net(world.device)
    wrapped = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = optim.AdamW(net.parameters(), 0.05, max_grad_norm=MAX_NORM)
    train(wrapped, optimizer, batches[:, world.rank])
    actual = net.state_dict(), optimizer.grad_norm
    assert_close(actual, clipped_by_hand(torch.optim.AdamW, batches))


@pytest.mark.parametrize("mesh", [{"dp": 4}, {"copies": 2, "dp": 2}], ids=["sharded", "hybrid"])
@on("gloo", "nccl")
def test_fully_shard_and_its_checkpoints(world, mesh):
    from torch.distributed.checkpoint import state_dict

    batches = randn(4, world.size, 3, 2, 8, device=world.device)
    first, second = sharded(world, **mesh), sharded(world, **mesh)
    train(*first, batches[:2, world.rank])
    whole = state_dict.StateDictOptions(full_state_dict=True)
    weights, moments = reloaded(state_dict.get_state_dict(*first, options=whole))
    assert moments["state"]["moe.experts.up"]["mu"].shape == (5, 24, 8)
    state_dict.set_state_dict(
        *second, model_state_dict=weights, optim_state_dict=moments, options=whole
    )
    for net, optimizer in first, second:
        trained = train(net, optimizer, batches[2:, world.rank])
        actual = {name: p.full_tensor() for name, p in trained.items()}, optimizer.grad_norm
        assert_close(actual, clipped_by_hand(torch.optim.AdamW, batches))


@on("gloo")
def test_a_gradient_in_partial_sums_is_completed(world):
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = world.mesh(dp=4).device_mesh
    weight = nn.Parameter(DTensor.from_local(torch.zeros(3), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.full((3,), 1.0 + world.rank), mesh, [Partial()])
    optim.SGD([weight], lr=1.0).step()
    assert weight.to_local().tolist() == [-10] * 3


@on("gloo", "nccl")
def test_muon_on_shards_of_matrices(world):
    batches, (net, _) = randn(2, world.size, 2, 8, device=world.device), sharded(world, dp=4)
    alone = Net(world.device)
    for model, data in (net, batches[:, world.rank]), (alone, batches.flatten(1, 2)):
        train(model, optim.Muon(model.named_parameters(), 0.05), data)
    assert_close([p.full_tensor() for p in net.parameters()], [*alone.parameters()], 1e-7)
