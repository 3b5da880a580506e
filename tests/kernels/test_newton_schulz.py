"""The Gram form, on Hopper's kernel and with the same roundings in torch, beside an SVD."""

import pytest
import torch
from torch.func import vmap

import puremoe as pm
from puremoe.kernels import newton_schulz
from puremoe.kernels.reference import muon as reference
from puremoe.pure.ops.orthogonal import momentum_p, orthogonalise_p
from puremoe.pure.optim.muon import _flat
from tests.helpers import poison_memory

BF16 = torch.bfloat16
USUAL = [3.4445, -4.775, 2.0315]
COEFFICIENTS = {
    "usual": USUAL * 5,
    "polar express": _flat("polar_express"),
    "cubic": [1.5, -0.5, 0.0] * 7,
    "converging": USUAL * 5 + [2.0, -1.5, 0.5] * 2,
}


class Rounded:
    """The kernel's products for wide matrices."""

    def mirrored(self, x):
        squares = torch.arange(x.shape[-1]) // 128
        return torch.where(squares[:, None] <= squares, x, x.mT).half().float()

    def gram(self, x):
        return self.mirrored(x @ x.mT)

    def commuting(self, a, b, beta, alpha=1.0, diagonal=0.0):
        return self.mirrored(beta * a + alpha * a @ b.mT + diagonal * torch.eye(a.shape[-1]))

    def apply(self, factor, x, is_last):
        return (factor @ x).to(BF16 if is_last else torch.float16).float()


def hard_matrices(height, width):
    """Random, ill-conditioned, of low rank, nearly so, and nearly constant."""
    x = torch.randn(height, width)
    u, _, v = torch.linalg.svd(x, full_matrices=False)
    k = torch.arange(len(v))
    spectra = [torch.logspace(0, -n, len(v)) for n in (2, 5)]
    spectra += [(k + 1.0) ** -1.5, k < 1, k < 4, (k < 1) + 3e-3]
    return torch.stack([x, *[u * s @ v for s in spectra], 1 + 0.05 * x]).to(BF16)


def errors(y, x, coefficients):
    """For each matrix: the worst singular value's error, and the whole matrix's relative one."""
    x, y = x.double(), y.cpu().double()
    u, s, v = torch.linalg.svd(x / x.norm(dim=(1, 2), keepdim=True), full_matrices=False)
    for a, b, c in torch.tensor(coefficients, dtype=x.dtype).view(-1, 3):
        s = a * s + b * s**3 + c * s**5
    worst = (torch.linalg.svdvals(y) - s.sort(descending=True)[0]).abs().amax(1)
    return worst, (y - u * s[:, None] @ v).norm(dim=(1, 2)) / s.norm(dim=1)


def standard(x, coefficients):
    """In bfloat16, by way of float32, which is quicker on most CPUs."""

    def rounded(x):
        return x.to(BF16).float()

    x = rounded(reference.normalised(x.float(), torch.zeros(())))
    x = x.mT if (is_tall := x.shape[1] > x.shape[2]) else x
    for a, b, c in torch.tensor(coefficients).view(-1, 3):
        gram = rounded(x @ x.mT)
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x.mT if is_tall else x


def assert_as_good_as_the_standard_form(y, x, coefficients):
    ours, theirs = (errors(z, x, coefficients) for z in (y, standard(x, coefficients)))
    assert (ours[0] < theirs[0] + 0.01).all(), (ours[0], theirs[0])
    assert (ours[1] < theirs[1]).all(), (ours[1], theirs[1])


@pytest.mark.parametrize("name", COEFFICIENTS)
def test_the_gram_form_is_as_accurate_as_the_standard_one(name):
    x, coefficients = hard_matrices(192, 256), COEFFICIENTS[name]
    start = reference.normalised(x.float(), torch.zeros(())).half().float()
    y = newton_schulz.in_gram_form(Rounded(), start, newton_schulz.in_runs(coefficients))
    assert_as_good_as_the_standard_form(y, x, coefficients)


def test_runs_are_as_long_as_their_gain_allows():
    lengths = [[*map(len, newton_schulz.in_runs(x))] for x in COEFFICIENTS.values()]
    assert lengths == [[3, 2], [2, 2, 1], [3, 3, 1], [3, 2, 2]]
    assert newton_schulz.in_runs([3.0, 0.0, 0.0] * 2) is None
    assert newton_schulz.in_runs([1e-3, 0.0, 0.0]) is None


def on_the_gpu(x, coefficients=USUAL * 5):
    return orthogonalise_p(x.cuda(), torch.zeros((), device="cuda"), coefficients, None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "name"),
    [
        *[((192, 256), name) for name in COEFFICIENTS],
        *[(shape, "usual") for shape in [(264, 520), (904, 648), (392, 392), (520, 136)]],
    ],
    ids=str,
)
def test_the_kernel_is_as_accurate_as_the_standard_form(shape, name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other cards run the standard form")
    x, coefficients = hard_matrices(*shape), COEFFICIENTS[name]
    poison_memory("cuda")
    assert_as_good_as_the_standard_form(on_the_gpu(x, coefficients), x, coefficients)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 8), (8, 4104), (72, 16), (7, 33), (100, 52)], ids=str)
@pytest.mark.parametrize("coefficients", [USUAL * 5, USUAL, [3.0, 0.0, 0.0] * 2])
def test_odd_sizes_and_coefficients(shape, coefficients):
    x = torch.randn(3, *shape).to(BF16)
    assert errors(on_the_gpu(x, coefficients), x, coefficients)[1].max() < 0.08


@pytest.mark.gpu
def test_members_are_independent_and_bits_repeat():
    x = torch.randn(3, 50, 520, 264, device="cuda")
    x[0, 1], x[0, 2], x[1, 0, 0, 0] = 0, torch.inf, torch.nan
    eps = torch.tensor([0.0, 1e-7, 1e3], device="cuda")

    def f(x, eps):
        return orthogonalise_p(x, eps, USUAL * 5, None)

    together = vmap(f)(x, eps)
    assert together.isnan().any((2, 3)).nonzero().tolist() == [[0, 2], [1, 0]]
    assert not together[0, 1].any()
    for _ in range(3):
        apart = torch.stack([*map(f, x, eps)])
        torch.testing.assert_close(apart, together, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grad", "state", "size"),
    [(BF16, torch.float32, 4100), (torch.float16, BF16, 24), (torch.float64, torch.float64, 7)],
    ids=str,
)
@pytest.mark.parametrize("nesterov", [True, False])
def test_the_momentum(grad, state, size, nesterov):
    g, mu = torch.randn(size, 3).to(grad).T, torch.randn(3, size).to(state)
    factors = torch.rand(3, 3, dtype=torch.promote_types(state, torch.float32))
    g[1, 0], skip = torch.inf, torch.tensor([False, True, False])
    actual = momentum_p(*[x.cuda() for x in (g, mu, factors, skip)], nesterov, BF16)
    expected = reference.advanced(g, mu, factors, skip, nesterov, BF16)
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.gpu
def test_a_step_in_a_graph():
    optimizer, p = pm.muon(0.1), torch.randn(3, 16, 24, device="cuda")
    step, state = pm.cuda_graph(optimizer.step), optimizer.init(p)
    for g in torch.randn(3, *p.shape, device="cuda"):
        assert torch.equal(step(p, g, state)[0], optimizer.step(p, g, state)[0])
