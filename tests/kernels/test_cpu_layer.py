"""The layer's C++ kernels, at sizes that reach each of their cuts. The matrix runs on them too."""

import pytest
import torch

import puremoe as pm
from puremoe.kernels.cpu import experts, library, route
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.reference import experts as plain_experts
from puremoe.kernels.reference import route as plain_route
from puremoe.kernels.reference.sort import sort
from puremoe.pure.activations import fusing
from tests import oracle
from tests.helpers import LAYOUTS, exact, output_and_gradients, randn, random_params
from tests.helpers import relative_errors as errors
from tests.pure.layer.test_activations import TwoParts

pytestmark = pytest.mark.usefixtures("native")
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TOLERANCE = {F16: 1e-3, BF16: 8e-3, F32: 2e-6, F64: 1e-14}
ACTIVATIONS = {
    "swiglu": "swiglu",
    "gelu": "gelu",
    "alternating": TwoParts(lambda x: x[..., ::2].tanh() * x[..., 1::2]),
}
# Tokens, width, hidden units, experts and choices.
SIZES = {
    "few rows": (3, 37, 21, 4, 2),
    "one column": (9, 1, 1, 2, 1),
    "long groups": (700, 19, 9, 2, 2),
    "wide": (40, 275, 261, 3, 2),
    "few and deep": (2, 8211, 3, 2, 1),
    "tall gradient": (9, 3, 530, 1, 1),
}


def operands(size, dtype, activation="swiglu", batch=(), own=0):
    """With biases, dropped choices, spare rows and a token that chooses one expert twice."""
    tokens, dim, hidden, count, k = size
    f = ACTIVATIONS[activation]
    parts = 1 if f == "gelu" else 2
    text, _ = fusing.text_of(f, randn(1, dtype=dtype), parts, parts * hidden)
    chosen = torch.randint(count, (*batch, tokens, k))
    chosen[..., 0, :] = 0
    kept = torch.rand(chosen.shape) < 0.9
    kept[..., 0, :] = True

    def weight(*shape, scale=1.0):
        return (scale * randn(*batch[:own], count, *shape)).to(dtype)

    return plain_experts.Experts(
        randn(*batch, tokens, dim, dtype=dtype),
        torch.rand(chosen.shape, dtype=F64 if dtype == F64 else F32),
        weight(parts * hidden, dim, scale=dim**-0.5),
        weight(parts * hidden),
        weight(dim + 1, hidden, scale=hidden**-0.5),
        weight(dim + 1),
        *sort(chosen, kept, count, tokens * k + 3),
        text,
        save=True,
    )


def both_passes(kernels, a, keep=0, needs=(1,) * 6):
    y, pre = kernels.forward(a)
    d_y = torch.arange(y.numel()).view(y.shape).remainder(7).sub(3).to(y.dtype)
    return [y, *kernels.backward(plain_experts.Backward(a, d_y, pre, keep, needs))]


def assert_near_the_reference(a, **options):
    wide = plain_experts.Experts(*exact(a[:6]), *a[6:])
    actual = both_passes(experts, a, **options)
    expected = both_passes(plain_experts, wide, **options)
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert max(errors(actual, expected)) < TOLERANCE[a.x.dtype]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_sizes(build, size, dtype):
    for activation in ACTIVATIONS:
        assert_near_the_reference(operands(SIZES[size], dtype, activation))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", ["few rows", "wide"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_layouts(build, layout, size, dtype):
    a = operands(SIZES[size], dtype)
    assert_near_the_reference(plain_experts.Experts(*map(LAYOUTS[layout], a[:6]), *a[6:]))


@pytest.mark.parametrize(("own", "keep"), [(0, 0), (0, 1), (0, 3), (1, 1), (1, 2), (2, 3), (3, 3)])
def test_batches(own, keep):
    assert_near_the_reference(operands((7, 18, 5, 3, 2), F64, batch=(2, 3, 2), own=own), keep=keep)


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(wanted):
    needs = [int(i == wanted) for i in range(6)]
    assert_near_the_reference(operands(SIZES["few rows"], F64), needs=needs)


@pytest.mark.parametrize(
    "size", [*map(SIZES.get, ("few rows", "long groups")), (330, 700, 520, 1, 1)]
)
def test_sums_of_squares(size):
    a = operands(size, F32, "gelu", batch=(2,))
    squares = both_passes(experts, a, 1, (0, 0, SQUARES, 0, SQUARES, 0))[1:]
    grads = exact(both_passes(plain_experts, a, 1, (0, 0, 1, 0, 1, 0))[1:])
    assert max(errors(squares, [g.square().sum((-2, -1)) for g in grads])) < TOLERANCE[F32]


def test_nan_stays_with_its_expert_and_its_token(build):
    a = operands((50, 19, 11, 5, 2), F32)
    a.up[1, 3, 2] = a.down[2, 7, 0] = a.x[4, 18] = torch.nan
    for actual, expected in zip(
        both_passes(experts, a), both_passes(plain_experts, a), strict=True
    ):
        assert not expected.isnan().all()
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
@pytest.mark.parametrize("size", [(600, 70, 40, 3, 2), (30, 300, 270, 6, 2), (1, 520, 300, 3, 2)])
def test_thread_counts_and_vector_widths_give_the_same_bits(monkeypatch, dtype, size):
    config = pm.MoEConfig(*size[1:4], pm.TopK(size[4]), expert_bias=True)
    params, x = random_params(config, dtype=dtype), randn(size[0], size[1], dtype=dtype)

    def results():
        return output_and_gradients(lambda *args: pm.moe(*args, config)[0], params, x)

    expected = results()
    # The portable build may have no fused multiply-add.
    builds = [name for name in library.runnable() if name != "portable"] or ["portable"]
    for i, threads in enumerate([2, 3, 8]):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(library, "best", lambda i=i: builds[i % len(builds)])
        assert all(map(torch.equal, results(), expected))
        monkeypatch.setattr(library, "openmp", lambda: 0)  # The first were torch's threads.


def through_one_unit(f, x):
    config = pm.MoEConfig(1, 1, 1, pm.TopK(1), f)
    params = {"experts": dict.fromkeys(("up", "down"), x.new_ones(1, 1, 1))}
    routing = pm.Routing(torch.zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1))
    return pm.apply_experts(params, x[:, None], routing, config)[:, 0]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "relu"])
def test_functions_are_within_three_units_in_the_last_place(build, name):
    f = getattr(torch, name)
    ends = torch.tensor([0, 1e-45, 1e-40, 1, 88.72, 88.73, 103.9, 3e38, torch.inf, torch.nan])
    sizes = torch.cat([torch.logspace(-37, 2.1, 5000), torch.linspace(0, 12, 5000), ends])
    x = torch.cat([sizes, -sizes])
    actual, expected = through_one_unit(f, x), f(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=3 * 2**-23, atol=2**-149, equal_nan=True)


def test_every_operation_in_float32(build):
    config = pm.MoEConfig(6, 19, 3, pm.TopK(2), TwoParts(oracle.every_operation))
    args = random_params(config, dtype=F32), randn(9, 6, dtype=F32)
    actual = output_and_gradients(lambda *a: pm.moe(*a, config)[0], *args)
    loop = output_and_gradients(
        lambda *a: oracle.layer(*a, 2, oracle.every_operation), *exact(args)
    )
    assert max(errors(actual, loop)) < 1e-5


RULES = [
    plain_route.Rule(k, score, normalize, scale, *groups, plans=True)
    for k, score, normalize, scale, *groups in [
        (1, "softmax", False, 1.0),
        (3, "softmax", True, 2.5, 3, 2, 2),
        (21, "softmax_after", True, 1.0),
        (2, "softmax_after", True, 0.0, 7, 1, 5),
        (4, "sigmoid", True, 0.5, 3, 1, 1),
        (2, "sigmoid", False, 2.0),
    ]
]


def routed_and_gradients(kernels, a, keep=0):
    routed = plain_route.Routed(*kernels.forward(a))
    given = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in routed[:3]]
    saved = routed.logits if a.rule.score == "sigmoid" else None, *routed[1:4]
    b = plain_route.Backward(a, *given, *saved, keep, (1, a.gate is not None))
    return [*routed, *kernels.backward(b, None if a.gate is None else torch.ones_like(a.x))]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("steered", [False, True])
def test_routing_with_a_gate(build, rule, steered):
    x, gate = randn(2, 3, 70, 19), randn(2, 21, 19)
    mask, bias = (torch.rand(2, 3, 70) < 0.8, randn(2, 3, 21) / 8) if steered else (None, None)
    a = plain_route.Route(
        rule, x.where(mask[..., None], torch.nan) if steered else x, gate, mask, bias
    )
    for keep in 1, 2:
        torch.testing.assert_close(
            *(routed_and_gradients(f, a, keep) for f in (route, plain_route))
        )


@pytest.mark.parametrize("rule", RULES)
def test_routing_ties_and_extremes(build, rule):
    logits = torch.randint(-1, 2, (60, 21)).float()
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf, 200, -200, -0.0]):
        logits[row], logits[row + 10, 5], logits[row + 20, ::2] = value, value, value
    if rule.groups:  # Tied groups' sums depend on their rounding.
        logits += torch.rand(logits.shape)
    a = plain_route.Route(rule, logits, None, None, None)
    actual, expected = (routed_and_gradients(f, a) for f in (route, plain_route))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F16, F32), (F32, BF16), (F64, F32), (BF16, F64)])
def test_a_gate_in_another_dtype(dtypes):
    x, gate = randn(30, 19, dtype=dtypes[0]), randn(21, 19, dtype=dtypes[1])
    a = plain_route.Route(RULES[0], x, gate, None, None)
    actual, expected = (routed_and_gradients(f, a) for f in (route, plain_route))
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert max(errors(actual, expected)) < max(TOLERANCE[dtype] for dtype in dtypes)
