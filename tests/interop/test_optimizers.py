"""The optimizer classes, beside torch's own."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import puremoe as pm
from puremoe.interop import optim
from puremoe.interop.nn import MoE
from tests.helpers import randn, random_params
from tests.interop.nets import CONFIG, MAX_NORM, Net, assert_close, clipped_by_hand, reloaded, train

SETTINGS = {
    "AdamW": {"betas": (0.8, 0.9), "eps": 1e-6},
    "Adam": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_groups_schedulers_and_absent_gradients_act_as_in_torch(name, device):
    batches = randn(8, 6, 8, device=device)

    def run(library):
        net = Net(device)
        groups = [
            {"params": net.moe.parameters()},
            {"params": [net.first.weight], "weight_decay": 0.3},
        ]
        optimizer = getattr(library, name)(groups, **SETTINGS[name])
        schedule = lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=8)  # Momentum too.

        def before_step(step):
            if step:
                schedule.step()
            if step in (0, 3):
                net.moe.router.weight.grad = None
            if step in (2, 3, 5):
                net.moe.experts.up.grad = None

        return train(net, optimizer, batches, before_step)

    assert_close(run(optim), run(torch.optim))


def test_a_schedule_may_end_a_rounding_error_below_zero():
    def run(library):
        net = Net()
        optimizer = library.SGD(net.parameters(), 0.1)
        schedule = lr_scheduler.LinearLR(optimizer, 0.1, 0.0, total_iters=4)
        weights = train(net, optimizer, batches, lambda step: step and schedule.step())
        assert optimizer.param_groups[0]["lr"] < 0
        return weights

    batches = randn(5, 6, 8)
    assert_close(run(optim), run(torch.optim))


def test_a_wrappers_own_entries_in_the_state_survive_a_reload():
    net = Net()
    old, new = (optim.Adam(net.parameters()) for _ in range(2))
    train(net, old, randn(1, 6, 8), lambda _: setattr(net.first.bias, "grad", None))
    for p in net.parameters():
        old.state[p] |= {"average": p.detach().clone(), "rows": randn(3), "syncs": 2}
    new.load_state_dict(reloaded(old.state_dict()))
    assert_close(new.state_dict()["state"], old.state_dict()["state"], 0)


def regroup(optimizer):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()]})


def zero_a_state(optimizer):
    for value in optimizer.state[optimizer.param_groups[0]["params"][0]].values():
        value.zero_()


def drop_a_state(optimizer):
    del optimizer.state[optimizer.param_groups[0]["params"][1]]


def set_a_count(optimizer):
    optimizer.state[optimizer.param_groups[0]["params"][1]]["step"] = torch.tensor(7.0)


@pytest.mark.parametrize("edit", [regroup, zero_a_state, drop_a_state, set_a_count])
def test_each_parameter_keeps_its_own_count_through_an_edit(edit, device):
    batches = randn(6, 6, 8, device=device)

    def run(library):
        net = Net(device)
        optimizer = library.Adam(net.parameters(), 0.01)
        weights = train(net, optimizer, batches, lambda step: step == 3 and edit(optimizer))
        return weights, [int(optimizer.state[p]["step"]) for p in net.parameters()]

    assert_close(run(optim), run(torch.optim))


def test_momentum_passes_through_zero_and_a_reload_as_in_torch():
    batches, factors = randn(6, 6, 8), [0.0, 0.5, 0.9, 0.0, 0.0, 0.9]

    def run(library):
        net = Net()
        optimizer = library.SGD(net.parameters(), 0.05)

        def before_step(step):
            if step == 4:
                optimizer.load_state_dict(reloaded(optimizer.state_dict()))
            optimizer.param_groups[0]["momentum"] = factors[step]

        return train(net, optimizer, batches, before_step)

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize(("first", "second"), [("AdamW", "Adam"), ("Adam", "AdamW")])
def test_the_kind_of_decay_after_loading_is_torchs(first, second):
    batches = randn(4, 6, 8)

    def run(library):
        net = Net()
        old = getattr(library, first)(net.parameters(), 0.01, weight_decay=0.5)
        train(net, old, batches[:2])
        (new := getattr(library, second)(net.parameters())).load_state_dict(old.state_dict())
        return train(net, new, batches[2:])

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_of_torchs_optimizer_goes_on_in_ours(name):
    net, batches = Net(), randn(6, 6, 8)
    theirs = getattr(torch.optim, name)(net.parameters(), 0.05, **SETTINGS[name])
    train(net, theirs, batches[:3], lambda step: step or setattr(net.first.bias, "grad", None))
    twin = copy.deepcopy(net)
    ours = getattr(optim, name)(twin.parameters(), skip_nonfinite=True)
    ours.load_state_dict(theirs.state_dict())
    assert_close(train(twin, ours, batches[3:]), train(net, theirs, batches[3:]))
    assert ours.param_groups[0]["skip_nonfinite"]
    assert not {"exp_avg", "exp_avg_sq", "momentum_buffer"} & ours.state[twin.first.bias].keys()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("Adam", partial(torch.optim.Adam, amsgrad=True), "sets amsgrad"),
        ("SGD", partial(torch.optim.SGD, momentum=0.9, nesterov=True), "sets nesterov"),
        ("Adam", torch.optim.RAdam, "another optimizer's state"),  # Its entries are Adam's.
        ("Adam", torch.optim.SGD, "another optimizer's state"),
        ("SGD", partial(torch.optim.RMSprop, momentum=0.9), "another optimizer's state"),
    ],
)
def test_the_state_of_another_rule_is_refused(name, make, message):
    net = Net()
    train(net, theirs := make(net.parameters()), randn(1, 6, 8))
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)(net.parameters()).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("reloads", [False, True])
def test_the_moments_survive_a_change_of_dtype(reloads):
    ours, theirs = (nn.Linear(1, 1, bias=False) for _ in range(2))
    optimizers = optim.Adam(ours.parameters(), 0.25), torch.optim.Adam(theirs.parameters(), 0.25)
    for net in ours, theirs:
        nn.init.ones_(net.weight)
    for dtype, slope in (torch.float32, 4.0), (torch.bfloat16, -1.0), (torch.float32, 0.5):
        ours.to(dtype)
        if reloads:
            optimizers[0].load_state_dict(reloaded(optimizers[0].state_dict()))
        for net, optimizer in zip((ours, theirs), optimizers, strict=True):
            net.weight.grad = torch.full_like(net.weight, slope)
            optimizer.step()
        assert ("residual" in optimizers[0].state[ours.weight]) == (dtype == torch.bfloat16)
        assert_close(ours.weight.float(), theirs.weight, 2**-8)


def test_clipping_is_by_the_norm_of_all_groups(device):
    net, batches = Net(device), randn(3, 6, 8, device=device)
    optimizer = optim.SGD(net.first.parameters(), 0.05, max_grad_norm=MAX_NORM)
    optimizer.add_param_group({"params": net.moe.parameters()})
    optimizer.step()  # With no gradients, nothing happens.
    actual = train(net, optimizer, batches), optimizer.grad_norm
    assert_close(actual, clipped_by_hand(torch.optim.SGD, batches))


def test_one_bad_gradient_skips_every_group():
    net, (first, second) = Net(), randn(2, 1, 6, 8)
    groups = [{"params": part.parameters()} for part in net.children()]
    optimizer = optim.AdamW(groups, skip_nonfinite=True)
    before = copy.deepcopy((train(net, optimizer, first), optimizer.state_dict()["state"]))
    after = train(net, optimizer, second, lambda _: net.first.bias.grad.fill_(torch.nan))
    assert_close((after, optimizer.state_dict()["state"]), before, 0)


@pytest.mark.parametrize(
    "options", [{}, {"state_dtype": torch.bfloat16}, {"offload": True}], ids=str
)
def test_a_resumed_bfloat16_run_has_the_same_bits(options, device):
    batches = randn(6, 6, 8, device=device, dtype=torch.bfloat16)

    def start():
        net = Net(device, torch.bfloat16)
        optimizer = optim.AdamW(net.named_parameters(), 1e-2, **options)
        return net, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

    def advance(net, optimizer, schedule, batches):
        for x in batches.split(1):
            train(net, optimizer, x)
            schedule.step()
        return net.state_dict(), optimizer.state_dict()["state"]

    first, second = start(), start()
    train(*first[:2], batches[:1], lambda _: setattr(first[0].first.bias, "grad", None))
    advance(*first, batches[1:3])
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(reloaded(old.state_dict()))
    assert_close(advance(*second, batches[3:]), advance(*first, batches[3:]), 0)
    assert sorted(int(state["step"]) for state in second[1].state.values()) == [5, 6, 6, 6, 6]


def test_an_optimizer_resumes_from_a_checkpoint(tmp_path):
    def start():
        layer = MoE(random_params(CONFIG, dtype=torch.float32), CONFIG)
        adam = optim.AdamW(layer.parameters(), state_dtype=torch.bfloat16)
        return layer, adam, lr_scheduler.MultiStepLR(adam, [1, 3])

    def step(layer, adam, schedule):
        adam.zero_grad()
        layer(x)[0].square().sum().backward()
        adam.step()
        schedule.step()

    x, unbroken, resumed = torch.randn(6, 8), start(), start()
    for _ in range(2):
        step(*unbroken)
    pm.save(tmp_path, [part.state_dict() for part in unbroken])
    step(*resumed)  # An optimizer has no state before its first step.
    loaded = pm.load(tmp_path, like=[part.state_dict() for part in resumed])
    for part, state in zip(resumed, loaded, strict=True):
        part.load_state_dict(state)
    for run in (unbroken, resumed) * 2:
        step(*run)
    assert_close(resumed[0].params, unbroken[0].params, tolerance=0)


def test_autocast_with_a_gradient_scaler(device):
    def run(library):
        torch.manual_seed(1)
        batches, net = torch.randn(4, 6, 8).to(device), Net(device, torch.float32)
        optimizer = library.SGD(net.parameters(), 0.1, momentum=0.5)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-32)
        for x in batches:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                assert net.moe(x)[0].dtype == torch.float16
                loss = net(x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**8  # Just the first step overflowed.
        return net.state_dict(), batches

    actual, batches = run(optim)
    assert_close(actual, run(torch.optim)[0], 1e-4)
    exact = Net(device, torch.float32)
    assert_close(
        actual, train(exact, torch.optim.SGD(exact.parameters(), 0.1, 0.5), batches[1:]), 2e-3
    )


def test_a_closure_and_a_copy():
    net, x = Net(), randn(6, 8)
    optimizer = optim.Adam(net.parameters(), 0.01)

    def closure():
        (loss := net(x)).backward()
        return loss

    assert optimizer.step(closure) > net(x)
    twin = copy.deepcopy((net, optimizer))
    assert_close(train(*twin, [x]), train(net, optimizer, [x]), 0)


def test_mistakes_are_named_and_change_nothing():
    net, other, x = Net(), Net(), randn(1, 6, 8)
    optimizer, theirs = optim.AdamW(net.parameters()), optim.SGD(net.parameters(), 0.5)
    backwards = optim.AdamW([*other.parameters()][::-1])
    for args in (net, optimizer, x), (net, theirs, x), (other, backwards, x):
        train(*args)
    before = copy.deepcopy(optimizer.state_dict())
    calls = {
        "call MoE": lambda: MoE(CONFIG, net.moe.params),
        r'params\["router"\] is a str': lambda: MoE({"router": "linear"}, CONFIG),
        "no option amsgrad": lambda: optim.AdamW(net.parameters(), amsgrad=True),
        "lr is -1": lambda: optimizer.add_param_group({"params": other.parameters(), "lr": -1}),
        "another optimizer's state": lambda: optimizer.load_state_dict(theirs.state_dict()),
        "sets maximize": lambda: optim.SGD([{"params": net.parameters(), "maximize": True}]),
        "parameter 0 has shape .* but its mu": lambda: optimizer.load_state_dict(
            backwards.state_dict()
        ),
        "match the size": lambda: optimizer.load_state_dict(optim.AdamW([x]).state_dict()),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_close(optimizer.state_dict()["state"], before["state"], 0)


def test_muon_is_the_pure_recipe(device):
    batches, net = randn(3, 6, 8, device=device), Net(device)
    params = {name: p.detach().clone() for name, p in net.named_parameters()}
    pure = pm.muon_adamw(0.05, max_grad_norm=MAX_NORM)
    state = pure.init(params)
    optimizer = optim.Muon(net.named_parameters(), 0.05, max_grad_norm=MAX_NORM)

    def follow(*_):
        grads = {name: p.grad for name, p in net.named_parameters()}
        pure.step(params, grads, state, donate=True)

    for batch in batches:
        optimizer.register_step_pre_hook(follow)
        train(net, optimizer, [batch])
        saved, optimizer = reloaded(optimizer.state_dict()), optim.Muon(net.named_parameters())
        optimizer.load_state_dict(saved)
    assert_close(dict(net.named_parameters()), params)
    assert "nu" in optimizer.state[net.moe.router.weight]
    assert "nu" not in optimizer.state[net.moe.experts.up]


def test_muon_goes_on_from_torchs_state():
    weights, (*grads, last) = nn.Parameter(torch.zeros(24, 8)), torch.randn(3, 24, 8)
    theirs = torch.optim.Muon([weights], 0.1, momentum=0.8, nesterov=False, ns_steps=3)
    for weights.grad in grads:
        theirs.step()
    ours = optim.Muon([twin := copy.deepcopy(weights)])
    ours.load_state_dict(reloaded(theirs.state_dict()))
    before, weights.grad, twin.grad = weights.detach().clone(), last, last
    theirs.step()
    ours.step()
    assert (twin - weights).norm() < 0.03 * (weights - before).norm()  # torch's is in bfloat16.
