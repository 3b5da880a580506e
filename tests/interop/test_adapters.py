"""The module and the optimizers, beside the pure functions and torch's own optimizers."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_leaves

import puremoe as pm
from puremoe.interop import optim
from puremoe.interop.nn import MoE
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.ranks import on

CONFIG = pm.MoEConfig(8, 12, 5, pm.TopK(2))  # No number of ranks here divides the experts.
CONFIGS = {
    "plain": CONFIG,
    "options": pm.MoEConfig(
        *(8, 12, 5, pm.TopK(2), "gelu", pm.Capacity(1.0, per_sequence=True)),
        gate=pm.CosineGate(4),  # Its "keys" could not be a name in a ParameterDict.
        expert_bias=True,
        shared_hidden=4,
    ),
}
MAX_NORM = 0.05
SETTINGS = {
    "AdamW": {"betas": (0.8, 0.9), "eps": 1e-6},
    "Adam": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
}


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


@pytest.mark.parametrize("name", CONFIGS)
def test_the_module_is_the_pure_function(name, device):
    config, x = CONFIGS[name], randn(3, 6, 8, device=device)
    params, mask = random_params(config, device), x[..., 0] > -1
    layer = MoE(params, config)
    assert_close(layer(x, mask=mask), pm.moe(params, x, config, mask=mask), 0)

    layer(x)[0].sin().sum().backward()
    expected = grad(lambda params: pm.moe(params, x, config)[0].sin().sum())(params)
    assert_close([p.grad for p in tree_leaves(layer.params)], tree_leaves(expected))

    def loss(weights, row):
        return functional_call(layer, weights, (row,))[0].sin().sum()

    each = vmap(grad(loss), (None, 0))(dict(layer.named_parameters()), x)
    assert_close([g.sum(0) for g in each.values()], [p.grad for p in layer.parameters()])


@matrix.each_transform
@pytest.mark.covers("Layer: `interop.nn.MoE`, by `functional_call`")
def test_the_module_under_transforms(transform):
    config = pm.MoEConfig(4, 2, 3, pm.TopK(2))
    layer = MoE(random_params(config), config)
    weights = {name: randn(*p.shape) for name, p in layer.named_parameters()}

    def loop(weights, x):
        experts = {name: weights[f"experts.{name}"] for name in ("up", "down")}
        params = {"router": {"weight": weights["router.weight"]}, "experts": experts}
        return oracle.layer(params, x, 2)

    matrix.check(
        transform, lambda w, x: functional_call(layer, w, (x,))[0], loop, weights, randn(3, 4)
    )


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_and_copies(assign):
    config, x = CONFIGS["options"], randn(6, 8)
    layer, other = (MoE(random_params(config), config) for _ in range(2))
    assert {"router.keys", "experts.up_bias", "shared.down"} < layer.state_dict().keys()
    assert not other(x)[0].equal(layer(x)[0])
    other.load_state_dict(reloaded(layer.state_dict()), assign=assign)
    assert_close(other(x), layer(x), 0)
    assert copy.deepcopy(layer).float()(x.float())[0].dtype == torch.float32
    assert layer.experts.up.dtype == torch.float64


def test_your_own_experts_with_nested_and_tied_parameters():
    def experts(params, rows, sizes):
        for weight in params["stack"]:
            rows = pm.grouped_matmul(rows, weight, sizes).tanh()
        return rows

    config, tied, x = (
        pm.MoEConfig(8, 8, 5, pm.TopK(2), expert_fn=experts),
        randn(5, 8, 8),
        randn(6, 8),
    )
    params = random_params(config) | {"experts": {"stack": [tied, randn(5, 8, 8), tied]}}
    layer = MoE(params, config)
    assert [*dict(layer.experts.named_parameters())] == ["stack.0", "stack.1"]
    assert_close(layer(x), pm.moe(params, x, config), 0)


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["compile"])
def test_the_module_compiles_whole(transform):
    layer, x = MoE(random_params(CONFIGS["options"]), CONFIGS["options"]), randn(3, 6, 8)
    compiled = matrix.compiled(layer)
    for tokens in x, x[:, :5]:
        assert_close(compiled(tokens), layer(tokens))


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


def clipped_by_hand(make, batches):
    """The weights after training with torch's optimizer on one device, and the last norm."""
    net, norms = Net(batches.device), []

    def clip(_):
        norms.append(torch.cat([p.grad.flatten() for p in net.parameters()]).norm())
        assert norms[-1] > MAX_NORM
        for p in net.parameters():
            p.grad *= MAX_NORM / norms[-1]

    return train(net, make(net.parameters(), 0.05), batches, clip), norms[-1]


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


@pytest.mark.transforms
def test_an_exported_module_can_be_saved_and_loaded(tmp_path):
    layer, x = MoE(random_params(CONFIG), CONFIG), randn(6, 8)
    torch.export.save(torch.export.export(layer, (randn(6, 8),)), tmp_path / "layer.pt2")
    y, routing = torch.export.load(tmp_path / "layer.pt2").module()(x)
    assert type(routing) is pm.Routing
    assert_close((y, routing), layer(x))


def test_torch_loads_our_named_tuples_without_running_code(tmp_path):
    params = random_params(CONFIG)
    routing = pm.moe(params, randn(6, 8), CONFIG)[1]
    values = routing, pm.plan(routing), pm.routing_stats(routing), pm.adam(0.1).init(params)
    torch.save(values, tmp_path / "values.pt")
    loaded = torch.load(tmp_path / "values.pt", weights_only=True)
    assert [*map(type, loaded)] == [*map(type, values)]
    assert_close(loaded, values, tolerance=0)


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
    optimizer, theirs = optim.AdamW(net.parameters()), torch.optim.AdamW(net.parameters(), 0.5)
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
