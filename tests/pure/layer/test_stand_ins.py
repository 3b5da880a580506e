"""Packed and adapted expert weights."""

import pytest
import torch
from torch.func import grad, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import output_and_gradients, randn, random_params
from tests.pure.layer.test_transforms import Calls
from tests.ranks import on

close = torch.testing.assert_close
FORMATS = "fp8", "mxfp4", "int4"
CONFIG = pm.MoEConfig(32, 32, 4, pm.TopK(2))
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
LEVELS = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num(),
    "mxfp4": torch.cat([E2M1, -E2M1]),
    "int4": torch.arange(-8.0, 8).double(),
}


def with_experts(params, f):
    experts = {
        name: f(name, w) if name in ("up", "down") else w for name, w in params["experts"].items()
    }
    return {**params, "experts": experts}


def adapted(params, format=None):
    """With adapters that are not zero."""

    def one(name, w):
        weight = pm.lora(
            pm.key(len(name)), pm.quantize(w, format) if format else w, 2, dtype=w.dtype
        )
        return weight._replace(b=0.2 * matrix.like(weight.b, 0))

    return with_experts(params, one)


def by_hand(params):
    def one(_, w):
        if not isinstance(w, pm.Adapted):
            return pm.dequantize(w, torch.float64)
        return (w.base if torch.is_tensor(w.base) else one(_, w.base)) + w.b @ w.a

    return with_experts(params, one)


@pytest.mark.parametrize("format", FORMATS)
def test_each_value_goes_to_the_nearest_level(format, device):
    height, width = (130, 200) if format == "fp8" else (3, 64)
    weight = randn(2, height, width) * torch.logspace(-3, 2, width, dtype=torch.float64)
    weight[0, 1] = weight[1, :, :32] = 0
    actual = pm.dequantize(pm.quantize(weight.to(device), format), torch.float64).cpu()
    rows, columns = (128, 128) if format == "fp8" else (1, 32)

    def blocks(x):
        return [y for matrix in x for band in matrix.split(rows) for y in band.split(columns, 1)]

    for block, found in zip(blocks(weight), blocks(actual), strict=True):
        scale = block.abs().max() / {"fp8": 448, "mxfp4": 6, "int4": 7.5}[format]
        scale = {"fp8": scale.float(), "mxfp4": scale.log2().ceil().exp2(), "int4": scale}[format]
        least = (block[..., None] - scale * LEVELS[format]).abs().amin(-1)
        close((block - found).abs(), least, rtol=1e-6, atol=1e-12)


def test_ties_go_to_even_codes_and_four_bits_are_small():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).repeat(1, 4)
    assert pm.dequantize(pm.quantize(ties, "mxfp4"))[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    weight = torch.randn(2, 128, 256, dtype=torch.bfloat16)
    shares = [sum(x.nbytes for x in pm.quantize(weight, f)) / weight.nbytes for f in FORMATS]
    assert shares == [33 / 64, 17 / 64, 18 / 64]


@pytest.mark.parametrize("format", FORMATS)
def test_quantising_is_mapped(format):
    weights = torch.randn(3, 2, 4, 32)
    close(vmap(lambda w: pm.quantize(w, format))(weights), pm.quantize(weights, format))


@pytest.mark.parametrize("format", FORMATS)
def test_the_layer_on_packed_weights(format, backend):
    config = pm.MoEConfig(32, 32, 3, pm.TopK(2), expert_bias=True)
    params = with_experts(random_params(config, backend), lambda _, w: pm.quantize(w, format))
    x, plain = randn(5, 32, device=backend), by_hand(params)
    actual = pm.value_and_grad(matrix.scalar(lambda x: pm.moe(params, x, config)[0]))(x)
    truth = matrix.scalar(lambda x: oracle.layer(plain, x, 2))
    close(actual, (truth(x), *matrix.autograd(truth, x)))


@pytest.mark.parametrize("names", [["up"], ["down"], ["up", "down"]], ids="+".join)
def test_adapters_are_fused_beside_weights_that_train(names, backend):
    config = pm.MoEConfig(6, 5, 3, pm.TopK(2), expert_bias=True)
    params, x = random_params(config, backend), randn(5, 6, device=backend)
    params["experts"] |= {name: adapted(params)["experts"][name] for name in names}

    def merged(params):
        return with_experts(
            params, lambda name, w: w.base.detach() + w.b @ w.a if name in names else w
        )

    with Calls() as calls:
        actual = output_and_gradients(lambda *a: pm.moe(*a, config)[0], params, x)
    close(actual, output_and_gradients(lambda p, x: oracle.layer(merged(p), x, 2), params, x))
    assert calls.names == ["route", "stand_ins", "stand_ins_backward", "route_backward"]


@matrix.each_transform
@pytest.mark.covers("Layer: `lora` over a weight from `quantize`")
def test_under_transforms(transform):
    params = adapted(random_params(CONFIG), "mxfp4")
    params["experts"]["down"] = params["experts"]["down"]._replace(base=randn(4, 32, 32) / 6)
    ends = {name: w[1:] for name, w in params["experts"].items()}

    def of(ends):
        return with_experts(params, lambda name, w: pm.Adapted(w.base, *ends[name]))

    matrix.check(
        transform,
        lambda ends, x: pm.moe(of(ends), x, CONFIG)[0],
        lambda ends, x: oracle.layer(by_hand(of(ends)), x, 2),
        ends,
        randn(3, 32),
    )


def test_an_ensemble_of_packed_weights():
    members = [random_params(CONFIG), tree_map(torch.sin, random_params(CONFIG))]
    members, x = [adapted(params, "int4") for params in members], randn(5, 32)
    actual = vmap(lambda params: pm.moe(params, x, CONFIG)[0])(matrix.stack(members))
    close(actual, torch.stack([oracle.layer(by_hand(params), x, 2) for params in members]))


class Largest(TorchDispatchMode):
    """The most values in any floating-point tensor that leaves an operation and is no view."""

    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        for x in [] if op.is_view else tree_leaves(out):
            if torch.is_tensor(x) and x.is_floating_point():
                self.most = max(self.most, x.numel())
        return out


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_nothing_as_large_as_a_weight_is_made_or_kept(format):
    params, x = adapted(random_params(CONFIG), format), randn(3, 2, 32)
    loss = matrix.scalar(lambda params, x: pm.moe(params, x, CONFIG)[0])
    with Largest() as seen:
        _, grads = vmap(pm.value_and_grad(loss), (None, 0))(params, x)
        total, norms = pm.clipped_grad_sum(loss, params, x, max_norm=1.0, chunk_size=2)
    assert 0 < seen.most < 4 * 32 * 32
    assert not any(any(g.stride()) for g in tree_leaves(total["experts"]["up"].base))
    close(norms, vmap(pm.global_norm)(grads))


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize(
    "optimizer",
    [pm.adamw(0.01, max_grad_norm=1.0), pm.sgd(0.01, weight_decay=0.5), pm.muon_adamw(0.01)],
    ids=["adamw", "sgd", "muon"],
)
def test_training_leaves_the_base_alone(optimizer, format, donate):
    params, x = adapted(random_params(CONFIG), format), randn(6, 32)
    before, state = tree_map(torch.clone, params), optimizer.init(params)

    def loss(params):
        return pm.moe(params, x, CONFIG)[0].square().mean()

    _, grads = pm.value_and_grad(loss)(params)
    for grads in pm.clip_by_global_norm(grads, 5.0)[0], grads if format else grad(loss)(params):  # noqa: B020
        params, state = optimizer.step(params, grads, state, donate=donate)
    assert loss(params) < loss(before)
    for name, weight in pm.ema(before, params, 0.5)["experts"].items():
        close(
            (weight.base, params["experts"][name].base),
            (before["experts"][name].base,) * 2,
            rtol=0,
            atol=0,
        )
    assert max(x.numel() for x in tree_leaves(state)) < 4 * 32 * 32


@pytest.mark.parametrize("format", [None, "fp8"])
def test_an_adapter_starts_at_its_base_and_merges(format):
    params, x = random_params(CONFIG), randn(5, 32)
    base = with_experts(params, lambda _, w: pm.quantize(w, format) if format else w)
    fresh = with_experts(base, lambda _, w: pm.lora(pm.key(0), w, 3))
    close(pm.moe(fresh, x, CONFIG)[0], pm.moe(base, x, CONFIG)[0])
    close(pm.merge_lora(adapted(params, format)), by_hand(adapted(params, format)))


def test_saving_and_moving_experts(tmp_path):
    params, x = adapted(random_params(CONFIG), "mxfp4"), randn(5, 32)
    pm.save(tmp_path, params)
    moved = pm.move_experts(pm.load(tmp_path), torch.tensor([2, 0, 3, 1]), CONFIG)
    close(pm.moe(moved, x, CONFIG)[0], oracle.layer(by_hand(params), x, 2))
    with pytest.raises(ValueError, match="nibbles"):
        pm.load(tmp_path, like=adapted(random_params(CONFIG), "int4"))


@pytest.mark.parametrize("layout", ["adapters by expert", "packed by hidden units"])
@on()
def test_on_a_mesh(world, layout):
    config, device = pm.MoEConfig(32, 64, 4, pm.TopK(2)), world.device
    params, x = random_params(config, device), matrix.like(randn(8, 32, device=device), 0)
    if layout == "adapters by expert":
        params, axis = adapted(params, "fp8"), pm.Parallel("b", data="a")
    else:
        params = with_experts(params, lambda _, w: pm.quantize(w, "int4"))
        axis = pm.Parallel("a", hidden="b")
    adamw = pm.adamw(0.1, eps=0.1, max_grad_norm=0.1)

    def step(params, x, axis=None):
        def loss(params):
            total = pm.moe(params, x, config, axis=axis)[0].sin().sum()
            return pm.psum(total, axis.axes) if axis else total

        return adamw.step(params, pm.value_and_grad(loss)(params)[1], adamw.init(params))[0]

    specs = pm.moe_specs(config, axis)
    layouts = {"in_specs": (specs, pm.P(axis.axes), None), "out_specs": specs}
    close(pm.shard_map(step, world.mesh(a=2, b=2), **layouts)(params, x, axis), step(params, x))


W = torch.ones(4, 64, 32)


def layer(up):
    params = random_params(CONFIG, dtype=torch.float32)
    return pm.moe(with_experts(params, lambda name, w: up if name == "up" else w), W[0], CONFIG)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pm.quantize(W, "nf4"), "format is 'nf4'"),
        (lambda: pm.quantize(W[..., :24], "int4"), "multiple of 32"),
        (lambda: pm.quantize(W / 0, "fp8"), "infinity or NaN"),
        (lambda: pm.quantize(W[0, 0], "fp8"), r"must be \[..., out, in\]"),
        (lambda: pm.dequantize(W), "pass what quantize gave"),
        (lambda: pm.lora(pm.key(0), pm.lora(pm.key(0), W, 1), 1), "merge_lora first"),
        (lambda: layer(pm.quantize(W[:, :32], "fp8")), r"stands for the shape \[4, 32, 32\]"),
        (lambda: layer(tree_map(torch.Tensor.half, pm.quantize(W, "int4"))), "Has it been cast"),
        (lambda: layer(pm.Adapted(W, W[:, :2], W[..., :3])), r"\.b has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sharded_optimizer():
    params, mesh = adapted(random_params(CONFIG), "int4"), pm.simulated_mesh(dp=2)
    _, grads = pm.value_and_grad(lambda p: pm.moe(p, W[0].double(), CONFIG)[0].sum())(params)
    whole = pm.adamw(0.1, max_grad_norm=1.0)

    def first_step(optimizer):
        return lambda params, grads: optimizer.step(params, grads, optimizer.init(params))[0]

    sharded = first_step(pm.shard_optimizer(whole, params, mesh, pm.P(), axis="dp"))
    actual = pm.shard_map(sharded, mesh, in_specs=pm.P(), out_specs=pm.P())(params, grads)
    close(actual, first_step(whole)(params, grads))
