"""Grouped products and the fused layer over awkward sizes and layouts, against float64 loops."""

import random

import pytest
import torch

import puremoe as pm
from tests import oracle
from tests.helpers import (
    LAYOUTS,
    exact,
    output_and_gradients,
    poison_memory,
    randn,
    random_params,
    relative_errors,
)

# A few roundings of each dtype.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def check_layer(config, x, params, cotangent=None):
    poison_memory(x.device)
    chosen = pm.moe(params, x, config)[1].experts
    cotangent = torch.randn_like(x) if cotangent is None else cotangent
    actual = output_and_gradients(lambda p, x: pm.moe(p, x, config)[0], params, x, of=cotangent)
    expected = output_and_gradients(
        lambda p, x: oracle.layer(
            p, x, config.router.k, config.activation, chosen=chosen, slots=config.capacity
        ),
        *exact((params, x)),
        of=cotangent,
    )
    assert [g.dtype for g in actual] == [x.dtype] * len(actual)
    assert max(relative_errors(actual, expected)) <= TOLERANCE[x.dtype]


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_activations(activation, backend):
    config = pm.MoEConfig(18, 35, 2, pm.TopK(1), activation, expert_bias=True)
    check_layer(config, randn(20, 18, device=backend), random_params(config, backend))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes(dtype, backend, request):
    if dtype == torch.bfloat16 and "interpreted" in request.node.name:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    config = pm.MoEConfig(32, 16, 3, pm.TopK(2))
    x = randn(20, 32, device=backend, dtype=dtype)
    check_layer(config, x, random_params(config, backend, dtype))


EDGES = {  # tokens, dim, hidden, experts, k, capacity
    "zero tokens": (0, 8, 8, 4, 2, None),
    "one token": (1, 8, 8, 4, 2, None),
    "width 7": (9, 7, 7, 3, 2, None),
    "width 1": (5, 1, 1, 2, 1, None),
    "k equals E": (6, 8, 8, 4, 4, None),
    "one expert": (40, 8, 8, 1, 1, None),
    "capacity zero": (6, 8, 8, 4, 2, 0),
    "spare rows": (7, 8, 8, 4, 2, 3),
}


@pytest.mark.parametrize("edge", EDGES)
def test_edges(edge, backend):
    tokens, dim, hidden, experts, k, capacity = EDGES[edge]
    config = pm.MoEConfig(dim, hidden, experts, pm.TopK(k), capacity=capacity, expert_bias=True)
    check_layer(config, randn(tokens, dim, device=backend), random_params(config, backend))


def test_512_experts(device):
    config = pm.MoEConfig(8, 4, 512, pm.TopK(3))
    check_layer(config, randn(50, 8, device=device), random_params(config, device))


def test_all_tokens_on_one_expert(backend):
    config = pm.MoEConfig(8, 8, 4, pm.TopK(1))
    params = random_params(config, backend)
    params["router"]["weight"].zero_()[2] = 0.1
    x = randn(70, 8, device=backend).abs()
    assert pm.routing_stats(pm.moe(params, x, config)[1]).load.tolist() == [0, 0, 70, 0]
    check_layer(config, x, params)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, backend):
    config, arrange = pm.MoEConfig(16, 16, 3, pm.TopK(2), expert_bias=True), LAYOUTS[layout]
    params = random_params(config, backend)
    for name in "up", "up_bias", "down":  # Identical experts would leave the router no gradient.
        params["experts"][name] = arrange(params["experts"][name])
    x, cotangent = randn(2, 9, 16, device=backend)
    check_layer(config, arrange(x), params, arrange(cotangent))


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed, device):
    draw = random.Random(seed)
    experts = draw.choice([2, 3, 17])
    sizes = draw.randint(2, 150), draw.randint(1, 150), experts
    config = pm.MoEConfig(*sizes, pm.TopK(draw.randint(1, 2)), draw.choice(["swiglu", "silu"]))
    dtype = [*TOLERANCE][seed % 4]
    x, cotangent = randn(2, draw.randint(30, 200), config.dim, device=device, dtype=dtype)
    layouts = [LAYOUTS[name] for name in ("transposed", "sliced", "offset")]
    x, cotangent = (draw.choice(layouts)(t) for t in (x, cotangent))
    check_layer(config, x, random_params(config, device, dtype), cotangent)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [[3, 0, 5, 0], [0, 0, 0, 0], [0, 19, 0, 17]], ids=str)
def test_grouped_matmul_ignores_spare_rows_and_stale_memory(sizes, layout, backend):
    rows, weight = randn(sum(sizes) + 4, 7, device=backend), randn(4, 35, 7, device=backend)
    cotangent = randn(len(rows), 35, device=backend)
    if layout != "broadcast":
        rows[-4:] = cotangent[-4:] = torch.nan
    rows, weight, cotangent = map(LAYOUTS[layout], (rows, weight, cotangent))
    poison_memory(backend)
    given = torch.tensor(sizes, device=backend)
    actual = output_and_gradients(
        lambda *xs: pm.grouped_matmul(*xs, given), rows, weight, of=cotangent
    )
    expected = output_and_gradients(
        lambda *xs: oracle.grouped_matmul(*xs, sizes), rows, weight, of=cotangent
    )
    torch.testing.assert_close(actual, expected)
    assert not actual[2][given == 0].any()
