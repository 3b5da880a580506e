"""16-bit layers whose widths are multiples of 8, which a Hopper runs on its own kernel."""

import random

import pytest
import torch
from torch.func import grad, vjp, vmap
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
@pytest.mark.parametrize("is_thin", [False, True], ids=["tiles", "strips"])
def test_random_layers(is_thin, seed, monkeypatch):
    draw, dtype = random.Random(seed), [*TOLERANCE][seed % 3 > 0]
    activation = [*oracle.ACTIVATIONS][seed % 7]
    dim, hidden = (8 * draw.choice([1, 7, 8, 17, 32, 33, 75, 137]) for _ in "dh")
    count, tokens = draw.choice([2, 5, 33, 70]), draw.choice([40, 257, 1000, 3001])
    if is_thin:  # At most four rows for each expert.
        count, tokens = draw.choice([(9, 18), (33, 15), (33, 60), (70, 35), (70, 140)])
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
@pytest.mark.parametrize("tokens", [5, 90])
def test_batches_that_share_weights_or_have_their_own(tokens, in_dims, monkeypatch):
    config = pm.MoEConfig(72, 264, 3, pm.TopK(2), expert_bias=True)
    params, fixed = (
        random_params(config, **BF16),
        pm.Replay(torch.rand(tokens, 3).argsort()[:, :2].cuda()),
    )
    for size, dim in zip((4, 3), in_dims, strict=True):
        if dim is not None:
            params = matrix.tree_map(
                lambda p, n=size: torch.stack([p.roll(i) for i in range(n)]), params
            )
    layer = vmap(lambda params, x: pm.moe(params, x, config, router=fixed)[0], (in_dims[0], 0))
    x, dy = randn(2, 3, 4, tokens, 72, **BF16)
    errors = beside_float64(vmap(layer, (in_dims[1], 0)), params, x, of=dy, monkeypatch=monkeypatch)
    assert max(errors) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("seed", range(16))
def test_short_groups_of_a_batch_go_through_the_experts_together(seed, monkeypatch):
    draw = random.Random(seed)
    batch, tokens = draw.choice([((2,), 60), ((7,), 9), ((70,), 1), ((40,), 33), ((3, 4), 20)])
    dim, hidden = (8 * draw.choice([2, 9, 33]) for _ in "dh")
    count, activation = draw.choice([3, 8, 37]), draw.choice(["swiglu", "gelu"])
    capacity = draw.choice([None, 1 + tokens // count, tokens])
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(2), activation, capacity)
    params, (x, dy) = random_params(config, **BF16), randn(2, *batch, tokens, dim, **BF16)
    chosen = torch.rand(*batch, tokens, count, device="cuda").argsort()[..., :2]
    mask = torch.rand(*batch, tokens, device="cuda") < (0.7 if seed % 2 else 1)

    def loss(params, x, dy, chosen, mask):
        y = pm.moe(params, x, config, mask=mask, router=pm.Replay(chosen))[0]
        return (y * dy).sum(), y

    def gradients(params, x, dy, level):
        """With `level` batch axes inside the gradient, and the others outside it."""
        f = loss
        for depth in range(len(batch) + 1):
            if depth == level:
                f = grad(summed(f), (0, 1), has_aux=True)
            if depth < len(batch):
                f = vmap(f, (None, 0, 0, 0, 0))
        return matrix.tree_leaves(f(params, x, dy, chosen, mask))

    def summed(f):
        return lambda *args: (lambda losses, y: (losses.sum(), y))(*f(*args))

    for level in range(len(batch) + 1):
        monkeypatch.setenv("PUREMOE_BACKEND", "cuda")
        poison_memory("cuda")
        actual = gradients(params, x, dy, level)
        assert all(map(torch.equal, actual, gradients(params, x, dy, level)))
        monkeypatch.setenv("PUREMOE_BACKEND", "reference")
        expected = gradients(*widened((params, x, dy)), level)
        assert max(relative_errors(actual, expected)) < TOLERANCE[torch.bfloat16]


def test_a_batch_of_cotangents_shares_one_forward_pass():
    config = pm.MoEConfig(72, 40, 5, pm.TopK(2))
    params, (x, *dys) = random_params(config, **BF16), randn(4, 30, 72, **BF16)
    _, pull_back = vjp(lambda *args: pm.moe(*args, config)[0], params, x)
    singly = [matrix.tree_leaves(pull_back(dy)) for dy in dys]
    together = matrix.tree_leaves(vmap(pull_back)(torch.stack(dys)))
    assert max(relative_errors(together, [*map(torch.stack, zip(*singly, strict=True))])) < 2e-3


@pytest.mark.parametrize(
    "sizes",
    [
        [0, 0, 0],
        [1, 63, 64, 65, 0, 127, 129, 191, 193, 255, 256, 257],
        [0] * 70 + [4000],
        [7, 0, 9, 8, 1, 17] + [0] * 70,  # A slot for each row.
        [0] * 33 + [1, 7, 0, 9, 8, 100, 1, 15, 16, 17] + [1] * 9,  # One for each eight.
    ],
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


@pytest.mark.parametrize("tokens", [15, 300])
def test_nan_stays_with_its_token_and_expert(tokens):
    config, ids = pm.MoEConfig(64, 64, 4, pm.TopK(1)), torch.arange(tokens, device="cuda") % 3
    params, (x, dy) = random_params(config, **BF16), randn(2, tokens, 64, **BF16)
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
