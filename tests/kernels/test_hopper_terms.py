"""What Hopper's kernel does beyond a first derivative of plain weights and a named activation."""

import random
from dataclasses import replace

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.nn import functional as F

import puremoe as pm
from puremoe.kernels.reference import packing
from tests import matrix, oracle
from tests.helpers import output_and_gradients, poison_memory, randn, random_params, relative_errors
from tests.kernels.test_hopper import TOLERANCE, beside_float64, widened
from tests.pure.layer.test_activations import TwoParts

pytestmark = pytest.mark.gpu


def smooth_neighbours(pre):
    return pre[:, 0::2] * torch.sigmoid(1.702 * pre[:, 0::2]) * (pre[:, 1::2].tanh() + 1)


def drawn(seed, *, unit=8, **options):
    """A layer with a fixed routing, its parameters, its tokens and a cotangent."""
    draw, dtype = random.Random(seed), [*TOLERANCE][seed % 3 > 0]
    dim, hidden = (unit * n for n in draw.choice([(1, 7), (7, 17), (17, 9), (75, 3), (5, 33)]))
    count, tokens = draw.choice([(2, 257), (5, 1000), (33, 15), (33, 3001)])
    activation = ["swiglu", TwoParts(smooth_neighbours), "gelu"][seed // 2 % 3]
    options |= {"expert_bias": seed % 2 == 1, "capacity": draw.choice([None, 1 + tokens // count])}
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(2), activation, **options)
    params = random_params(config, "cuda", dtype)
    for name in draw.sample(["up", "down"], draw.randint(0, 2)):
        params["experts"][name] = params["experts"][name].mT.contiguous().mT
    x, dy = randn(2, tokens, dim, device="cuda", dtype=dtype)
    fixed = pm.Replay(pm.route(params, x, config).experts)
    return lambda params, x: pm.moe(params, x, config, router=fixed)[0], params, x, dy


@pytest.mark.parametrize("tokens", [3, 300])
def test_every_operation_of_a_formula(tokens, monkeypatch):
    config = pm.MoEConfig(72, 136, 3, pm.TopK(2), TwoParts(oracle.every_operation))
    params = random_params(config, "cuda", torch.float16)
    x, dy = randn(2, tokens, 72, device="cuda", dtype=torch.float16)

    def run():
        return output_and_gradients(lambda *a: pm.moe(*a, config)[0], params, x, of=dy)

    actual = run()  # In one dtype, since another rounding would cross a kink here and there.
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    assert max(relative_errors(actual, run())) < 5e-3


@pytest.mark.parametrize("seed", range(12))
def test_second_order(seed, monkeypatch):
    layer, params, x, dy = drawn(seed)
    direction = matrix.tree_map(lambda p: torch.randn(p.shape).to(p) * p.std(), (params, x))

    def run(params, x, dy, direction):
        def both_passes(params, x, dy):
            y, pull = torch.func.vjp(layer, params, x)
            return y, pull(dy)

        return matrix.tree_leaves(jvp(both_passes, (params, x, dy), (*direction, x))[1])

    poison_memory("cuda")
    actual = run(params, x, dy, direction)
    assert all(map(torch.equal, actual, run(params, x, dy, direction)))
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    expected = run(*widened((params, x, dy, direction)))
    assert max(relative_errors(actual, expected)) < 2 * TOLERANCE[x.dtype]


@pytest.mark.parametrize("seed", range(12))
def test_adapters(seed, monkeypatch):
    layer, params, x, dy = drawn(seed, unit=32)
    names, rank = [["up", "down"], ["up"], ["down"]][seed % 5 // 2], [16, 3, 72][seed % 3]
    bases = {name: params["experts"].pop(name) for name in names}
    if seed % 4 == 1:
        bases = {name: pm.quantize(weight, "mxfp4") for name, weight in bases.items()}
    fresh = {name: pm.lora(pm.key(0), base, rank, dtype=x.dtype) for name, base in bases.items()}
    ends = {name: (w.a, torch.randn_like(w.b) * rank**-0.5) for name, w in fresh.items()}

    def adapted(params, ends, x):
        weights = {name: pm.Adapted(base, *ends[name]) for name, base in bases.items()}
        return layer({**params, "experts": params["experts"] | weights}, x)

    errors = beside_float64(adapted, params, ends, x, of=dy, monkeypatch=monkeypatch)
    assert max(errors) < 1.5 * TOLERANCE[x.dtype]


def test_many_adapters_share_a_packed_base(monkeypatch):
    config = pm.MoEConfig(96, 64, 3, pm.TopK(2))
    params = random_params(config, "cuda", torch.bfloat16)
    base = pm.lora(pm.key(0), pm.quantize(params["experts"]["up"], "mxfp4"), 8)
    ends = [torch.randn(4, *x.shape).to(x) / 4 for x in base[1:]]
    x, dy = randn(50, 96).to(base.a), randn(4, 50, 96).to(base.a)
    fixed = pm.Replay(pm.route(params, x, config).experts)

    def layer(ends, x):
        own = matrix.tree_map(lambda p: p.to(x), params)
        own["experts"]["up"] = pm.Adapted(base.base, *ends)
        return pm.moe(own, x, config, router=fixed)[0]

    errors = beside_float64(vmap(layer, (0, None)), ends, x, of=dy, monkeypatch=monkeypatch)
    assert max(errors) < 1.5 * TOLERANCE[x.dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("format", "scale"), [("fp8", torch.float32), ("mxfp4", torch.uint8), ("int4", torch.float16)]
)
def test_every_code_unpacks_to_the_references_bits(format, scale, dtype):
    codes = torch.arange(3 * 257 * 96).view(3, 257, 96).to(torch.uint8)
    scales = torch.arange(3 * 257 * 3).view(3, 257, 3).to(scale)
    expected = packing.unpack(codes, scales, format, dtype)
    packed = type(pm.quantize(torch.ones(1, 32), format))(codes.cuda(), scales.cuda())
    actual = pm.dequantize(packed, dtype).cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_fp8_is_the_references_arithmetic(seed, monkeypatch):
    layer, params, x, dy = drawn(seed, unit=32 if seed % 4 else 16, precision="fp8")
    if seed >= 8:  # Batches add to one gradient.
        layer, x, dy = vmap(layer, (None, 0)), torch.stack([x, -x, 2 * x]), torch.stack([dy] * 3)
    poison_memory("cuda")
    actual = output_and_gradients(layer, params, x, of=dy)
    assert all(map(torch.equal, actual, output_and_gradients(layer, params, x, of=dy)))
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    # A last bit in one product moves a few values of the next to a neighbouring code.
    assert max(relative_errors(actual, output_and_gradients(layer, params, x, of=dy))) < 0.025


def test_a_long_sum_in_fp8_keeps_growing():
    config = pm.MoEConfig(32, 32, 1, pm.TopK(1), "relu", precision="fp8")
    params = matrix.tree_map(torch.ones_like, random_params(config, "cuda", torch.bfloat16))
    x = 1 + torch.rand(100_000, 32, device="cuda").bfloat16()
    gradient = grad(lambda p: pm.moe(p, x, config)[0].float().sum())(params)["experts"]["up"]
    ratio = gradient[0].float() / (32 * x.float().sum(0))
    assert 0.95 < ratio.min() <= ratio.max() < 1.01


def test_fp8_points_where_float32_does():
    config = pm.MoEConfig(1024, 512, 8, pm.TopK(2))
    params, (x, dy) = (
        random_params(config, "cuda", torch.bfloat16),
        randn(2, 4096, 1024, device="cuda", dtype=torch.bfloat16),
    )
    fixed, rounded = (
        pm.Replay(pm.route(params, x, config).experts),
        replace(config, precision="fp8"),
    )
    actual = output_and_gradients(lambda *a: pm.moe(*a, rounded, router=fixed)[0], params, x, of=dy)
    exact = matrix.tree_map(torch.Tensor.float, (params, x))
    expected = output_and_gradients(lambda *a: pm.moe(*a, config, router=fixed)[0], *exact, of=dy)
    for found, truth in zip(actual, expected, strict=True):
        assert F.cosine_similarity(found.float().flatten(), truth.flatten(), 0) >= 0.995
