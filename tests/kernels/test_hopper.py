"""16-bit layers whose widths are multiples of 8, which a Hopper runs on its own kernel."""

import random

import pytest
import torch
from torch.func import vmap
from torch.nn import functional as F

import puremoe as pm
from benchmarks import peers
from tests import matrix, oracle
from tests.helpers import output_and_gradients, poison_memory, randn, random_params, relative_errors

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float16: 1.2e-3, torch.bfloat16: 1e-2}
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


def widened(tree):
    return matrix.tree_map(torch.Tensor.double, tree)


def beside_float64(f, *args, of, monkeypatch):
    """The errors of `f`'s output and gradients, against the reference backend in float64."""
    monkeypatch.setenv("PUREMOE_BACKEND", "cuda")
    poison_memory("cuda")
    actual = output_and_gradients(f, *args, of=of)
    assert all(map(torch.equal, actual, output_and_gradients(f, *args, of=of)))
    monkeypatch.setenv("PUREMOE_BACKEND", "reference")
    return relative_errors(actual, output_and_gradients(f, *widened(args), of=of))


@pytest.mark.parametrize("seed", range(21))
def test_random_layers(seed, monkeypatch):
    draw, dtype = random.Random(seed), [*TOLERANCE][seed % 3 > 0]
    activation = [*oracle.ACTIVATIONS][seed % 7]
    dim, hidden = (8 * draw.choice([1, 7, 8, 17, 32, 33, 75, 137]) for _ in "dh")
    count, tokens = draw.choice([2, 5, 33, 70]), draw.choice([40, 257, 1000, 3001])
    options = {"expert_bias": seed % 2 == 1, "capacity": draw.choice([None, 1 + tokens // count])}
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(2), activation, **options)
    params = random_params(config, "cuda", dtype)
    for name in draw.sample(["up", "down"], draw.randint(0, 2)):
        params["experts"][name] = params["experts"][name].mT.contiguous().mT
    x, dy = randn(2, tokens, dim, device="cuda", dtype=dtype)
    fixed = pm.Replay(pm.moe(params, x, config)[1].experts)

    def layer(params, x):
        return pm.moe(params, x, config, router=fixed)[0]

    errors = beside_float64(layer, params, x, of=dy, monkeypatch=monkeypatch)
    assert max(errors) < TOLERANCE[dtype]


@pytest.mark.parametrize("in_dims", [(None, None), (0, None), (None, 0), (0, 0)], ids=str)
def test_batches_that_share_weights_or_have_their_own(in_dims, monkeypatch):
    config = pm.MoEConfig(72, 264, 3, pm.TopK(2), expert_bias=True)
    params, fixed = (
        random_params(config, **BF16),
        pm.Replay(torch.rand(90, 3).argsort()[:, :2].cuda()),
    )
    for size, dim in zip((4, 3), in_dims, strict=True):
        if dim is not None:
            params = matrix.tree_map(
                lambda p, n=size: torch.stack([p.roll(i) for i in range(n)]), params
            )
    layer = vmap(lambda params, x: pm.moe(params, x, config, router=fixed)[0], (in_dims[0], 0))
    x, dy = randn(2, 3, 4, 90, 72, **BF16)
    errors = beside_float64(vmap(layer, (in_dims[1], 0)), params, x, of=dy, monkeypatch=monkeypatch)
    assert max(errors) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    "sizes", [[0, 0, 0], [1, 63, 64, 65, 0, 127, 129, 191, 193, 255, 256, 257], [0] * 70 + [4000]]
)
def test_grouped_matmul_at_every_edge_of_a_tile(sizes, monkeypatch):
    rows, dy = (
        F.pad(randn(sum(sizes), n, **BF16), (0, 0, 0, 9), value=torch.nan) for n in (72, 520)
    )
    weight, given = randn(len(sizes), 520, 72, **BF16), torch.tensor(sizes, device="cuda")
    errors = beside_float64(
        lambda *a: pm.grouped_matmul(*a, given), rows, weight, of=dy, monkeypatch=monkeypatch
    )
    assert max(errors) < 2e-3  # One rounding.


def test_wide_experts_read_a_copy_of_their_rows(monkeypatch):
    config = pm.MoEConfig(136, 4104, 3, pm.TopK(3))
    x, dy = randn(2, 300, 136, **BF16)
    errors = beside_float64(
        lambda *a: pm.moe(*a, config)[0],
        random_params(config, **BF16),
        x,
        of=dy,
        monkeypatch=monkeypatch,
    )
    assert max(errors) < TOLERANCE[torch.bfloat16]


def test_nan_stays_with_its_token_and_expert():
    config, ids = pm.MoEConfig(64, 64, 4, pm.TopK(1)), torch.arange(300, device="cuda") % 3
    params, (x, dy) = random_params(config, **BF16), randn(2, 300, 64, **BF16)
    x[0] = dy[0] = x[1] = dy[1] = torch.nan
    y, _, up, down, dx = output_and_gradients(
        lambda *a: pm.moe(*a, config, router=pm.Replay(ids[:, None]))[0], params, x, of=dy
    )
    assert all(part[2:].isfinite().all() and part[:2].isnan().all() for part in (y, up, down, dx))
    assert not up[3].any() and not down[3].any()


def test_errors_are_no_larger_than_those_of_torchs_grouped_products():
    config = pm.MoEConfig(1024, 512, 16, pm.TopK(4))
    params, (x, dy) = random_params(config, **BF16), randn(2, 4096, 1024, **BF16)
    chosen = pm.moe(params, x, config)[1].experts

    def baseline(params, x):
        weights = (x @ params["router"]["weight"].T).float().gather(-1, chosen).softmax(-1)
        return peers.sorted_experts(params["experts"], x, chosen, weights)

    def exact(params, x):
        return pm.moe(params, x, config, router=pm.Replay(chosen))[0]

    expected = output_and_gradients(exact, *widened((params, x)), of=dy)
    ours, theirs = (
        relative_errors(output_and_gradients(f, params, x, of=dy), expected)
        for f in (lambda *a: pm.moe(*a, config)[0], baseline)
    )
    assert all(a <= b for a, b in zip(ours, theirs, strict=True)), (ours, theirs)


def test_a_retained_graph_gives_the_same_gradients_again():
    config = pm.MoEConfig(64, 64, 4, pm.TopK(2))
    x, dy = randn(2, 300, 64, **BF16)
    y = pm.moe(random_params(config, **BF16), x.requires_grad_(), config)[0]
    first, last = (torch.autograd.grad(y, x, dy, retain_graph=keep)[0] for keep in (True, False))
    assert torch.equal(first, last)
