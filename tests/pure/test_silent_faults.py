"""Ways in which the layer could give a wrong number and no error."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import autograd
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.kernels import dense
from puremoe.pure.routers.published import SqrtSoftplus
from tests import matrix, oracle
from tests.helpers import output_and_gradients, randn, random_params, relative_errors

CONFIG = pm.MoEConfig(8, 16, 4, pm.TopK(2))
BIASED = replace(CONFIG, expert_bias=True)


@pytest.mark.parametrize("name", ["up", "down", "up_bias", "down_bias"])
@pytest.mark.parametrize("weighting", ["after", "before"])
def test_an_expert_reaches_only_the_tokens_that_chose_it(name, weighting, device):
    config = replace(BIASED, weighting=weighting)
    params, x = random_params(config, device), randn(16, 8, device=device)
    ids = torch.tensor([[0, 1]] * 15 + [[1, 2]], device=device)

    def layer(params, x):
        return pm.moe(params, x, config, router=pm.Replay(ids))[0]

    clean = output_and_gradients(layer, params, x)
    params["experts"][name][3] = torch.nan
    assert_close(output_and_gradients(layer, params, x), clean, rtol=0, atol=0)
    params["experts"][name][2] = torch.nan
    assert layer(params, x).isnan().any(-1).tolist() == [False] * 15 + [True]


def test_a_token_reaches_only_the_biases_that_it_chose(device):
    params, x = random_params(BIASED, device), randn(3, 8, device=device)
    ids = torch.tensor([[0, 1], [1, 2], [2, 3]], device=device)
    mask = torch.tensor([True, True, False], device=device)
    seed = torch.tensor([[torch.nan], [1], [torch.nan]]).to(x).expand(3, 8)
    _, pull_back = torch.func.vjp(
        lambda p: pm.moe(p, x, BIASED, mask=mask, router=pm.Replay(ids))[0], params
    )
    spoilt = pull_back(seed)[0]["experts"]["down_bias"].isnan().any(-1)
    assert spoilt.tolist() == [True, True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("batch", "tokens", "dim"), [(1, 700, 136), (5, 90, 7), (150, 2, 8)])
def test_the_biases_gradient_sums_over_tokens_and_batches(batch, tokens, dim, dtype, device):
    config = replace(BIASED, dim=dim)
    params = random_params(config, device, dtype)
    x, seed = randn(2, batch, tokens, dim, device=device, dtype=dtype)

    def loss(params):
        y, routing = vmap(lambda x: pm.moe(params, x, config))(x)
        return (y * seed).sum(), routing

    grads, routing = grad(loss, has_aux=True)(params)
    shares = torch.nn.functional.one_hot(routing.experts, 4) * routing.weights[..., None].double()
    expected = torch.einsum("btke,btd->ed", shares, seed.double())
    assert (
        relative_errors([grads["experts"]["down_bias"]], [expected])[0] < 8 * torch.finfo(dtype).eps
    )


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        self.elements = max(self.elements, *sizes, 0)
        return out


def test_biases_take_no_memory_for_each_pair_of_experts():
    def largest(expert_bias):
        config = pm.MoEConfig(8, 4, 100, pm.ExpertChoice(2), expert_bias=expert_bias)
        params, x = random_params(config), randn(256, 8)
        with Largest() as seen:
            output_and_gradients(lambda *args: pm.moe(*args, config)[0], params, x)
        return seen.elements

    assert largest(True) == largest(False)


CONFIGS = {
    "plain": CONFIG,
    "biased gate": replace(BIASED, gate=pm.LinearGate(bias=True)),
    "cosine": replace(CONFIG, gate=pm.CosineGate(4)),
    "shared": replace(CONFIG, shared_hidden=8, shared_gate=True),
    "soft": replace(CONFIG, router=pm.Soft(2)),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("order", [1, 2])
def test_autocast_does_not_reach_a_backward_pass(name, order, device):
    config = CONFIGS[name]
    params = random_params(config, device, torch.float32)
    x = randn(300, 8, device=device, dtype=torch.float32)

    def loss(params):
        with torch.autocast(device.type, enabled=False):
            y, routing = pm.moe(params, x, config)
            return 1e-5 * (pm.z_loss(routing) + y.square().mean())

    f = grad(loss) if order == 1 else grad(lambda p: 1e5 * matrix.dot(grad(loss)(p), params))
    with torch.autocast(device.type, torch.float16):
        actual = f(params)
    assert max(relative_errors(tree_leaves(actual), tree_leaves(f(params)))) < 1e-5


def test_autocast_leaves_the_routers_gradient_exact(device):
    params = random_params(CONFIG, device, torch.float32)
    x = randn(16, 8, device=device, dtype=torch.float32)
    with torch.autocast(device.type, torch.float16):
        _, grads = pm.value_and_grad(lambda p: 1e-5 * pm.z_loss(pm.moe(p, x, CONFIG)[1]))(params)
    truth = grad(lambda w: 1e-5 * (x @ w.T).logsumexp(-1).square().mean())
    assert_close(
        grads["router"]["weight"], truth(params["router"]["weight"]), rtol=1e-4, atol=1e-11
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("router", [pm.TopK(2), pm.Sinkhorn(2)], ids=repr)
def test_a_rounded_bias_is_refused(router, dtype):
    with pytest.raises(ValueError, match="rounding changes which experts are chosen"):
        router(randn(5, 4), bias=torch.tensor([5, 5.014, 4.986, 5.01], dtype=dtype))


@pytest.mark.transforms
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_reentrant_checkpoint_cannot_lose_a_compiled_routers_gradient(backend):
    params, x = matrix.tracked((random_params(CONFIG), randn(16, 8)))
    layer = torch.compile(lambda x: pm.moe(params, x, CONFIG), backend=backend, fullgraph=True)
    with torch.no_grad():  # This graph must not serve the checkpoint.
        assert not layer(x)[1].probs.requires_grad
    y, routing = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(ValueError, match="reentrant checkpoint"):
        (y.sum() + pm.balance_loss(routing)).backward()
    x.grad = None
    checkpoint(layer, x, use_reentrant=True)[0].sum().backward()
    assert_close(x.grad, torch.autograd.grad(pm.moe(params, x, CONFIG)[0].sum(), x)[0])


def test_a_reentrant_checkpoint_cannot_lose_the_routers_gradient():
    params, x = matrix.tracked((random_params(CONFIG), randn(16, 8)))
    stored = []

    def layer(x):
        y, routing = pm.moe(params, x, CONFIG)
        stored.append(pm.balance_loss(routing))
        return y, routing, pm.balance_loss(routing)

    for loss in (
        pm.balance_loss,
        pm.z_loss,
        lambda routing: routing.probs[0, 0],
        lambda _: stored[-1],
    ):
        y, routing, _ = checkpoint(layer, x, use_reentrant=True)
        with pytest.raises(ValueError, match="reentrant checkpoint"):
            (y.sum() + loss(routing)).backward()

    _, routing = checkpoint(lambda x: (x + 1, pm.TopK(2)(x)), x, use_reentrant=True)
    with pytest.raises(ValueError, match="reentrant checkpoint"):
        pm.z_loss(routing).backward()

    params["router"]["weight"].grad = None
    y, _, returned = checkpoint(layer, x, use_reentrant=True)
    (y.sum() + returned).backward()
    y, _, plain = layer(x)
    weight = params["router"]["weight"]
    assert_close(weight.grad, torch.autograd.grad(y.sum() + plain, weight)[0])
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not any(field.requires_grad for field in layer(x)[1])


SCORINGS = [
    pm.TopK(2, score="sigmoid", scale=2.5),
    pm.TopK(2, normalize=False),
    pm.TopK(1, score="softmax_after"),
    pm.Sinkhorn(2, score="sigmoid", normalize=False),
    pm.ExpertChoice(2),
]


@pytest.mark.parametrize("router", SCORINGS, ids=repr)
def test_replay_weighs_as_the_configs_router_does(router, device):
    config = replace(CONFIG, router=router)
    params, x = random_params(config, device), randn(2, 8, 8, device=device)

    def layer(router):
        return output_and_gradients(lambda *a: pm.moe(*a, config, router=router)[0], params, x)

    recorded = pm.moe(params, x, config)[1]
    assert_close(layer(pm.Replay(recorded)), layer(router))
    if recorded.kept.all():
        assert_close(layer(pm.Replay(recorded.experts)), layer(router))


@pytest.mark.parametrize("router", SCORINGS[:-1], ids=repr)
def test_replay_refuses_a_recording_that_was_weighed_otherwise(router):
    params, x = random_params(CONFIG), randn(16, 8)
    recorded = pm.moe(params, x, CONFIG, router=router)[1]
    with pytest.raises(ValueError, match="Pass Replay the score"):
        pm.moe(params, x, CONFIG, router=pm.Replay(recorded))


def test_replay_takes_another_scoring_when_told_and_a_recording_in_16_bits():
    params, x = random_params(CONFIG), randn(64, 8)
    y, recorded = pm.moe(params, x, CONFIG, router=SCORINGS[0])
    told = pm.Replay(recorded, score="sigmoid", scale=2.5)
    assert_close(pm.moe(params, x, CONFIG, router=told)[0], y)
    stored = tree_map(lambda x: x.bfloat16() if x.is_floating_point() else x, recorded)
    assert_close(
        pm.moe(params, x, replace(CONFIG, router=SCORINGS[0]), router=pm.Replay(stored))[0], y
    )


def test_renumbered_experts_refuse_a_router_that_goes_by_numbers(tmp_path):
    params, x, adam = random_params(CONFIG), randn(16, 8), pm.adamw(0.0)
    y, recorded = pm.moe(params, x, CONFIG)
    moved = pm.move_experts(params, torch.tensor([2, 0, 3, 1]), CONFIG)
    gradient = pm.value_and_grad(lambda p: pm.moe(p, x, CONFIG)[0].sum())
    step = matrix.compiled(lambda p, state: adam.step(p, gradient(p)[1], state)[0])
    step(params, adam.init(params))
    pm.save(tmp_path, {"model": [moved]})
    (loaded,) = pm.load(tmp_path, like={"model": [params]})["model"]
    module = pm.interop.nn.MoE(tree_map(torch.clone, params), CONFIG)
    unmoved = tree_map(torch.clone, module.state_dict())
    torch.save(pm.interop.nn.MoE(moved, CONFIG).state_dict(), tmp_path / "state.pt")
    module.load_state_dict(torch.load(tmp_path / "state.pt"))
    for later in (
        module.params,
        moved,
        loaded,
        step(moved, adam.init(moved)),
        pm.interop.nn.MoE(moved, CONFIG).params,
    ):
        assert_close(pm.moe(later, x, CONFIG)[0], y)
        for router in (
            pm.Hash(torch.arange(16)),
            pm.Replay(recorded),
            pm.TopK(1, groups=2, keep_groups=1),
        ):
            with pytest.raises(ValueError, match="move_experts has renumbered"):
                pm.moe(later, x, CONFIG, router=router)
    module.load_state_dict(unmoved)
    assert_close(module(x, router=pm.Replay(recorded))[0], y)
    anew = pm.Replay(pm.moe(moved, x, CONFIG)[1])
    moved["router"] = dict(moved["router"])
    assert_close(pm.moe(moved, x, CONFIG, router=anew)[0], y)


@pytest.mark.parametrize(
    "file", ["kernels/dense.py", "kernels/reference/adam.py", "pure/ops/linear.py"]
)
def test_a_changed_rule_changes_the_compilers_key(file, tmp_path):
    copy, code = (
        tmp_path / "puremoe",
        "import puremoe, torch; print(*torch.ops.puremoe.linear.overloads())",
    )
    shutil.copytree(Path(pm.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    (copy / file).write_text((copy / file).read_text() + "# Changed.\n")
    name = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()
    assert name and [name] != torch.ops.puremoe.linear.overloads()


@pytest.mark.parametrize(
    ("capability", "widens"), [((7, 0), False), ((7, 5), False), ((8, 0), True)]
)
def test_only_ampere_and_later_are_asked_for_a_wide_product(capability, widens, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert dense._widens.__wrapped__(torch.device("cuda", 0)) == widens


@pytest.mark.gpu
def test_the_layer_runs_as_on_a_card_before_ampere(monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    monkeypatch.setattr(dense, "_widens", lambda device: False)
    params = random_params(BIASED, "cuda", torch.bfloat16)
    x = randn(16, 8, device="cuda", dtype=torch.bfloat16)
    y, routing = pm.moe(params, x, BIASED)
    expected = oracle.layer(*tree_map(torch.Tensor.double, (params, x)), 2, chosen=routing.experts)
    assert relative_errors([y], [expected])[0] < 0.02


@pytest.mark.transforms
def test_the_manual_names_the_versions_in_which_vmap_misplaces_an_axis():
    constant = torch.arange(4.0).view(2, 2)
    found = vmap(lambda _: constant, out_dims=1)(torch.ones(2))
    is_right = torch.equal(found, torch.stack([constant] * 2, 1))
    assert is_right == (torch.__version__ >= "2.14")
    assert "Before torch 2.14, `vmap`" in (Path(__file__).parents[2] / "docs/limits.md").read_text()


def test_replay_of_bare_ids_weighs_as_the_configs_router_does():
    config = pm.MoEConfig(4, 3, 5, SqrtSoftplus(2))
    params, x = pm.init_moe(pm.key(0), config), torch.randn(6, 4)
    y, routing = pm.moe(params, x, config)
    torch.testing.assert_close(pm.moe(params, x, config, router=pm.Replay(routing.experts))[0], y)


@pytest.mark.transforms
@pytest.mark.parametrize("inner", ["layer", "grad", "autograd"])
def test_a_dual_level_that_a_compiled_graph_opens_is_seen(inner, device):
    params, x = random_params(CONFIG, device), randn(5, 8, device=device)
    direction = torch.randn_like(x)

    def ours(x):
        return (x + pm.moe(params, x, CONFIG)[0]).square().sum()

    def truth(x):
        return (x + oracle.layer(params, x, 2)).square().sum()

    expected = matrix.dual_tangent(truth if inner == "layer" else grad(truth), x, direction)
    ways = {"layer": ours, "grad": grad(ours), "autograd": lambda x: autograd.grad(ours(x), x)[0]}
    with torch._dynamo.config.patch(trace_autograd_ops=inner == "autograd"):
        x.requires_grad_(inner == "autograd")
        actual = matrix.compiled(matrix.dual_tangent, "eager")(ways[inner], x, direction)
    assert_close(actual, expected)
