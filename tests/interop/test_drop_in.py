"""The module in the place of an MLP: its own losses, bias and keys, beside plain torch."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call

import puremoe as pm
from puremoe.interop.nn import MoE, mark_loss
from tests import matrix
from tests.helpers import randn, random_params
from tests.interop.nets import (
    CONFIG,
    LOSSES,
    RATE,
    RUNS,
    PlainMoE,
    assert_close,
    gradients,
    layer_like,
    stacks,
    whole_loss,
)


def train_plain(plain, steps):
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for batches in steps:
        optimizer.zero_grad()
        (sum(whole_loss(plain, x) for x in batches) / len(batches)).backward()
        optimizer.step()
        for layer in plain.layers:
            layer.update_bias()
    return plain.state_dict()


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("marks", ["model", "loss"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_losses_and_bias_under_accumulation_scaling_and_checkpoints(run, marks, device):
    ours, plain = (model.to(device) for model in stacks(run, bias_rate=RATE))
    steps, optimizer = randn(3, 3, 10, 8, device=device), torch.optim.SGD(ours.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0, growth_interval=1)
    loss_of = mark_loss(ours) if marks == "model" else lambda x: mark_loss(ours(x))
    for batches in steps:
        optimizer.zero_grad()
        # All forward passes come first, as in a pipeline, so no backward pass may move the bias.
        for loss in [loss_of(x) for x in batches]:
            loss /= len(batches)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 64 and ours.layers[0].bias.any()
    assert_close(ours.state_dict(), train_plain(plain, steps))


@pytest.mark.parametrize("run", ["plain", "reentrant"])
def test_one_backward_pass_through_several_marked_losses(run):
    (ours, plain), (a, b) = stacks(run), randn(2, 10, 8)
    mark_loss(ours)
    ((ours(a) + ours(b)) / 2).backward()
    ((whole_loss(plain, a) + whole_loss(plain, b)) / 2).backward()
    assert_close(gradients(ours), gradients(plain))
    with pytest.raises(ValueError, match="marked losses of different weights"):
        (ours(a) + 2 * ours(b)).backward()


def test_an_unmarked_loss_is_refused_whatever_came_before():
    (ours, _), x = stacks(), randn(10, 8).requires_grad_()
    mark_loss(ours(x)).backward()
    with pytest.raises(RuntimeError, match="no marked loss"):
        ours(x).backward()
    with x.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        mark_loss(ours(x)).backward()
    with pytest.raises(RuntimeError, match="no marked loss"):
        ours(x).backward()


@pytest.mark.parametrize("wrap", [lambda x: (x, 1), lambda x: {"loss": x}], ids=["tuple", "dict"])
def test_a_model_may_return_more_than_its_loss(wrap):
    (ours, plain), x = stacks(), randn(10, 8)
    ours.register_forward_hook(lambda module, args, loss: wrap(loss))
    output = mark_loss(ours)(x)
    output["loss" if isinstance(output, dict) else 0].backward()
    whole_loss(plain, x).backward()
    assert_close(gradients(ours), gradients(plain))


def test_evaluation_adds_no_loss_and_counts_nothing():
    (ours, plain), x = stacks(bias_rate=RATE), randn(10, 8)
    with torch.no_grad():
        ours(x)
    for model in ours.eval(), plain:
        model(x).backward()
    assert_close(gradients(ours), gradients(plain))
    torch.optim.SGD(ours.parameters()).step()
    assert not ours.layers[0].bias.any()


def test_another_models_optimizer_leaves_the_bias():
    (ours, _), x = stacks(bias_rate=RATE), randn(10, 8)
    own, other = (torch.optim.SGD(m.parameters()) for m in (ours, nn.Linear(1, 1)))
    own.step()
    mark_loss(ours(x)).backward()
    other.step()
    assert not ours.layers[0].bias.any()
    own.step()
    assert ours.layers[0].bias.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_after_a_step_trains_on_by_itself(clone):
    (ours, plain), steps = stacks(bias_rate=RATE), randn(2, 1, 10, 8)

    def step(model, x):
        model.zero_grad()
        model(x).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return copy.deepcopy(model.state_dict())

    first = step(mark_loss(ours), steps[0, 0])
    assert_close(step(clone(ours), steps[1, 0]), train_plain(plain, steps))
    assert_close(ours.state_dict(), first, 0)


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["compile"])
def test_a_checkpointed_drop_in_compiles_whole(transform):
    (ours, plain), steps = stacks("checkpoint", bias_rate=RATE), randn(2, 2, 10, 8)
    compiled = matrix.compiled(mark_loss(ours))
    optimizer = torch.optim.SGD(ours.parameters(), 0.1)
    for batches in steps:
        optimizer.zero_grad()
        for x in batches:
            (compiled(x) / len(batches)).backward()
        optimizer.step()
    assert_close(ours.state_dict(), train_plain(plain, steps))


def check_marked_loss(transform):
    layer = layer_like(plain := PlainMoE(4, 3), **LOSSES)

    def ours(weights, x):
        return mark_loss(functional_call(layer, weights, x).square().mean())

    def oracle(weights, x):
        loss = functional_call(plain, weights, x).square().mean()
        return loss + (plain.losses - plain.losses.detach())

    weights = {name: p.detach() for name, p in plain.named_parameters()}
    matrix.check(transform, ours, oracle, weights, randn(5, 4))


FIRST_ORDER = "value backward checkpoint grad grad_of_each vjp vmap vmap_nested compile".split()  # noqa: SIM905


@pytest.mark.transforms
@pytest.mark.parametrize("transform", FIRST_ORDER)
@pytest.mark.covers("Layer: `interop.nn.MoE` with its own losses, and `mark_loss`")
def test_the_losses_under_transforms(transform):
    check_marked_loss(transform)


@pytest.mark.transforms
@pytest.mark.parametrize(
    "transform", [x for x in matrix.TRANSFORMS if x not in FIRST_ORDER and "compile" not in x]
)
def test_the_losses_are_refused_under_the_other_transforms(transform):
    with pytest.raises(ValueError, match=r"only a first derivative|different weights"):
        check_marked_loss(transform)


@pytest.mark.transforms
def test_per_example_gradients_have_each_examples_losses():
    (ours, plain), xs = stacks(bias_rate=RATE), randn(3, 10, 8)
    weights, loss = dict(ours.named_parameters()), partial(functional_call, mark_loss(ours))
    each = torch.vmap(torch.func.grad(loss), (None, 0))(weights, xs)
    whole_loss(plain, xs[1]).backward()
    assert_close(matrix.pick(each, 1), gradients(plain))


RANDOM = {
    "noise": (pm.TopK(2, noise=1.0, jitter=0.1), None),
    "lottery": (pm.TopK(2), pm.Capacity(0.5, priority="lottery")),
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("run", ["checkpoint", "reentrant"])
def test_keys_are_drawn_as_dropouts_masks_are(name, run):
    router, capacity = RANDOM[name]
    config, x = pm.MoEConfig(8, 12, 5, router, capacity=capacity), randn(20, 8).requires_grad_()
    layer = MoE(params := random_params(config), config, drop_in=True)

    def result(run):
        torch.manual_seed(1)
        x.grad = None
        (y := RUNS[run](layer, x)).sin().sum().backward()
        return y, x.grad

    assert_close(result(run), result("plain"))
    assert not layer(x).equal(layer(x))
    quiet = pm.MoEConfig(8, 12, 5, pm.TopK(2), capacity=capacity and pm.Capacity(0.5))
    assert_close(layer.eval()(x), pm.moe(params, x, quiet)[0], 0)
    assert_close(layer(x, key=pm.key(1)), pm.moe(params, x, config, key=pm.key(1))[0], 0)


@pytest.mark.transforms
@pytest.mark.filterwarnings("ignore:puremoe. the activation runs unfused")  # PReLU has a weight.
@pytest.mark.parametrize("transform", ["compile"])
def test_a_compiled_layer_draws_anew_and_only_in_training(transform):
    config, x = pm.MoEConfig(8, 12, 5, pm.TopK(2, noise=1.0), nn.PReLU()), torch.randn(9, 8)
    compiled = matrix.compiled(layer := MoE(None, config, drop_in=True), "eager")
    assert not compiled(x).equal(compiled(x))
    assert_close(compiled.eval()(x), layer(x, router=pm.TopK(2)), 1e-6)


def test_your_own_router_gets_a_key_only_in_a_drop_in_that_trains():
    def router(logits, *, key, **options):
        keys.append(key)
        return pm.TopK(2)(logits, **options)

    config, keys = pm.MoEConfig(8, 12, 5, router), []
    for drop_in, trains in (True, True), (True, False), (False, True):
        MoE(None, config, drop_in=drop_in).train(trains)(torch.ones(3, 8))
    assert [key is not None for key in keys] == [True, False, False]


def test_a_layer_starts_on_the_meta_device():
    with torch.device("meta"):
        layer = MoE(None, CONFIG, drop_in=True, bias_rate=RATE)
    assert all(x.is_meta for x in layer.state_dict().values())
    layer.to_empty(device="cpu").bias.fill_(torch.nan)
    layer.reset_parameters(pm.key(3))
    assert_close(layer.params, pm.init_moe(pm.key(3), CONFIG), 0)
    layer(torch.randn(9, 8)).sum().backward()
    layer.update_bias()
    assert layer.bias.abs().max() == RATE
    layer.reset_parameters()
    assert not layer.bias.any()
    assert not layer.router.weight.equal(pm.init_moe(pm.key(3), CONFIG)["router"]["weight"])


def test_mistakes_are_named():
    params, x = random_params(CONFIG), randn(4, 8)
    own = MoE(params | {"experts": {"w": randn(5, 8, 8)}}, CONFIG)
    late, inside = MoE(params, CONFIG), MoE(params, CONFIG, drop_in=True, z_loss=0.1)
    late.bias_rate = RATE
    calls = {
        "z_loss is -1": lambda: MoE(params, CONFIG, z_loss=-1),
        r"loss has shape \[4, 8\]": lambda: mark_loss(x),
        "share is for one loss": lambda: mark_loss(late, share=0.5),
        "initialise them yourself": own.reset_parameters,
        "bias_rate was 0": lambda: late(x),
        "inside shard_map": lambda: pm.shard_map(
            inside, pm.simulated_mesh(dp=2), in_specs=pm.P("dp"), out_specs=pm.P("dp")
        )(x),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
